// The rules that resolve a config's keys.
#include <cstdint>
#include <string>
#include <vector>

#include "configs.hpp"
#include "latentkv/cache/footprint.hpp"
#include "latentkv/config/tensor_shapes.hpp"

namespace latentkv::testing {
namespace {

CacheFootprint footprint(const ConfigFile& file) {
  return must(CacheFootprint::create(file.arch, CacheFormat::bf16));
}

void check_frequencies(const AttentionConfig& module, std::int64_t length,
                       const std::vector<double>& expected) {
  const auto frequencies = module.rope().inverse_frequencies(module.dims().rope_dim(), length);
  REQUIRE(frequencies.size() == expected.size());
  for (std::size_t i = 0; i < expected.size(); ++i) {
    CHECK(is_close(frequencies[i], expected[i], 1e-5));  // transformers computes them in f32.
  }
}

void check_layers(const ModelArchConfig& model, const ConfigKeys& expected) {
  Numbers with_attention;
  Numbers with_indexer;
  for (int i = 0; i < model.num_layers(); ++i) {
    for (const AttentionConfig& module : model.layers()[i]) {
      with_attention.push_back(i);
      if (module.fields().indexer && !module.fields().indexer->shared) with_indexer.push_back(i);
    }
  }
  CHECK(with_attention == must(expected.get_ints("attention_layers")));
  CHECK(with_indexer == must(expected.get_ints("indexer_layers")));
}

TEST_CASE("layers, tensors, scales and frequencies are those that transformers builds") {
  const ConfigKeys cases = parse_json(read_file(fixture("configs/expected.json")));
  REQUIRE(cases.names().size() >= 28);
  for (const std::string_view name : cases.names()) {
    INFO(name);
    const ConfigKeys expected = must(cases.get_object(name));
    const ConfigFile file = must(load_config(fixture(concat("configs/", name, ".json"))));
    const AttentionConfig module = first(file);
    const auto number = [&](std::string_view key) { return must(expected.get_double(key, 1e-6)); };
    check_layers(file.arch, expected);
    CHECK(is_close(module.softmax_scale(), number("softmax_scale")));
    CHECK(is_close(module.fields().query_scale, number("query_scale")));
    CHECK(is_close(module.fields().latent_scale, number("latent_scale")));
    CHECK(module.fields().latent_norm_eps == number("latent_norm_eps"));

    const ConfigKeys shapes = must(expected.get_object("tensors"));
    CHECK(expected_tensors(module).size() == shapes.names().size());
    for (const ExpectedTensor& tensor : expected_tensors(module)) {
      INFO(tensor.name);
      CHECK(tensor.shape == must(shapes.get_ints(tensor.name)));
    }

    REQUIRE((module.rope().layout != RopeLayout::none) == expected.has("frequencies"));
    if (!expected.has("frequencies")) continue;
    CHECK(is_close(module.rope().cos_sin_scale(), number("cos_sin_scale")));
    check_frequencies(module, 1, must(expected.get_doubles("frequencies")));
    const char* long_key = expected.has("long_frequencies") ? "long_frequencies" : "frequencies";
    check_frequencies(module, 1'000'000, must(expected.get_doubles(long_key)));
  }
}

TEST_CASE("regression: a 96-head config with hidden size 7168 is accepted") {
  CHECK(first(config(mla_json())).dims().qk_head_dim() == 192);
  CHECK(config(mla_json()).arch.head_size() == 576);
}

TEST_CASE("regression: head_dim 0, null or absent outside MLA is hidden / heads") {
  for (const char* head_dim : {R"("head_dim": 0)", R"("head_dim": null)", R"("other": 0)"}) {
    const ConfigFile file = config(concat(R"({"language_config": {"model_type": "deepseek_v2",
        "hidden_size": 1280, "num_attention_heads": 10, "num_hidden_layers": 2,
        "use_mla": false, "v_head_dim": 0, )",
                                          head_dim, "}}"));
    CHECK(first(file).shape() ==
          must(AttentionShape::grouped(10, 10, 128, 128, 1 / std::sqrt(128))));
    CHECK(first(file).rope().layout == RopeLayout::half_split);
  }
}

TEST_CASE("regression: attn_factor multiplies the cos/sin scale, without a warning") {
  const ConfigFile file =
      config(yarn_json(R"("mscale": 1, "mscale_all_dim": 0, "attn_factor": 0.5)"));
  CHECK(is_close(first(file).rope().cos_sin_scale(), 0.684444, 1e-6));
  CHECK(is_close(first(file).softmax_scale(), 0.0721688, 1e-6));
  CHECK(joined(file.warnings).empty());
}

TEST_CASE("regression: head_dim does not overwrite MLA's rope width") {
  const ConfigFile file = config(mla_json(R"("head_dim": 192)"), {"qk_nope_head_dim=192"});
  CHECK(first(file).dims().rope_dim() == 64);
  CHECK(first(file).dims().qk_head_dim() == 256);
}

TEST_CASE("regression: YaRN's mscale_all_dim reaches the softmax scale") {
  const AttentionConfig module =
      first(config(yarn_json(R"("mscale": 0.707, "mscale_all_dim": 0.707)")));
  CHECK(is_close(module.softmax_scale(), 0.114721, 1e-5));
  CHECK(module.rope().cos_sin_scale() == 1);
}

TEST_CASE("other spellings and nestings give the same model") {
  const ModelArchConfig plain = config(mla_json()).arch;
  CHECK(config(R"({"dim": 7168, "n_heads": 96, "n_layers": 4, "attention_q_lora_dim": 1536,
      "attention_kv_lora_dim": 512, "attention_qk_dim": 128, "attention_qk_rope_dim": 64,
      "attention_v_dim": 128})")
            .arch == plain);
  CHECK(config(concat(R"({"hidden_size": 1, "head_dim": 3, "text_config": )", mla_json(), "}"))
            .arch == plain);
  CHECK(config(concat(R"({"thinker_config": {"text_config": )", mla_json(), "}}")).arch == plain);
  CHECK(config(concat(R"({"model": )", mla_json(), "}")).arch == plain);
  CHECK(config(mla_json(R"("model": {"n_head": 2}, "model_type": "next_month")")).arch == plain);

