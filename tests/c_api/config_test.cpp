// Configs through the C interface. Literal values are transformers', from tests/fixtures/configs.
#include <array>
#include <cmath>

#include "c_api/harness.hpp"
#include "latentkv/layer/rope_table.hpp"

namespace latentkv::testing {
namespace {

latentkv_config_fields kimi_fields() {
  return sized<latentkv_config_fields>({.num_layers = 3,
                                        .hidden_size = 7168,
                                        .num_heads = 96,
                                        .q_lora_rank = 1536,
                                        .kv_lora_rank = 512,
                                        .qk_nope_head_dim = 128,
                                        .qk_rope_head_dim = 64,
                                        .v_head_dim = 120});
}

Handle<latentkv_config> c_load(const std::string& name, std::vector<const char*> overrides = {}) {
  latentkv_config* config = nullptr;
  const std::string path = LATENTKV_FIXTURES "/configs/" + name + ".json";
  ok(latentkv_config_load(path.c_str(), overrides.data(), overrides.size(), &config));
  return {config, latentkv_config_destroy};
}

latentkv_attention_info first_attention(const Handle<latentkv_config>& config) {
  auto info = sized<latentkv_attention_info>();
  ok(latentkv_config_get_attention_info(config.get(), 0, &info));
  return info;
}

std::vector<int> widths(const latentkv_shape& shape) {
  return {shape.kind,    shape.num_heads, shape.num_kv_heads,
          shape.key_dim, shape.rope_dim,  shape.value_dim};
}

TEST_CASE("C: an MLA config whose heads do not divide its hidden size") {
  const auto config = c_config(kimi_fields());
  auto model = sized<latentkv_config_info>();
  ok(latentkv_config_get_info(config.get(), &model));
  CHECK(std::vector{model.num_layers, model.num_attentions, model.hidden_size, model.head_size} ==
        std::vector{3, 3, 7168, 576});

  const latentkv_attention_info info = first_attention(config);
  CHECK(info.kind == LATENTKV_ATTENTION_MLA);
  CHECK(std::vector{info.num_heads, info.num_kv_heads, info.head_size, info.qk_head_dim,
                    info.v_head_dim, info.q_lora_rank, info.kv_lora_rank, info.qk_nope_head_dim,
                    info.rope_dim} == std::vector{96, 1, 576, 192, 120, 1536, 512, 128, 64});
  CHECK(std::abs(info.softmax_scale - 0.07216878364870322) < 1e-15);

  auto shape = sized<latentkv_shape>();
  ok(latentkv_config_get_shape(config.get(), 2, &shape));
  CHECK(widths(shape) == std::vector<int>{LATENTKV_SHAPE_ABSORBED, 96, 1, 512, 64, 512});
  ok(latentkv_config_get_expanded_shape(config.get(), 2, &shape));
  CHECK(widths(shape) == std::vector<int>{LATENTKV_SHAPE_EXPANDED, 96, 96, 128, 64, 120});
  refused(latentkv_config_get_shape(config.get(), 3, &shape), "attention is 3, expected 0 to 2");

  std::int64_t bytes = 0;
  ok(latentkv_config_get_cache_bytes(config.get(), LATENTKV_CACHE_BF16, 10, &bytes));
  CHECK(bytes == 34560);  // 10 tokens, 3 layers, 576 values of 2 bytes.
  refused(latentkv_config_get_cache_bytes(config.get(), LATENTKV_CACHE_BF16, -1, &bytes), "is -1");

  latentkv_config* part = nullptr;
  refused(latentkv_config_shard(config.get(), 5, &part), "expected one of 1, 2, 3, 4, 6");
  ok(latentkv_config_shard(config.get(), 8, &part));
  CHECK(first_attention({part, latentkv_config_destroy}).num_heads == 12);
}

TEST_CASE("C: a grouped config") {
  auto fields = sized<latentkv_config_fields>({.num_layers = 1,
                                               .hidden_size = 100,
                                               .num_heads = 8,
                                               .num_key_value_heads = 2,
                                               .head_dim = 16,
                                               .rotary_dim = 4,
                                               .sliding_window = 50,
                                               .softmax_scale = 0.125});
  const auto config = c_config(fields);
  const latentkv_attention_info info = first_attention(config);
  CHECK(info.kind == LATENTKV_ATTENTION_GROUPED);
  CHECK(info.rope_dim == 4);
  CHECK(info.sliding_window == 50);
  auto shape = sized<latentkv_shape>();
  ok(latentkv_config_get_shape(config.get(), 0, &shape));
  CHECK(widths(shape) == std::vector<int>{LATENTKV_SHAPE_GROUPED, 8, 2, 16, 0, 16});
  CHECK(shape.softmax_scale == 0.125);
  refused(latentkv_config_get_expanded_shape(config.get(), 0, &shape), "expected mla",
          LATENTKV_ERROR_UNSUPPORTED);

  fields.head_dim = 0;
  latentkv_config* none = nullptr;
  refused(latentkv_config_create(&fields, &none), "hidden_size is 100");
  CHECK(none == nullptr);
}

void check_rope(const latentkv_rope_fields& c_rope, const RopeConfig& rope) {
  const latentkv_rope_fields block = sized(c_rope);
  latentkv_config_fields fields = kimi_fields();
  fields.qk_rope_head_dim = 8;
  fields.rope = &block;
  const auto config = c_config(fields);
  const auto cpp_config = must(AttentionConfig::create({{7168, 96, 1536, 512, 128, 8, 120}, rope}));
  CHECK(first_attention(config).softmax_scale == cpp_config.softmax_scale());
  CHECK(first_attention(config).rope_layout == c_rope.layout);

  const std::array<std::int32_t, 2> positions = {77, 9000};
  for (const int prompt_length : {0, 9001}) {
    std::vector<float> found(16);
    std::vector<float> expected(16);
    ok(latentkv_config_get_cos_sin(config.get(), 0, positions.data(), 2, prompt_length,
                                   found.data()));
    RopeTable(cpp_config).fill(positions[0], prompt_length, expected.data());
    RopeTable(cpp_config).fill(positions[1], prompt_length, expected.data() + 8);
    CHECK(relative_error(found, expected) <= 1e-7);
  }
}

TEST_CASE("C: every RoPE field reaches the table") {
  check_rope({}, {});
  check_rope({.layout = LATENTKV_ROPE_HALF_SPLIT,
              .scaling = LATENTKV_SCALING_LINEAR,
              .theta = 500,
              .factor = 4},
             {.theta = 500, .scaling = RopeScaling::linear, .factor = 4});
  check_rope(
      {.scaling = LATENTKV_SCALING_YARN, .factor = 40, .original_max_position_embeddings = 4096},
      {.scaling = RopeScaling::yarn, .factor = 40, .original_max_position_embeddings = 4096});
  check_rope({.scaling = LATENTKV_SCALING_YARN,
              .factor = 8,
              .original_max_position_embeddings = 4096,
              .untruncated = 1,
              .beta_fast = 20,
              .beta_slow = 2,
              .mscale = 0.9,
              .mscale_all_dim = 0.7,
              .attn_factor = 1.1},
             {.scaling = RopeScaling::yarn,
              .factor = 8,
              .original_max_position_embeddings = 4096,
              .beta_fast = 20,
              .beta_slow = 2,
              .truncate = false,
              .mscale = 0.9,
              .mscale_all_dim = 0.7,
              .attn_factor = 1.1});
  const std::vector<double> short_factor = {1, 2, 3, 4};
  const std::vector<double> long_factor = {5, 6, 7, 8};
  check_rope({.scaling = LATENTKV_SCALING_LONGROPE,
              .original_max_position_embeddings = 4096,
              .short_factor = short_factor.data(),
              .long_factor = long_factor.data(),
              .num_factors = 4,
              .attention_factor = 1.3},
             {.scaling = RopeScaling::longrope,
              .original_max_position_embeddings = 4096,
              .short_factor = short_factor,
              .long_factor = long_factor,
              .attention_factor = 1.3});
  check_rope({.scaling = LATENTKV_SCALING_LLAMA3,
              .factor = 8,
              .original_max_position_embeddings = 4096,
              .low_freq_factor = 2,
              .high_freq_factor = 9},
             {.scaling = RopeScaling::llama3,
              .factor = 8,
              .original_max_position_embeddings = 4096,
              .low_freq_factor = 2,
              .high_freq_factor = 9});
}

TEST_CASE("C: query scales by position, in a model without RoPE") {
  const auto rope = sized<latentkv_rope_fields>({.layout = LATENTKV_ROPE_NONE,
                                                 .original_max_position_embeddings = 100,
                                                 .llama_4_scaling_beta = 0.5});
  latentkv_config_fields fields = kimi_fields();
  fields.rope = &rope;
  const auto config = c_config(fields);
  const std::array<std::int32_t, 3> positions = {99, 100, -100};
  std::vector<float> scales(3);
  ok(latentkv_config_get_token_scales(config.get(), 0, positions.data(), 2, scales.data()));
  CHECK(relative_error(scales, std::vector{1.0F, 1 + std::log(2.0F) / 2, 0.0F}) <= 1e-6);
  refused(latentkv_config_get_token_scales(config.get(), 0, positions.data(), 3, scales.data()),
          "positions[2] is -100");
  refused(latentkv_config_get_cos_sin(config.get(), 0, positions.data(), 1, 0, scales.data()),
          "has no RoPE", LATENTKV_ERROR_UNSUPPORTED);
}

TEST_CASE("C: configs from files") {
  const auto deepseek = c_load("deepseek_v3", {"num_attention_heads=12"});
  const latentkv_attention_info info = first_attention(deepseek);
  CHECK(info.num_heads == 12);
  CHECK(std::abs(info.softmax_scale - 0.1352337788608801) < 1e-12);
  CHECK(info.latent_norm_eps == 1e-6);
  CHECK(std::string(info.undescribed).empty());
  CHECK(first_attention(c_load("deepseek_v32", {"index_topk=96"})).index_top_k == 96);
  CHECK(first_attention(c_load("hy_v4")).has_sinks == 1);

  const auto longcat = c_load("longcat_flash");
  auto model = sized<latentkv_config_info>();
  ok(latentkv_config_get_info(longcat.get(), &model));
  CHECK(model.num_attentions == 2 * model.num_layers);
  CHECK(first_attention(longcat).query_scale == 0.25);
  CHECK(std::abs(first_attention(longcat).latent_scale - std::sqrt(96.0 / 512)) < 1e-12);

  const auto strange = c_load("deepseek_v3", {"rope_scaling.rope_type=spiral"});
  ok(latentkv_config_get_info(strange.get(), &model));
  CHECK(std::string(model.warnings).find("spiral") != std::string::npos);
  CHECK(std::string(first_attention(strange).undescribed).find("spiral") != std::string::npos);

  // C's fields cannot express these, so C is told of them, and gets no tables that lack them.
  const auto learned =
      c_load("deepseek_v3", {"learned_rope_frequencies=true", "ssmax_scaling=true"});
  CHECK(std::string(first_attention(learned).undescribed) ==
        "a learned query scale for each head\nlearned RoPE frequencies");
  const std::int32_t position = 0;
  std::array<float, 64> row{};
  refused(latentkv_config_get_cos_sin(learned.get(), 0, &position, 1, 0, row.data()),
          "learned RoPE", LATENTKV_ERROR_UNSUPPORTED);
  refused(latentkv_config_get_token_scales(learned.get(), 0, &position, 1, row.data()),
          "learned query scale", LATENTKV_ERROR_UNSUPPORTED);

  latentkv_config* none = nullptr;
  refused(latentkv_config_load(LATENTKV_FIXTURES "/absent.json", nullptr, 0, &none), "absent.json",
          LATENTKV_ERROR_NOT_FOUND);
  const char* const missing = nullptr;
  refused(latentkv_config_load(LATENTKV_FIXTURES, &missing, 1, &none), "overrides[0] is null");
}

}  // namespace
}  // namespace latentkv::testing
