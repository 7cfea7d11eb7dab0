// Weight sources, types and shards, and the RoPE table.
#include <algorithm>
#include <functional>
#include <numeric>

#include "harness.hpp"
#include "latentkv/layer/tensor_map.hpp"

namespace latentkv::testing {
namespace {

/// The dummy weights of a module, as the caller's own tensors.
TensorMap own_tensors(const AttentionFields& fields) {
  TensorMap map;
  for (const ExpectedTensor& tensor : expected_tensors(must(AttentionConfig::create(fields)))) {
    map.set(tensor.name, must(DummyWeights().get(tensor.name, tensor.shape)));
  }
  return map;
}

Result<MlaWeights> load(const AttentionFields& fields, const TensorSource& source,
                        const WeightOptions& options = {}) {
  return MlaWeights::create(must(AttentionConfig::create(fields)), source, "", options);
}

TEST_CASE("regression: DeepSeek-V3 cut to 2 layers decodes on dummy weights, as expanded does") {
  const AttentionFields fields{.dims = {.hidden_size = 7168,
                                        .num_heads = 128,
                                        .q_lora_rank = 1536,
                                        .kv_lora_rank = 512,
                                        .qk_nope_head_dim = 128,
                                        .qk_rope_head_dim = 64,
                                        .v_head_dim = 128},
                               .rope = {.scaling = RopeScaling::yarn,
                                        .factor = 40,
                                        .original_max_position_embeddings = 4096,
                                        .mscale_all_dim = 1}};
  constexpr std::size_t kWidth = 7168;
  const TensorMap weights = own_tensors(fields);
  const auto last_of_three_tokens = [&](MlaForm form) {
    const Setup setup{
        .options = {
            .plan = {.cache_format = CacheFormat::f32, .max_query_tokens = 2, .max_kv_length = 3},
            .form = form}};
    Floats prompt = random_floats(2 * kWidth, 1);
    Floats next = random_floats(kWidth, 2);
    for (int layer = 0; layer < 2; ++layer) {
      Harness<> harness(fields, setup, weights);
      const SequenceId sequence = harness.cache.add_sequence();
      prompt = harness.extend(sequence, prompt);
      next = harness.extend(sequence, next);
    }
    return next;
  };
  CHECK(relative_error(last_of_three_tokens(MlaForm::absorbed),
                       last_of_three_tokens(MlaForm::expanded)) < kExactTolerance);
}

TEST_CASE("regression: a quantised kv_b_proj is absorbed by its values, not by its bytes") {
  const DType type = GENERATE(DType::fp8_e4m3, DType::fp8_e4m3fnuz);
  const MlaForm form = GENERATE(MlaForm::absorbed, MlaForm::expanded);
  // Blocks end inside heads, and those at the edges are partial.
  constexpr int kRows = 102;
  constexpr int kCols = 32;
  constexpr ScaleBlock kBlock{16, 12};
  const DummyWeights dummy(type);
  const Tensor codes = must(dummy.get("kv_b_proj.weight", {kRows, kCols}));
  const Tensor scales = must(dummy.get("kv_b_proj.weight_scale_inv", {7, 3}));
  Floats values;
  for (int index = 0; index < kRows * kCols; ++index) {
    const int block = index / kCols / kBlock.rows * 3 + index % kCols / kBlock.cols;
    values.push_back(load_element(type, codes.data, index) *
                     load_element(DType::f32, scales.data, block));
  }
  TensorMap plain = own_tensors(mla_fields());
  TensorMap quantised = plain;
  plain.set("kv_b_proj.weight", {DType::f32, codes.shape, values.data()});
  quantised.set("kv_b_proj.weight", codes);
  check_error(load(mla_fields(), quantised), {"kv_b_proj.weight_scale_inv", "missing"});
  quantised.set("kv_b_proj.weight_scale_inv", scales);

  Setup setup{.weights = {kBlock}};
  setup.options.form = form;
  const Floats input = random_floats(std::size_t{9} * kHidden, 1);
  CHECK(relative_error(Harness<>(mla_fields(), setup, quantised).prefill(input),
                       Harness<>(mla_fields(), setup, plain).prefill(input)) < kExactTolerance);
  CHECK(must(Linear::load(quantised, "kv_b_proj", kRows, kCols, false, kBlock)).view().data ==
        codes.data);
}

TEST_CASE("dummy weights of every type are reproducible and preserve the scale of activations") {
  const DType type =
      GENERATE(DType::f32, DType::f16, DType::bf16, DType::fp8_e4m3, DType::fp8_e4m3fnuz);
  constexpr int kOutputs = 1001;
  const int inputs = GENERATE(3, 2001);
  const auto matmul = [&](const char* name, std::uint64_t seed) {
    const Floats input(inputs, 1);
    Floats output(kOutputs);
    const Linear linear = must(Linear::load(DummyWeights(type, seed), name, kOutputs, inputs));
    CHECK(linear.view().dtype == type);
    must(cpu()->multiply(linear.product({input.data()}, {output.data()}, 1)));
    return output;
  };
  const Floats output = matmul("a", 1);
  const double power = std::inner_product(output.begin(), output.end(), output.begin(), 0.0);
  CHECK(std::abs(std::log(power / kOutputs)) < 0.5);
  CHECK(output == matmul("a", 1));
  CHECK(relative_error(matmul("b", 1), output) > 1);
  CHECK(relative_error(matmul("a", 2), output) > 1);
  check_error(DummyWeights().get("huge.weight", {1LL << 40, 1LL << 40}), {"huge.weight"});
}

template <class Layer>
void check_shards_add_up(const AttentionFields& fields, int ranks) {
  const Floats input = random_floats(std::size_t{14} * kHidden, 1);
  const DummyWeights source(DType::fp8_e4m3);
  constexpr ScaleBlock kBlock{16, 12};
  Floats sum(input.size());
  for (int rank = 0; rank < ranks; ++rank) {
    Harness<Layer> shard(fields, {.weights = {kBlock, rank, ranks}}, source);
    CHECK(shard.layer.config().dims().num_heads == fields.dims.num_heads / ranks);
    const Floats part = shard.prefill(input);
    std::transform(sum.begin(), sum.end(), part.begin(), sum.begin(), std::plus());
  }
  CHECK(relative_error(sum, Harness<Layer>(fields, {.weights = {kBlock}}, source).prefill(input)) <
        kExactTolerance);
}

TEST_CASE("the outputs of head shards add up to the whole layer's") {
  const int ranks = GENERATE(2, 6);
  AttentionFields fields = sparse_fields();
  fields.output_gate =
      GENERATE(OutputGate::per_head, OutputGate::per_value, OutputGate::from_query);
  check_shards_add_up<MlaLayer>(fields, ranks);
  check_shards_add_up<GqaLayer>(gqa_fields(), ranks);
}

TEST_CASE("a gate for each head equals a gate for each value with the head's row repeated") {
  AttentionFields per_value = mla_fields();
  per_value.output_gate = OutputGate::per_value;
  const Floats gate = must(load_floats(DummyWeights(), "linear_gate.weight", {6, kHidden}));
  Floats repeated;
  for (int value = 0; value < 6 * 7; ++value) {
    repeated = joined(repeated, rows(gate, value / 7, 1));
  }
  AttentionFields ungated = mla_fields();
  ungated.output_gate = OutputGate::none;
  TensorMap tensors = own_tensors(ungated);
  tensors.set("g_proj.weight", {DType::f32, {42, kHidden}, repeated.data()});
  const Floats input = random_floats(std::size_t{5} * kHidden, 1);
  CHECK(relative_error(Harness<>(per_value, {}, tensors).prefill(input),
                       Harness<>(mla_fields()).prefill(input)) < kExactTolerance);
}

TEST_CASE("incomplete or unsupported weights are refused by name") {
  AttentionFields fields = mla_fields();
  TensorMap tensors = own_tensors(fields);
  const Tensor other = must(DummyWeights().get("other", {3, 4}));
  check_error(load(fields, TensorMap()), {"q_a_proj.weight", "missing", "[12, 20]"});
  check_error(load(fields, tensors, {.rank = 2, .ranks = 2}), {"rank is 2", "0 to 1"});
  check_error(load(fields, tensors, {.ranks = 4}), {"4", "1, 2, 3, 6"});
  check_error(load(gqa_fields(), tensors), {"grouped", "expected mla"});
  check_error(load(windowed(sparse_fields()), tensors), {"indexer", "sliding window"});
  SECTION("a wrong shape") {
    tensors.set("o_proj.weight", other);
    check_error(load(fields, tensors), {"o_proj.weight", "[3, 4]", "[20, 42]"});
  }
  SECTION("a bias that would be left out") {
    tensors.set("kv_b_proj.bias", other);
    check_error(load(fields, tensors), {"kv_b_proj.bias"});
  }
  SECTION("another quantisation scheme") {
    tensors.set("q_b_proj.qweight", other);
    check_error(load(fields, tensors), {"q_b_proj.qweight", "GPTQ"});
  }
  SECTION("a feature that no option describes") {
    fields.undescribed = {"soft-capping", "ALiBi"};
    check_error(load(fields, tensors), {"soft-capping", "ALiBi"});
  }
}

/// A source as an engine wrote it before `get_stored` and `names_with_prefix` existed.
struct MinimalSource final : TensorSource {
  TensorMap map;
  bool contains(std::string_view name) const override { return map.contains(name); }
  Result<Tensor> get(std::string_view name, const TensorShape& shape) const override {
    return map.get(name, shape);
  }
};

TEST_CASE("regression: a tensor that the module would leave unused is refused by name") {
  AttentionFields fields = mla_fields();
  fields.output_gate = OutputGate::none;
  MinimalSource minimal;
  TensorMap& tensors = minimal.map = own_tensors(fields);
  const Tensor other = must(DummyWeights().get("other", {3, 4}));
  const Floats zeros(102);
  tensors.set("rotary_emb.inv_freq", other);
  for (const char* calibration : {"k_scale", "o_proj.input_scale"}) {
    tensors.set(calibration, {DType::f32, {}, zeros.data()});
  }
  tensors.set("empty.weight", {DType::f32, {0, 4}});
  tensors.set("kv_b_proj.bias", {DType::f32, {102}, zeros.data()});
  CHECK(load(fields, tensors).ok());
  CHECK(load(fields, minimal).ok());

  SECTION("a known feature") {
    tensors.set("gate_proj.weight", other);
    check_error(load(fields, minimal), {"'gate_proj.weight'"});
  }
  SECTION("a scale for each head, which is calibration only in a quantised model") {
    tensors.set("q_scale", other);
    CHECK(load(fields, tensors, {.quantisation = {QuantMethod::scaled}}).ok());
  }
  SECTION("a scale for each input") {
    tensors.set("o_proj.input_scale", other);
  }
  SECTION("a scalar that a model may have learned") {
    tensors.set("output_scale", {DType::f32, {}, zeros.data()});
  }
  SECTION("an unknown one") {
    tensors.set("o_proj.lora\n", other);
    check_error(load(fields, tensors), {"'o_proj.lora?'", "allow_unused_tensors"});
  }
  CHECK_FALSE(load(fields, tensors).ok());
  constexpr WeightOptions kAllowing{.allow_unused_tensors = true};
  CHECK(load(fields, tensors, kAllowing).ok());
}

TEST_CASE("GQA weights refuse an unused tensor too") {
  TensorMap tensors = own_tensors(gqa_fields());
  const AttentionConfig config = must(AttentionConfig::create(gqa_fields()));
  CHECK(GqaWeights::create(config, tensors, "").ok());
  tensors.set("q_norm.weight", must(DummyWeights().get("q_norm.weight", {4})));
  check_error(GqaWeights::create(config, tensors, ""), {"q_norm.weight"});
}

TEST_CASE("a module that shares its selection may keep the indexer that it was trained with") {
  AttentionFields fields = sparse_fields();
  const TensorMap tensors = own_tensors(fields);
  fields.indexer->shared = true;
  CHECK(load(fields, tensors).ok());
  fields.indexer.reset();
  check_error(load(fields, tensors), {"indexer."});
}

TEST_CASE("FP8 scales for a matrix or for each output load from any source") {
  const TensorShape shape = GENERATE(TensorShape{}, TensorShape{1}, TensorShape{3, 1});
  const Floats scales = {2, 3, 5};
  MinimalSource minimal;
  minimal.map.set("w.weight", must(DummyWeights(DType::fp8_e4m3).get("w.weight", {3, 200})));
  minimal.map.set("w.weight_scale", {DType::f32, shape, scales.data()});
  for (const TensorSource* source : std::vector<const TensorSource*>{&minimal, &minimal.map}) {
    CHECK(must(Linear::load(*source, "w", 3, 200)).view().scale_at(2, 199) ==
          (shape.size() == 2 ? 5 : 2));
  }
  // These weights may or may not have been divided by their scale.
  minimal.map.set("w.weight", must(DummyWeights(DType::bf16).get("w.weight", {3, 200})));
  check_error(Linear::load(minimal, "w", 3, 200), {"w.weight_scale"});
}

TEST_CASE("module_prefix skips layers without a cache, and numbers a layer's several modules") {
  const AttentionConfig module = must(AttentionConfig::create(mla_fields()));
  const ModelArchConfig model = must(ModelArchConfig::create({{}, {module}, {module, module}}));
  const auto prefix_in = [&](const char* tensor, std::size_t index) {
    MinimalSource source;
    source.map.set(tensor, {});
    return must(module_prefix(source, model, index));
  };
  CHECK(must(module_prefix(DummyWeights(), model, 0)) == "model.layers.1.self_attn");
  CHECK(must(module_prefix(DummyWeights(), model, 1)) == "model.layers.2.self_attn.0");
  CHECK(prefix_in("language_model.model.layers.2.self_attn.1.o_proj.qweight", 2) ==
        "language_model.model.layers.2.self_attn.1");
  CHECK(prefix_in("model.layers.1.attention.dense.weight", 0) == "model.layers.1.attention");
  CHECK(prefix_in("blk.1.attn_output.weight", 0) == "blk.1");
  check_error(module_prefix(DummyWeights(), model, 3), {"index is 3", "0 to 2"});
}

TEST_CASE("RoPE angles stay exact at distant positions") {
  const RopeTable table(must(AttentionConfig::create(mla_fields())));
  REQUIRE(table.width() == 4);
  Floats found(4);
  table.fill(1'000'000'001, 0, found.data());
  // With theta 10000 and two pairs, the frequencies are 1 and 1/100.
  const Floats expected = {
      static_cast<float>(std::cos(1'000'000'001.0L)), static_cast<float>(std::cos(10'000'000.01L)),
      static_cast<float>(std::sin(1'000'000'001.0L)), static_cast<float>(std::sin(10'000'000.01L))};
  CHECK(relative_error(found, expected) < 1e-6);
}

TEST_CASE("LongRoPE takes its long factors beyond the training context, or for a longer prompt") {
  AttentionFields fields = mla_fields();
  fields.rope = {.scaling = RopeScaling::longrope,
                 .original_max_position_embeddings = 8,
                 .short_factor = {2, 1},
                 .long_factor = {5, 1}};
  const RopeTable table(must(AttentionConfig::create(fields)));
  const auto first_cosine = [&](int position, int prompt_length) {
    Floats cos_sin(4);
    table.fill(position, prompt_length, cos_sin.data());
    return cos_sin[0];
  };
  CHECK(std::abs(first_cosine(7, 8) - std::cos(7 / 2.0)) < 1e-6);
  CHECK(std::abs(first_cosine(8, 0) - std::cos(8 / 5.0)) < 1e-6);
  CHECK(std::abs(first_cosine(7, 9) - std::cos(7 / 5.0)) < 1e-6);
}

}  // namespace
}  // namespace latentkv::testing
