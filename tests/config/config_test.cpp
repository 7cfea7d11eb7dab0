// Configs derived from plain fields, without JSON or a file reader.
#include <cmath>
#include <cstdint>
#include <random>
#include <string_view>
#include <vector>

#include "latentkv/cache/footprint.hpp"
#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/config/tensor_shapes.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {
namespace {

constexpr AttentionDims k96Heads = {.hidden_size = 7168,
                                    .num_heads = 96,
                                    .q_lora_rank = 1536,
                                    .kv_lora_rank = 512,
                                    .qk_nope_head_dim = 128,
                                    .qk_rope_head_dim = 64,
                                    .v_head_dim = 128};
static_assert(k96Heads.head_size() == 576 && k96Heads.qk_head_dim() == 192);
static_assert(AttentionDims{.hidden_size = 1280, .num_heads = 10}.head_size() == 128);

constexpr AttentionDims kGqa = {.hidden_size = 4096, .num_heads = 32, .num_key_value_heads = 8};

AttentionConfig attention(const AttentionFields& fields) {
  return must(AttentionConfig::create(fields));
}

TensorShape shape_of(const AttentionConfig& config, std::string_view name) {
  for (const ExpectedTensor& tensor : expected_tensors(config)) {
    if (tensor.name == name) return tensor.shape;
  }
  return {};
}

CacheFootprint footprint(const AttentionFields& fields, int layers,
                         CacheFormat format = CacheFormat::bf16) {
  return must(CacheFootprint::create(must(ModelArchConfig::create(fields, layers)), format));
}

TEST_CASE("regression: 96 heads need not divide a hidden size of 7168") {
  const AttentionConfig config = attention({.dims = k96Heads});
  CHECK(config.dims().qk_head_dim() == 192);
  CHECK(config.dims().head_size() == 576);
  CHECK(config.shape() == must(AttentionShape::absorbed(96, 512, 64, 1 / std::sqrt(192.0))));
  CHECK(must(config.expanded_shape()) ==
        must(AttentionShape::expanded(96, 128, 64, 128, 1 / std::sqrt(192.0))));
  CHECK(shape_of(config, "q_b_proj.weight") == TensorShape{18432, 1536});
  CHECK(shape_of(config, "kv_b_proj.weight") == TensorShape{24576, 512});
  CHECK(shape_of(config, "kv_a_proj_with_mqa.weight") == TensorShape{576, 7168});
  CHECK(shape_of(config, "o_proj.weight") == TensorShape{7168, 12288});
}

TEST_CASE("regression: head_dim 0 outside MLA gives hidden / heads, not an empty cache") {
  const AttentionFields fields = {.dims = {.hidden_size = 1280, .num_heads = 10, .head_dim = 0}};
  CHECK(attention(fields).shape().key_dim() == 128);
  CHECK(footprint(fields, 1).bytes_per_token() == 5120);
  check_error(attention(fields).expanded_shape(), {"grouped", "expected mla"});
}

TEST_CASE("an invalid field is refused by name") {
  const auto changed = [](auto change) {
    AttentionFields fields = {.dims = k96Heads};
    change(fields);
    return AttentionConfig::create(fields).status();
  };
  check_error(changed([](auto& f) { f.dims.qk_rope_head_dim = 63; }), {"qk_rope_head_dim", "odd"});
  check_error(changed([](auto& f) { f.dims.v_head_dim = 0; }), {"v_head_dim is 0"});
  check_error(changed([](auto& f) { f.dims.kv_lora_rank = -1; }), {"kv_lora_rank is -1"});
  check_error(changed([](auto& f) { f.dims.kv_lora_rank = 0; }), {"7168", "96", "head_dim"});
  check_error(changed([](auto& f) { f.softmax_scale = 0; }), {"softmax_scale is 0"});
  check_error(changed([](auto& f) { f.rope.theta = std::nan(""); }), {"rope_theta is nan"});
  check_error(changed([](auto& f) { f.rope.scaling = RopeScaling::yarn; }),
              {"original_max_position_embeddings"});
  check_error(changed([](auto& f) { f.indexer = {.num_heads = 4, .head_dim = 32, .top_k = 8}; }),
              {"index_head_dim is 32", "64"});
  check_error(ModelArchConfig::create({.dims = k96Heads}, 0), {"num_hidden_layers is 0"});
  check_error(ModelArchConfig::create({{}, {}}), {"none of the 2 layers"});
  check_error(ModelArchConfig::create({{attention({.dims = k96Heads}), attention({.dims = kGqa})}}),
              {"hidden_size is 4096", "7168"});
}

TEST_CASE("the query scale steps at each multiple of the original context") {
  const RopeConfig rope = {.original_max_position_embeddings = 8192, .llama_4_scaling_beta = 0.1};
  CHECK(rope.query_scale(8191) == 1);
  CHECK(std::abs(rope.query_scale(8192) - 1.0693147) < 1e-7);
  CHECK(std::abs(rope.query_scale(30000) - 1.1386294) < 1e-7);
}

TEST_CASE("an indexer's keys need a norm") {
  const IndexerConfig indexer{
      .num_heads = 2, .head_dim = 128, .top_k = 8, .key_norm = NormKind::none};
  check_error(AttentionConfig::create({.dims = k96Heads, .indexer = indexer}),
              {"key_norm", "rms or layer"});
}

TEST_CASE("layers that differ have no common value, and the max head size") {
  AttentionDims wide = k96Heads;
  wide.kv_lora_rank = 1024;
  const ModelArchConfig model = must(
      ModelArchConfig::create({{}, {attention({.dims = k96Heads})}, {attention({.dims = wide})}}));
  const auto rank = [](const AttentionConfig& one) { return one.dims().kv_lora_rank; };
  CHECK(model.num_layers() == 3);
  CHECK(model.num_attentions() == 2);
  CHECK(model.head_size() == 1088);
  CHECK_FALSE(detail::common_value(model, rank).has_value());
  CHECK(detail::common_value(must(model.first_layers(2)), rank) == 512);
  check_error(model.first_layers(4), {"is 4", "1 to 3"});
  check_error(model.first_layers(1), {"none of the 1 layers"});
}

TEST_CASE("shards split heads, keep the latent whole, and replicate scarce KV heads") {
  const ModelArchConfig mla = must(ModelArchConfig::create({.dims = k96Heads}, 2));
  const AttentionConfig part = must(mla.shard(8)).attentions()[1];
  CHECK(part.shape() == must(AttentionShape::absorbed(12, 512, 64, 1 / std::sqrt(192.0))));
  check_error(mla.shard(5), {"is 5", "1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 96"});
  check_error(mla.shard(0), {"is 0"});

  const AttentionConfig gqa = attention({.dims = kGqa});
  CHECK(must(gqa.shard(4)).shape() ==
        must(AttentionShape::grouped(8, 2, 128, 128, gqa.softmax_scale())));
  CHECK(must(gqa.shard(16)).dims().num_kv_heads() == 1);
  const AttentionDims awkward = {.hidden_size = 96, .num_heads = 12, .num_key_value_heads = 4};
  check_error(attention({.dims = awkward}).shard(3), {"one of 1, 2, 4, 12"});
}

TEST_CASE("cache sizes agree with published figures") {
  // DeepSeek-V3's 70.3 KB a token, FlashMLA's 656-byte row, and Llama 3 8B's 128 KiB a token.
  CHECK(footprint({.dims = k96Heads}, 61).bytes_per_token() == 70272);
  CHECK(footprint({.dims = k96Heads}, 1, CacheFormat::fp8_block).bytes_per_token() == 656);
  CHECK(footprint({.dims = kGqa}, 32).bytes_per_token() == 131072);
  // DeepSeek-V3.2's indexer key is 128 FP8 values and a scale.
  const AttentionFields sparse = {
      .dims = k96Heads, .indexer = IndexerConfig{.num_heads = 64, .head_dim = 128, .top_k = 2048}};
  CHECK(footprint(sparse, 1, CacheFormat::fp8_block).indexer_bytes_per_token() == 132);
  CHECK(footprint(sparse, 1, CacheFormat::fp8_block).bytes_per_token() == 656 + 132);
}

TEST_CASE("a window bounds a layer's cache") {
  const CacheFootprint windowed = footprint({.dims = k96Heads, .sliding_window = 100}, 1);
  CHECK(windowed.bytes(40) == 46080);
  CHECK(windowed.bytes(1'000'000) == 115200);
  CHECK(windowed.bytes_per_token_beyond_windows() == 0);
  CHECK(windowed.tokens_that_fit(115199) == 99);
  CHECK_FALSE(windowed.tokens_that_fit(115200).has_value());
}

TEST_CASE("a cache size that overflows or cannot be derived is not given") {
  CHECK_FALSE(footprint({.dims = k96Heads}, 61).bytes(std::int64_t{1} << 60).has_value());
  const auto model = must(ModelArchConfig::create({.dims = kGqa, .unknown_cache_size = "why"}, 1));
  check_error(CacheFootprint::create(model, CacheFormat::bf16), {"cannot be derived: why"});
}

class RandomDims {
 public:
  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }

