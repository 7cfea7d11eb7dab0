// Families whose attention differs from layer to layer, or in ways that no key states.
#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "configs.hpp"
#include "latentkv/cache/footprint.hpp"

namespace latentkv::testing {
namespace {

constexpr std::string_view kIndexer =
    R"("index_topk": 8, "index_n_heads": 2, "index_head_dim": 128)";
// Bytes in bf16.
constexpr std::int64_t kRow = 1152;
constexpr std::int64_t kIndexKey = 256;

CacheFootprint footprint_of(const ConfigFile& file) {
  return must(CacheFootprint::create(file.arch, CacheFormat::bf16));
}

ConfigFile sparse_config(std::string_view keys, const Overrides& overrides = {}) {
  return config(mla_json(concat(kIndexer, ", ", keys)), overrides);
}

TEST_CASE("regression: gated_attention and gated_mla gate MLA's output") {
  const auto gate = [](std::string_view keys) {
    const ConfigFile file = config(mla_json(keys));
    CHECK(joined(file.warnings).empty());
    return first(file).fields().output_gate;
  };
  CHECK(gate(R"("model_type": "deepseek_v3", "gated_attention": true)") == OutputGate::per_value);
  CHECK(gate(R"("gated_attention": "headwise")") == OutputGate::per_head);
  CHECK(gate(R"("gated_mla": true, "gating_type": "headwise")") == OutputGate::per_head);
  CHECK(gate(R"("model_type": "hy_v4", "gated_mla": false)") == OutputGate::none);
  const std::string ling = R"("model_type": "bailing_hybrid", "layer_group_size": 2)";
  CHECK(gate(ling) == OutputGate::per_head);
  CHECK(gate(ling + R"(, "architectures": ["BailingMoeV2_5ForCausalLM"])") == OutputGate::none);
}

TEST_CASE("regression: hy_v4 is interleaved, unless its keys say otherwise") {
  const auto layouts = [](std::string_view more) {
    const AttentionFields fields =
        first(config(mla_json(concat(R"("model_type": "hy_v4")", more)))).fields();
    return std::vector{fields.rope.layout, fields.indexer->rope_layout};
  };
  CHECK(layouts("") == std::vector{RopeLayout::interleaved, RopeLayout::interleaved});
  CHECK(layouts(R"(, "rope_interleave": false, "indexer_rope_interleave": false)") ==
        std::vector{RopeLayout::half_split, RopeLayout::half_split});
}

TEST_CASE("regression: indexed_attention is a sparse layer") {
  const std::string types = R"("layer_types": ["indexed_attention", "full_attention",
      "deepseek_sparse_attention", "linear_attention"])";
  const ConfigFile file = sparse_config(types);
  CHECK(layer_letters(file) == "IAI-");
  CHECK(footprint_of(file).bytes_per_token() == 3 * kRow + 2 * kIndexKey);
  CHECK(mentions(sparse_config(types, {"dsa_layers=[0]"}).warnings, "dsa_layers leaves out"));
  CHECK(mentions(config(mla_json(types)).warnings, "index_topk is missing"));
  check_error(CacheFootprint::create(config(gqa_json(types)).arch, CacheFormat::f16),
              {"outside MLA"});
}

TEST_CASE("regression: swa_layers and dsa_layers give each layer its kind") {
  const std::string lists = R"("swa_layers": [1, 2, 4], "dsa_layers": [0], "sliding_window": 5,
      "sliding_window_list": [10, 20, 30])";
  const ConfigFile file = sparse_config(lists);
  CHECK(layer_letters(file) == "IWWA");
  CHECK(joined(file.warnings).empty());
  CHECK(footprint_of(file).bytes(100) == (100 + 10 + 20 + 100) * kRow + 100 * kIndexKey);
  CHECK(layer_letters(sparse_config(lists, {"dsa_layers=null"})) == "IWWI");
  CHECK(mentions(sparse_config(lists, {"dsa_layers=[1]"}).warnings, "both sliding and sparse"));
  check_error(parse_config(mla_json(lists), Overrides{"sliding_window_list=[1]"}),
              {"sliding_window_list", "3 swa_layers"});
  check_error(parse_config(mla_json(R"("swa_layers": [1])")), {"sliding_window is missing"});
}