  const auto kv_heads = [](std::string_view keys) {
    return first(config(gqa_json(keys))).dims().num_kv_heads();
  };
  CHECK(kv_heads(R"("multi_query": true, "num_kv_heads": 8)") == 1);
  CHECK(kv_heads(R"("multi_query": true, "new_decoder_architecture": true, "num_kv_heads": 4)") ==
        4);
  CHECK(kv_heads(R"("multi_query_attention": true, "multi_query_group_num": 2)") == 2);
  CHECK(kv_heads(R"("multi_query_attention": false, "multi_query_group_num": 2)") == 8);
  CHECK(config(R"({"n_embd": 1600, "n_head": 25, "n_layer": 2})").arch.head_size() == 64);
}

TEST_CASE("an absent key takes the family's default, and null or 0 does not") {
  const std::string json = gqa_json(R"("model_type": "deepseek_v3")");
  CHECK(first(config(json)).dims().q_lora_rank == 1536);
  CHECK(origin(config(json), "q_lora_rank").origin == "q_lora_rank (family default)");
  CHECK(first(config(json, {"q_lora_rank=null"})).dims().q_lora_rank == 0);
  CHECK(first(config(json, {"q_lora_rank=0"})).dims().q_lora_rank == 0);
  CHECK_FALSE(config(json, {"kv_lora_rank=null"}).arch.is_mla());
  check_error(parse_config(gqa_json(R"("kv_lora_rank": 512)")), {"qk_rope_head_dim is missing"});
}

TEST_CASE("families set the layouts that their modelling code has") {
  const auto fields = [](std::string_view type, std::string_view more = "") {
    return first(config(mla_json(concat(R"("model_type": ")", type, "\"", more)))).fields();
  };
  CHECK(fields("deepseek_v3").rope.layout == RopeLayout::interleaved);
  CHECK(fields("deepseek_v3", R"(, "rope_interleave": false)").rope.layout ==
        RopeLayout::half_split);
  CHECK(fields("deepseek_v2", R"(, "rope_interleave": false)").rope.layout ==
        RopeLayout::interleaved);
  CHECK(fields("minicpm3").rope.layout == RopeLayout::half_split);
  CHECK(fields("kimi_linear").rope.layout == RopeLayout::none);
  CHECK(fields("deepseek_v32").indexer->rope_layout == RopeLayout::half_split);
  CHECK(fields("glm_moe_dsa").indexer->rope_layout == RopeLayout::interleaved);
  CHECK(fields("hy_v4").indexer->rope_last);
  CHECK(fields("hy_v4", R"(, "rms_norm_eps": 0.001)").indexer->key_norm_eps == 0.001);
}