  AttentionDims mla_dims() {
    return {.hidden_size = between(1, 9000),
            .num_heads = between(1, 160),
            .q_lora_rank = between(0, 1) * between(1, 2000),
            .kv_lora_rank = between(1, 1100),
            .qk_nope_head_dim = between(1, 300),
            .qk_rope_head_dim = 2 * between(0, 64),
            .v_head_dim = between(1, 300)};
  }

 private:
  std::mt19937 engine_{20260101};
};

constexpr int kTrials = 300;

TEST_CASE("property: MLA ignores head_dim and num_key_value_heads, and its weight shapes agree") {
  RandomDims random;
  for (int trial = 0; trial < kTrials; ++trial) {
    const AttentionDims dims = random.mla_dims();
    AttentionDims noisy = dims;
    noisy.head_dim = random.between(0, 600);
    noisy.num_key_value_heads = random.between(0, 200);
    const AttentionConfig config = attention({.dims = noisy});
    REQUIRE(config == attention({.dims = dims}));
    REQUIRE(config == attention(config.fields()));

    const AttentionShape heads = must(config.expanded_shape());
    const TensorShape query =
        shape_of(config, dims.q_lora_rank > 0 ? "q_b_proj.weight" : "q_proj.weight");
    const TensorShape down = shape_of(config, "kv_a_proj_with_mqa.weight");
    const TensorShape up = shape_of(config, "kv_b_proj.weight");
    const TensorShape out = shape_of(config, "o_proj.weight");
    const std::int64_t rope = down[0] - up[1];
    REQUIRE(rope == dims.qk_rope_head_dim);
    REQUIRE(up[0] - out[1] == query[0] - dims.num_heads * rope);
    REQUIRE(out == TensorShape{down[1], std::int64_t{heads.num_heads()} * heads.value_dim()});
    const double scale = config.softmax_scale();
    REQUIRE(std::abs(scale * scale * static_cast<double>(query[0]) - dims.num_heads) < 1e-9);
  }
}