TEST_CASE("regression: block_configs gives each layer its KV heads, or no attention") {
  const auto blocks = [](std::string_view last) {
    return gqa_json(concat(R"("block_configs": [
        {"attention": {"n_heads_in_group": 4, "no_op": false, "window_length": null}, "ffn": {}},
        {"attention": {"n_heads_in_group": null, "no_op": true}},
        {"attention": {"replace_with_linear": true}})",
                           last, "]"));
  };
  const ConfigFile file =
      config(blocks(R"(, {"attention": {"n_heads_in_group": 8, "window_length": 9}})"));
  CHECK(layer_letters(file) == "A--W");
  CHECK(joined(file.warnings).empty());
  CHECK(footprint_of(file).bytes_per_token() == std::int64_t{2 + 1} * 2 * 64 * 2);
  CHECK(mentions(config(blocks(R"(, {"attention": {"num_sink_tokens": 4}})")).warnings,
                 "num_sink_tokens"));
  CHECK(mentions(config(blocks(R"(, {"attention": {}, "kv_source": 0})")).warnings, "kv_source"));
  check_error(parse_config(blocks("")), {"block_configs.3.attention is missing"});
  check_error(parse_config(blocks(R"(, {"attention": {"n_heads_in_group": 3}})")),
              {"n_heads_in_group is 3", "divisor of 8"});
}

TEST_CASE("regression: a layer's own window applies, and a missing window is named") {
  const std::string own = R"("per_layer_config": {"1": {"sliding_window": 8}})";
  CHECK(layer_letters(config(mla_json(own))) == "AWAA");
  const std::string types = R"("layer_types": ["global", "global", "local", "global"])";
  CHECK(mentions(config(mla_json(types)).warnings, "sliding_window is missing"));
  CHECK(mentions(config(mla_json(R"("use_sliding_window": true)")).warnings, "no layer slides"));
  CHECK(config(mla_json(types), {"sliding_window=null"}).warnings.empty());
  CHECK(layer_letters(config(mla_json(concat(own, ", ", types)), {"sliding_window=4"})) == "AAWA");
}

TEST_CASE("a layer that shares a latent caches only its indexer's keys") {
  const std::string json = mla_json(concat(kIndexer, R"(, "model_type": "mistral_large4_text",
      "rope_parameters": {"rope_type": "default"}, "kv_source_layers": [0, 0, 0, 3],
      "indexer_types": ["full", "shared", "full", "shared"])"));
  const ConfigFile file = config(json);
  CHECK(footprint_of(file).bytes_per_token() == kRow + 1024 + 2 * kIndexKey);
  CHECK(file.arch.attentions()[2].fields().cache_source_distance == 2);
  CHECK(file.arch.attentions()[3].dims().qk_nope_head_dim == 192);
  const auto with_sources = [&](std::string_view list) {
    return parse_config(json, Overrides{concat("kv_source_layers=", list)});
  };
  check_error(with_sources("[0, 2, 2, 3]"), {"kv_source_layers[1] is 2", "0 to 1"});
  check_error(with_sources("[0, 0, 1, 3]"), {"kv_source_layers[2] is 1", "cache of its own"});
  check_error(with_sources("[0, 1, 2, 2]"), {"module 3", "module 2", "other widths"});
}

TEST_CASE("only an EAGLE-3 draft's first layer reads two states") {
  const ConfigFile file = config(mla_json(R"("architectures": ["Eagle3DeepseekV2ForCausalLM"])"));
  CHECK(file.arch.attentions()[0].fields().input_width() == 2 * 7168);
  CHECK(file.arch.attentions()[1].fields().input_width() == 7168);
}

TEST_CASE("LongCat's indexer is interleaved, and its forced tokens must fit the top-k") {
  const std::string keys = R"("architectures": ["LongcatCausalLM"], "attention_method": "LSA",
      "index_init_tokens": 2, "index_local_tokens": 6)";
  const IndexerConfig indexer = first(sparse_config(keys)).fields().indexer.value();
  CHECK(indexer.rope_layout == RopeLayout::interleaved);
  CHECK(std::vector{indexer.first_tokens, indexer.recent_tokens} == std::vector{2, 6});
  check_error(parse_config(mla_json(concat(kIndexer, ", ", keys)), Overrides{"index_topk=7"}),
              {"index_local_tokens is 6", "0 to 5"});
}

TEST_CASE("regression: families whose code leaves RoPE out of some or all layers") {
  const auto rotating = [](std::string_view keys) {
    const ModelArchConfig model = config(gqa_json(keys)).arch;
    std::string letters;
    for (const AttentionConfig& module : model.attentions()) {
      letters += module.rope().layout == RopeLayout::none ? '-' : 'R';
    }
    return letters;
  };
  CHECK(rotating(R"("model_type": "cohere2", "sliding_window": 8)") == "RRR-");
  CHECK(rotating(R"("model_type": "cohere2_moe", "sliding_window": 8,
      "layer_types": ["global", "local", "global", "local"],
      "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"])") == "RR-R");
  CHECK(rotating(R"("model_type": "bert")") == "----");
  CHECK(rotating(R"("model_type": "granitemoehybrid", "position_embedding_type": null)") == "----");
  CHECK(rotating(R"("model_type": "granitemoehybrid", "position_embedding_type": "rope")") ==
        "RRRR");
}

ConfigFile converted(std::string_view name) {
  return must(load_config(fixture(concat("converted/", name))));
}