TEST_CASE("each way of listing layers is understood") {
  const auto letters = [](std::string_view keys) { return layer_letters(config(gqa_json(keys))); };
  CHECK(letters(R"("layer_types": ["mamba", "attention", "conv", "full_attention", "mlp"])") ==
        "-A-A");
  CHECK(letters(R"("linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3, 4]})") ==
        "-A--");
  CHECK(letters(R"("linear_attn_config": {"full_attn_layers": [2], "kda_layers": [0, 1, 3]})") ==
        "--A-");
  CHECK(letters(R"("hybrid_override_pattern": "M*-*")") == "-A-A");
  CHECK(letters(R"("layer_group_size": 3)") == "--A-");
  CHECK(letters(R"("attn_layer_indices": [0, 3])") == "A--A");
  CHECK(letters(R"("num_kv_heads": [2, 0, 4, 0])") == "A-A-");
  CHECK(letters(R"("block_types": ["recurrent", "attention"], "attention_window_size": 9)") ==
        "-W-W");
  CHECK(letters(R"("sliding_window": 9)") == "WWWW");
  CHECK(letters(R"("sliding_window": 9, "use_sliding_window": false)") == "AAAA");
  CHECK(letters(R"("sliding_window": 9, "use_sliding_window": true, "max_window_layers": 3)") ==
        "AAAW");
  CHECK(letters(R"("sliding_window": 9, "sliding_window_pattern": 2)") == "WAWA");
  CHECK(letters(R"("sliding_window": 9, "sliding_window_pattern": "LLG")") == "WWAW");
  CHECK(letters(R"("sliding_window": 9, "hybrid_layer_pattern": [0, 1, 1, 0])") == "AWWA");
  CHECK(layer_letters(config(mla_json(R"("architectures": ["LongcatCausalLM"], "cli_factor": 2,
      "index_topk": 8, "index_n_heads": 2, "index_head_dim": 64)"))) == "ISIS");
  check_error(parse_config(gqa_json(R"("layer_types": ["attention"])")),
              {"layer_types has 1", "4 layers"});
}

TEST_CASE("models with two geometries get each layer's own cache size") {
  const ConfigFile mla = config(mla_json(R"("swa_kv_lora_rank": 1024, "sliding_window_size": 10,
      "swa_rope_theta": 500, "sliding_window_pattern": 4)"));
  CHECK(footprint(mla).bytes_per_token() == 3 * 2176 + 1152);
  CHECK(footprint(mla).bytes(100) == 10 * 3 * 2176 + 100 * 1152);
  CHECK(first(mla).rope().theta == 500);
  const ConfigFile grouped = config(gqa_json(R"("num_kv_shared_layers": 1,
      "per_layer_config": {"01": {"head_dim": 128, "num_key_value_heads": 1}})"));
  CHECK(footprint(grouped).bytes_per_token() == 2048 + 512 + 2048);
}

TEST_CASE("DeepSeek-V4's shared row is a kind of its own") {
  const std::string json = gqa_json(R"("head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 32,
      "sliding_window": 128, "compress_ratios": [0, 4, 128, 0, 0], "compress_rope_theta": 160000,
      "index_topk": 512, "index_n_heads": 4, "index_head_dim": 128,
      "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536})");
  const ConfigFile file = config(json);
  const AttentionConfig compressed = file.arch.attentions()[1];
  CHECK(file.arch.is_mla());
  CHECK(compressed.shape() == must(AttentionShape::absorbed(8, 512, 0, 1 / std::sqrt(512))));
  CHECK(first(file).rope().scaling == RopeScaling::none);
  CHECK(compressed.rope().theta == 160000);
  CHECK(compressed.rope().cos_sin_scale() == 1);
  CHECK(compressed.fields().compressor.overlaps);
  CHECK_FALSE(file.arch.attentions()[2].fields().compressor.overlaps);
  constexpr int kStateBytes = (80 + 512) * 1024;
  CHECK(footprint(file).bytes(1280) == (4 * 128 + 320 + 10) * 1024 + 320 * 256 + kStateBytes);
  // Layer 2 reads layer 1's entries, and so has neither entries nor state.
  const ConfigFile sharing = config(json, {"kv_source_layer_ids=[1]", "compress_ratios=[0,8,8,0]"});
  CHECK(footprint(sharing).bytes(1280) == (4 * 128 + 160) * 1024 + 8 * 4096);
}

TEST_CASE("the native files' YaRN blocks are read") {
  const std::string mistral = mla_json(R"("yarn": {"alpha": 2, "beta": 16, "factor": 40,
      "original_max_position_embeddings": 8192, "apply_scale": false},
      "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8192})");
  const AttentionConfig module = first(config(mistral));
  CHECK((module.rope().beta_fast == 16 && module.rope().beta_slow == 2));
  CHECK(module.rope().cos_sin_scale() == 1);
  CHECK(module.rope().llama_4_scaling_beta == 0.1);
  CHECK(is_close(module.softmax_scale(), 0.0721688, 1e-6));
  CHECK(
      is_close(first(config(mistral, {"yarn.apply_scale=true"})).softmax_scale(), 0.135234, 1e-5));
  const std::string deepseek =
      mla_json(R"("rope_factor": 40, "original_seq_len": 4096, "mscale": 0.707)");
  CHECK(is_close(first(config(deepseek)).softmax_scale(), 0.114721, 1e-5));
}

TEST_CASE("a RoPE type, a RoPE key or a layer type that is not understood is reported") {
  CHECK(joined(config(mla_json(R"("notes": [1, {}])")).warnings).empty());
  CHECK(mentions(config(yarn_json(R"("novel": 1)")).warnings, "rope_scaling.novel"));

  const ConfigFile rope = config(mla_json(R"("rope_scaling": {"rope_type": "spiral"})"));
  CHECK(mentions(rope.warnings, "spiral"));
  CHECK(mentions(first(rope).fields().undescribed, "spiral"));
  CHECK_FALSE(origin(rope, "softmax_scale").is_known);

  const ConfigFile layers = config(mla_json(), {R"(layer_types=["novel"])", "num_hidden_layers=1"});
  CHECK_FALSE(origin(layers, "num_attention_layers").is_known);
  check_error(CacheFootprint::create(layers.arch, CacheFormat::f16), {"layer type 'novel'"});

  CHECK(mentions(first(config(gqa_json(R"("attn_logit_softcapping": 50.0)"))).fields().undescribed,
                 "soft-cap"));
  CHECK(joined(first(config(gqa_json(R"("alibi": false)"))).fields().undescribed).empty());
}

TEST_CASE(
    "overrides reach the text config, take precedence over other sources, and show in origins") {
  const std::string json = concat(R"({"vocab_size": 9, "text_config": )",
                                  mla_json(R"("model_type": "deepseek_v2")"), "}");
  const ConfigFile file =
      config(json, {"n_heads=12", "rope_interleave=false", "text_config.v_head_dim = 64",
                    "rope_scaling.type=linear", "rope_scaling.factor=2", "hiden_size=8"});
  CHECK(first(file).dims().num_heads == 12);
  CHECK(first(file).dims().v_head_dim == 64);
  CHECK(first(file).rope().layout == RopeLayout::half_split);
  CHECK(first(file).rope().factor == 2);
  CHECK(origin(file, "num_heads").origin == "n_heads (override)");
  CHECK(origin(file, "head_size").origin == "kv_lora_rank + qk_rope_head_dim");
  CHECK(file.warnings.size() == 1);
  CHECK(mentions(file.warnings, "hiden_size"));
  CHECK(must(file.keys.get_int("vocab_size")) == 9);
  check_error(parse_config(json, Overrides{"heads"}), {"'heads'", "key=value"});
  check_error(parse_config(json, Overrides{"hidden_size.x=1"}), {"hidden_size is 7168", "object"});
  check_error(parse_config(json, Overrides{"hidden_size=big"}),
              {"text_config.hidden_size is \"big\""});
}

TEST_CASE("an override finds the RoPE block under either name, and an ignored block is reported") {
  const std::string json =
      mla_json(R"("rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500})");
  const RopeConfig rope = first(config(json, {"rope_scaling.factor=8", "rope_theta=900"})).rope();
  CHECK((rope.scaling == RopeScaling::linear && rope.factor == 8 && rope.theta == 900));
  const ConfigFile both = config(json, {R"(rope_scaling={"type": "linear", "factor": 3})"});
  CHECK((first(both).rope().factor == 3 && first(both).rope().theta == 500));
  CHECK(mentions(both.warnings, "rope_parameters.factor is not applied"));
}

TEST_CASE("mscale_all_dim reaches MLA's softmax scale under every scaled RoPE type") {
  const std::string json = yarn_json(R"("mscale_all_dim": 0.707)");
  const auto with_type = [&](std::string_view type) {
    return config(json,
                  {concat("rope_scaling.type=", type), "qk_nope_head_dim=190", "qk_rope_head_dim=2",
                   "rope_scaling.short_factor=[1]", "rope_scaling.long_factor=[2]"});
  };
  for (const char* type : {"linear", "llama3", "longrope"}) {
    CHECK(is_close(first(with_type(type)).softmax_scale(), 0.114721, 1e-5));
  }
  CHECK(first(with_type("linear")).rope().cos_sin_scale() == 1);
  CHECK(is_close(first(with_type("default")).softmax_scale(), 0.0721688, 1e-6));
  CHECK_FALSE(origin(with_type("dynamic"), "softmax_scale").is_known);
}

TEST_CASE("no RoPE type or key is dropped without a warning") {
  const auto warnings = [](std::string_view keys) { return config(mla_json(keys)).warnings; };
  const auto unused =
      warnings(R"("mla_use_nope": true, "rope_scaling": {"type": "spiral", "novel": 1})");
  CHECK((mentions(unused, "spiral") && mentions(unused, "rope_scaling.novel")));
  CHECK(warnings(R"("mla_use_nope": true,
      "rope_parameters": {"rope_type": "default", "rope_theta": 5})")
            .empty());
  CHECK(mentions(warnings(R"("rope_scaling": {"type": "dynamic", "factor": 2, "novel": 1})"),
                 "rope_scaling.novel"));
  CHECK(mentions(warnings(R"("rope_scaling": {"type": "linear", "factor": 2},
      "rope_parameters": {"rope_type": "spiral", "factor": 2})"),
                 "spiral"));
  CHECK(mentions(warnings(R"("rope_scaling": {"type": "spiral", "rope_type": "default"})"),
                 "spiral"));
  CHECK(warnings(R"("rope_scaling": {"type": "mrope", "rope_type": "default"})").empty());
}

TEST_CASE("an override takes precedence over aliases of its key") {
  const ConfigFile plain = config(
      mla_json(R"("rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500})"),
      {"rope_scaling=null"});
  CHECK(first(plain).rope() == RopeConfig{.theta = 500});
  CHECK(joined(plain.warnings).empty());
  for (const char* keys : {R"("multi_query": true)", R"("multi_query_attention": false)"}) {
    CHECK(first(config(gqa_json(keys), {"num_key_value_heads=4"})).dims().num_kv_heads() == 4);
    CHECK(first(config(gqa_json(keys), {"n_head_kv=2"})).dims().num_kv_heads() == 2);
  }
}

TEST_CASE("a sliding window of -1 is no window") {
  CHECK(config(mla_json(R"("sliding_window": -1)")).arch == config(mla_json()).arch);
  CHECK(layer_letters(config(mla_json(R"("sliding_window": -1,
      "layer_types": ["local", "global", "local", "global"])"))) == "AAAA");
  check_error(parse_config(mla_json(R"("sliding_window": -2)")), {"sliding_window is -2"});
}

TEST_CASE("a family's default that is not assumed gives a warning or a refusal") {
  CHECK(mentions(config(mla_json(R"("model_type": "mistral4")")).warnings, "YaRN"));
  CHECK(mentions(config(mla_json(R"("model_type": "kimi_linear")")).warnings, "layer_types"));
  CHECK(config(mla_json(R"("model_type": "mistral4")"), {"rope_scaling=null"}).warnings.empty());
  check_error(parse_config(gqa_json(R"("model_type": "deepseek_v4")")),
              {"compress_ratios is missing"});
}

TEST_CASE("other keys are read with their types") {
  const ConfigKeys keys = config(mla_json(R"("quant": {"method": "fp8", "block": [128, 64.0]},
      "on": 1, "none": null, "limit": {"__float__": "-Infinity"}, "bare": Infinity)"))
                              .keys;
  CHECK(must(keys.get_string("quant.method")) == "fp8");
  CHECK(must(must(keys.get_object("quant")).get_ints("block")) == Numbers{128, 64});
  CHECK(must(keys.get_bool("on")));
  CHECK(must(keys.get_int("none", 7)) == 7);
  CHECK(must(keys.get_double("limit")) == -must(keys.get_double("bare")));
  CHECK(std::isinf(must(keys.get_double("bare"))));
  check_error(keys.get_int("none"), {"none is null"});
  check_error(keys.get_strings("quant.block"), {"quant.block[0] is 128", "string"});
  check_error(keys.get_bool("hidden_size"), {"hidden_size is 7168", "true or false"});
}

}  // namespace
}  // namespace latentkv::testing