TEST_CASE("property: a split exists when the ranks divide the heads, and the shards add up") {
  RandomDims random;
  for (int trial = 0; trial < kTrials; ++trial) {
    const AttentionConfig whole = attention({.dims = random.mla_dims()});
    const int ranks = random.between(1, 8);
    const Result<AttentionConfig> part = whole.shard(ranks);
    REQUIRE(part.ok() == (whole.dims().num_heads % ranks == 0));
    if (!part.ok()) continue;
    REQUIRE(part->softmax_scale() == whole.softmax_scale());
    REQUIRE(ranks * shape_of(*part, "kv_b_proj.weight")[0] ==
            shape_of(whole, "kv_b_proj.weight")[0]);
    REQUIRE(ranks * shape_of(*part, "o_proj.weight")[1] == shape_of(whole, "o_proj.weight")[1]);
  }
}

TEST_CASE("property: the tokens that fit do fit, and one more does not") {
  RandomDims random;
  for (int trial = 0; trial < kTrials; ++trial) {
    const AttentionDims dims = random.mla_dims();
    const int window = random.between(1, 500);
    const ModelArchConfig model = must(ModelArchConfig::create(
        {{attention({.dims = dims})}, {}, {attention({.dims = dims, .sliding_window = window})}}));
    const std::int64_t budget = random.between(0, 4'000'000);
    const std::int64_t tokens =
        must(CacheFootprint::create(model, CacheFormat::f32)).tokens_that_fit(budget).value_or(-1);
    const auto bytes = [&](std::int64_t count) {
      const std::int64_t rows = count + std::min<std::int64_t>(count, window);
      return rows * 4 * (dims.kv_lora_rank + dims.qk_rope_head_dim);
    };
    REQUIRE(bytes(tokens) <= budget);
    REQUIRE(bytes(tokens + 1) > budget);
  }
}

TEST_CASE("property: YaRN divides each frequency by between 1 and its factor, lower ones by more") {
  RandomDims random;
  for (int trial = 0; trial < kTrials; ++trial) {
    const int width = 2 * random.between(1, 64);
    const RopeConfig plain = {.theta = 1000.0 * random.between(1, 1000)};
    RopeConfig yarn = plain;
    yarn.scaling = RopeScaling::yarn;
    yarn.factor = random.between(1, 128);
    yarn.original_max_position_embeddings = random.between(256, 65536);
    yarn.truncate = random.between(0, 1) == 1;
    const std::vector<double> before = plain.inverse_frequencies(width, 1);
    const std::vector<double> after = yarn.inverse_frequencies(width, 1);
    double min_slowdown = 1;
    for (int i = 0; i < width / 2; ++i) {
      const double slowdown = before[i] / after[i];
      REQUIRE((slowdown > min_slowdown - 1e-9 && slowdown < yarn.factor + 1e-9));
      min_slowdown = slowdown;
    }
  }
}

}  // namespace
}  // namespace latentkv::testing
