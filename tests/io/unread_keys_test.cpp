// A key that may bear on attention is read, known to be harmless, or named in a warning.
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "configs.hpp"

namespace latentkv::testing {
namespace {

std::vector<std::string> warnings_of(std::string_view keys) {
  return config(mla_json(keys)).warnings;
}

TEST_CASE("an unknown key that may bear on attention is named, with its value") {
  for (const std::string key :
       {R"("attn_temperature": 2)", R"("kv_share_groups": [1])", R"("rope_layers": "odd")",
        R"("indexer_budget": 9)", R"("use_novelty": true)", R"("novel": [0, 1, 1, 0])",
        R"("mamba_layers": [1])", R"("use_rotary": false)", R"("dsa": {"topk": 8})",
        R"("swa_kv_lora_rank": 64)", R"("index_n_heads": 4)", R"("num_attention_experts": 4)",
        R"("QK_Clip": 4)", R"("attention_method": "other")", R"("num_loops": 2)"}) {
    CAPTURE(key);
    const std::vector<std::string> warnings = warnings_of(key);
    CHECK(warnings.size() == 1);
    CHECK(mentions(warnings, key.substr(1, key.find('"', 1) - 1) + " is "));
  }
  CHECK(mentions(warnings_of(R"("novel": {"window": 7})"), "novel.window is 7"));
  CHECK(mentions(config(gqa_json(R"("attn_config": {"kv_n_heads": 2, "novel": 3})")).warnings,
                 "attn_config.novel is 3"));
  CHECK(mentions(config(gqa_json(R"("gated_attention": true)")).warnings, "gated_attention"));
}

TEST_CASE("regression: a key is not harmless for a neutral name, or for a word of another part") {
  for (const std::string key :
       {R"("span": 128)", R"("mixer": "delta")", R"("slidingWindow": 8)", R"("reach": [1, 2])",
        R"("kv_compression_ratio": 4)", R"("attention_version": 2)", R"("sparse_topk": 64)",
        R"("token_shift": true)", R"("logit_cap": 30)", R"("dense_len": 64)", R"("block_size": 4)",
        R"("scale_attention": false)", R"("use_kv_norm": false)", R"("total_ut_steps": 4)"}) {
    CAPTURE(key);
    CHECK(mentions(warnings_of(key), key.substr(1, key.find('"', 1) - 1) + " is "));
  }
  CHECK(mentions(warnings_of(R"("novel": {"inner": {"span": 7}})"), "novel.inner.span is 7"));
}

TEST_CASE("regression: keys of other kinds of layer are harmless only where those have places") {
  for (const std::string key :
       {R"("use_linear_attention": true)", R"("mamba_head_dim": 8)",
        R"("linear_attn_config": {"num_heads": 2})", R"("chunk_size": 8)"}) {
    CAPTURE(key);
    CHECK(mentions(warnings_of(key), key.substr(1, key.find('"', 1) - 1)));
    CHECK(warnings_of(key + R"(, "full_attention_interval": 2)").empty());
  }
  CHECK(mentions(warnings_of(R"("qk_conv_size": 4, "full_attention_interval": 2)"), "qk_conv"));
}

TEST_CASE("regression: a key beside the RoPE blocks of layer types is named") {
  const auto beside = [](std::string_view keys) {
    return warnings_of(concat(R"("rope_parameters": {"full_attention": {}, )", keys, "}"));
  };
  CHECK(mentions(beside(R"("indexer": {"rope_theta": 5})"), "rope_parameters.indexer is "));
  CHECK(mentions(beside(R"("rope_type": "yarn")"), "rope_parameters.rope_type is "));
  CHECK(beside(R"("rope_type": "default", "rope_theta": 5, "sliding_attention": {})").empty());
}

TEST_CASE("keys that are switched off or belong to other parts get no warning") {
  CHECK(joined(warnings_of(R"("attn_temperature": null, "use_novelty": false, "kv_groups": 0,
      "rope_layers": [], "attention_dropout": 0.1, "first_k_dense_replace": 3, "top_k": 50,
      "moe_layer_freq": [0, 1, 1, 1], "norm_topk_prob": true, "vision_config": {"head_dim": 3},
      "eos_token_id": 2, "topk_group": 4, "scoring_func": "sigmoid", "image_token_index": 5, "use_cache": true,
      "trained_by": "us", "steps": 9, "head_dim": 64, "num_key_value_heads": 96,
      "quantization_config": {"kv_cache_scheme": {"num_bits": 8}})"))
            .empty());
}

TEST_CASE("a known key that another one displaces is named") {
  CHECK(mentions(warnings_of(R"("n_heads": 12)"), "n_heads is 12, and is not applied"));
  CHECK(warnings_of(R"("n_heads": 96.0)").empty());
  CHECK(mentions(warnings_of(R"("attn_layer_indices": [1], "sliding_window": 8)"),
                 "sliding_window is 8"));
  CHECK(mentions(warnings_of(R"("rope_scaling": {"type": "default"}, "yarn": {"factor": 2})"),
                 "yarn is "));
  const std::string nested =
      concat(R"({"sliding_window": 8, "rope_theta": 10000, "text_config": )", mla_json(), "}");
  CHECK(config(nested).warnings.size() == 1);
  CHECK(mentions(config(nested).warnings, "sliding_window is 8, which lies outside"));
}

TEST_CASE("what is assumed of an unknown model type is said") {
  CHECK(mentions(warnings_of(R"("model_type": "next_month")"), "'next_month' is not known"));
  CHECK(warnings_of(R"("model_type": "deepseek_v3")").empty());
  const std::string grouped = gqa_json(R"("model_type": "next_month")");
  CHECK(mentions(config(grouped).warnings, "assuming RoPE"));
  CHECK(config(grouped, {"rope_theta=500"}).warnings.empty());
}

TEST_CASE("an unknown value of a known key is named") {
  CHECK(mentions(warnings_of(R"("position_embedding_type": "relative_key")"), "relative_key"));
  CHECK(mentions(warnings_of(R"("hybrid_override_pattern": "M*S*")"), "layer type 'S'"));
  CHECK(mentions(warnings_of(R"("block_types": ["attention", "novel"])"), "layer type 'novel'"));
  CHECK(mentions(warnings_of(R"("attn_type_list": [0, 1, 2, 1])"), "2 of attn_type_list"));
  CHECK(mentions(warnings_of(R"("sliding_window": 4, "hybrid_layer_pattern": [0, 1, 2, 1])"),
                 "2 of hybrid_layer_pattern"));
  CHECK(mentions(warnings_of(R"("sliding_window": 4, "sliding_window_pattern": "LXG")"),
                 "layer type 'X'"));
  CHECK(mentions(first(config(mla_json(R"("compress_ratios": [4, 4, 4, 4])"))).fields().undescribed,
                 "compress_ratios"));
}

std::string gguf_string(std::string_view text) {
  return concat(little_endian<std::uint64_t>(text.size()), text);
}

/// The converter's deepseek2 file with `count` more keys, whose bytes are `entries`.
std::string gguf_with(std::uint64_t count, const std::string& entries) {
  constexpr std::size_t kKeyCount = 16;
  std::string bytes = read_file(fixture("converted/deepseek2.gguf"));
  count += static_cast<unsigned char>(bytes[kKeyCount]);
  return bytes.replace(kKeyCount, sizeof count, little_endian(count) + entries);
}

TEST_CASE("an unknown GGUF key that may bear on attention is named") {
  const auto warnings = [](std::string_view key, std::uint32_t value) {
    constexpr std::uint32_t kU32 = 4;
    const std::string entry = gguf_string(key) + little_endian(kU32) + little_endian(value);
    return config(gguf_with(1, entry)).warnings;
  };
  CHECK(mentions(warnings("deepseek2.attention.novel", 3), "deepseek2.attention.novel is 3"));
  CHECK(mentions(warnings("deepseek2.loop.count", 2), "deepseek2.loop.count is 2"));
  CHECK(mentions(warnings("deepseek2.attention.indexer.kpool", 4), "indexer.kpool is 4"));
  CHECK(mentions(warnings("deepseek2.span", 2), "deepseek2.span is 2"));
  CHECK(mentions(warnings("deepseek2.kda.head_dim", 2), "deepseek2.kda.head_dim is 2"));
  CHECK(warnings("deepseek2.attention.novel", 0).empty());
  CHECK(warnings("deepseek2.expert_novel", 3).empty());
  CHECK(warnings("general.attention", 3).empty());
}

TEST_CASE("the warnings are few, however many keys are unknown") {
  std::string keys = R"("a": 0)";
  std::string entries;
  const std::string empty_array =
      little_endian<std::uint32_t>(9) + little_endian<std::uint32_t>(0) + std::string(8, '\0');
  for (int index = 0; index < 1000; ++index) {
    keys += concat(", \"rope_", index, "\": 1");
    entries += gguf_string(concat("deepseek2.rope.", index)) + empty_array;
  }
  CHECK(warnings_of(keys).size() == 33);
  CHECK(config(gguf_with(1000, entries)).warnings.size() == 33);
}

TEST_CASE("few published configs have an unread key", "[data]") {
  std::vector<std::string> unread;
  for (const auto& entry : std::filesystem::directory_iterator(LATENTKV_TEST_DATA "/configs")) {
    for (const std::string& warning : must(load_config(entry.path().string())).warnings) {
      if (warning.find("RoPE") == std::string::npos) unread.push_back(warning);
    }
  }
  INFO(joined(unread));
  CHECK(unread.size() == 2);
}

}  // namespace
}  // namespace latentkv::testing