/// Clears what a GGUF file holds in another form, and what has no effect.
AttentionFields comparable(const AttentionConfig& module) {
  AttentionFields fields = module.fields();
  // dots3's scales are in its norms' weights.
  if (fields.rope_key_norm) fields.query_scale = fields.latent_scale = 1;
  fields.softmax_scale.reset();
  fields.rope = {.layout = fields.rope.layout,
                 .learned_frequencies = fields.rope.learned_frequencies};
  return fields;
}

void check_same_attention(const AttentionConfig& module, const AttentionConfig& expected) {
  CHECK(comparable(module) == comparable(expected));
  CHECK(is_close(module.softmax_scale(), expected.softmax_scale(), 1e-6));
  if (expected.rope().layout == RopeLayout::none) return;
  CHECK(is_close(module.rope().cos_sin_scale(), expected.rope().cos_sin_scale(), 1e-6));
  const int width = expected.dims().rope_dim();
  for (const int length : {1, 1'000'000}) {
    const std::vector<double> found = module.rope().inverse_frequencies(width, length);
    const std::vector<double> wanted = expected.rope().inverse_frequencies(width, length);
    for (std::size_t pair = 0; pair < wanted.size(); ++pair) {
      CHECK(is_close(found[pair], wanted[pair], 1e-6));
    }
  }
}

TEST_CASE("each architecture that llama.cpp converts resolves as its config.json does") {
  int found = 0;
  for (const auto& entry : std::filesystem::directory_iterator(fixture("converted"))) {
    if (entry.path().extension() != ".gguf") continue;
    const std::string name = entry.path().stem().string();
    CAPTURE(name);
    ++found;
    const ConfigFile file = converted(name + ".gguf");
    const ConfigFile expected = converted(name + ".json");
    REQUIRE(layer_letters(file) == layer_letters(expected));
    for (int index = 0; index < file.arch.num_attentions(); ++index) {
      CAPTURE(index);
      check_same_attention(file.arch.attentions()[index], expected.arch.attentions()[index]);
    }
    const bool loses_a_value = name == "minicpm3" || name == "mistral4";
    INFO(joined(file.warnings));
    CHECK(file.warnings.size() == (loses_a_value ? 1 : 0));
  }
  CHECK(found == 18);
}

TEST_CASE("regression: a GGUF file's indexer types, pools and sliding sizes are read") {
  CHECK(layer_letters(converted("glm-dsa.gguf")) == "ISSI");
  CHECK(first(converted("glm5-next.gguf")).fields().indexer.value().pool_size == 4);
  const AttentionConfig sliding = converted("dots3note.gguf").arch.attentions()[1];
  CHECK(std::vector{sliding.dims().num_heads, sliding.dims().head_size(),
                    sliding.dims().qk_head_dim(),
                    sliding.dims().value_dim()} == std::vector{2, 56, 28, 10});
  CHECK(sliding.fields().latent_scale == 1);
}

TEST_CASE("what a GGUF file cannot say is flagged") {
  CHECK(mentions(converted("minicpm3.gguf").warnings, "original_context_length is missing"));
  CHECK(mentions(converted("mistral4.gguf").warnings, "llama_4_scaling_beta is not in the file"));
  for (const char* name : {"minicpm3", "llama"}) {
    const std::string bytes = read_file(fixture(concat("converted/", name, ".gguf")));
    CHECK_FALSE(first(config(bytes.substr(0, bytes.size() - 30))).fields().undescribed.empty());
  }
}

TEST_CASE("the newer published configs resolve as their sources say", "[data]") {
  const auto load = [](std::string_view name) {
    return must(load_config(concat(LATENTKV_TEST_DATA "/newer-configs/", name, ".json")));
  };
  const AttentionFields hy4 = first(load("hy4")).fields();
  CHECK(hy4.rope.layout == RopeLayout::interleaved);
  CHECK(hy4.indexer.value().rope_layout == RopeLayout::interleaved);
  CHECK(first(load("instella-moe-16b")).fields().output_gate == OutputGate::per_value);

  const std::string pangu = layer_letters(load("openpangu-2.0"));
  CHECK(std::count(pangu.begin(), pangu.end(), 'W') == 32);
  CHECK(std::count(pangu.begin(), pangu.end(), 'I') == 18);
  CHECK(footprint_of(load("openpangu-2.0")).bytes_per_token_beyond_windows() == 25344);

  CHECK(load("nemotron-super-49b").arch.num_attentions() == 49);
  CHECK(footprint_of(load("nemotron-super-49b")).bytes_per_token() == 200704);
  CHECK(footprint_of(load("deepseek-v3.2.resaved")).bytes_per_token() == 85888);

  const ModelArchConfig mistral = load("mistral-large-4.defaults").arch;
  CHECK(mistral.attentions()[0].fields().indexer.value().queries_from_input);
  CHECK(mistral.attentions()[2].dims().head_size() == 576);
  CHECK(mistral.attentions()[3].dims().head_size() == 512);
}

}  // namespace
}  // namespace latentkv::testing
