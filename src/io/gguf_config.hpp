// Translates GGUF metadata into config.json's keys, so that the same rules resolve both.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "config_document.hpp"
#include "field_reader.hpp"
#include "gguf_metadata.hpp"
#include "gguf_rope_factors.hpp"
#include "key_vocabulary.hpp"
#include "rope_rules.hpp"
#include "text.hpp"

namespace latentkv::detail {

/// Keys that mean the same in both formats: GGUF's name after "{architecture}.", then
/// config.json's.
inline constexpr std::pair<std::string_view, std::string_view> kGgufKeys[] = {
    {"vocab_size", "vocab_size"},
    {"embedding_length", "hidden_size"},
    {"block_count", "num_hidden_layers"},
    {"context_length", "max_position_embeddings"},
    {"full_attention_interval", "full_attention_interval"},
    {"attn_logit_softcapping", "attn_logit_softcapping"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.q_lora_rank", "q_lora_rank"},
    {"attention.kv_lora_rank", "kv_lora_rank"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.scale", "softmax_scale"},
    {"attention.causal", "is_causal"},
    {"attention.max_alibi_bias", "alibi"},
    {"attention.clamp_kqv", "clip_qkv"},
    {"attention.sliding_window", "sliding_window"},
    {"attention.sliding_window_pattern", "sliding_window_pattern"},
    {"attention.shared_kv_layers", "num_kv_shared_layers"},
    {"attention.kv_lora_rank_swa", "swa_kv_lora_rank"},
    {"attention.kv_source_map", "kv_source_layers"},
    {"attention.kv_source_layers", "kv_source_layer_ids"},
    {"attention.rope_pattern", "no_rope_layers"},
    {"attention.value_scale", "attention_value_scale"},
    {"attention.compress_ratios", "compress_ratios"},
    {"attention.compress_rope_freq_base", "compress_rope_theta"},
    {"attention.output_group_count", "o_groups"},
    {"attention.output_lora_rank", "o_lora_rank"},
    {"attention.temperature_scale", "rope_scaling.llama_4_scaling_beta"},
    {"attention.indexer.head_count", "index_n_heads"},
    {"attention.indexer.key_length", "index_head_dim"},
    {"attention.indexer.top_k", "index_topk"},
    {"attention.indexer.kpool", "index_kpool"},
    {"attention.indexer.kpool_select_tail", "index_kpool_always_select_tail"},
    {"attention.indexer.source_layers", "index_source_layer_ids"},
    {"attention.indexer.candidate_source_layer", "candidate_source_layer_id"},
    {"attention.indexer.candidate_top_k_blocks", "candidate_topk_blocks"},
    {"attention.indexer.candidate_block_size", "candidate_block_size"},
    {"rope.freq_base", "rope_theta"},
    {"rope.freq_base_swa", "swa_rope_theta"},
    {"rope.dimension_count_swa", "swa_rotary_dim"},
    {"rope.scaling.type", "rope_scaling.rope_type"},
    {"rope.scaling.factor", "rope_scaling.factor"},
    {"rope.scaling.attn_factor", "rope_scaling.attn_factor"},
    {"rope.scaling.original_context_length", "rope_scaling.original_max_position_embeddings"},
    {"rope.scaling.yarn_beta_fast", "rope_scaling.beta_fast"},
    {"rope.scaling.yarn_beta_slow", "rope_scaling.beta_slow"},
    {"rope.scaling.yarn_truncate", "rope_scaling.truncate"},
};

struct TranslatedConfig {
  ConfigDocument document;
  KeyNames file_names;
  std::vector<std::string> warnings;
};

class GgufTranslator {
 public:
  static Result<TranslatedConfig> translate(std::string_view bytes) {
    // The keys alone are enough, as in a download of a file's start.
    Result<GgufHeader> header = GgufParser::parse_header(bytes);
    if (!header.ok()) {
      LATENTKV_ASSIGN(GgufMetadata keys_alone, GgufParser::parse(bytes));
      header = GgufHeader{std::move(keys_alone)};
    }
    GgufMetadata& metadata = header->metadata;
    constexpr std::size_t kMaxNameBytes = 64;
    const auto entry = metadata.find("general.architecture");
    const auto name = entry == metadata.end() ? std::nullopt : GgufParser::as_string(entry->second);
    if (!name || name->size() > kMaxNameBytes) {
      return invalid("general.architecture is missing or malformed, expected a short string; of a ",
                     "split GGUF model, only the first file has the metadata");
    }
    GgufTranslator translator(std::move(metadata), *name);
    LATENTKV_TRY(translator.config_.document.set("model_type", printable(*name)));
    for (const auto& [gguf_key, key] : kGgufKeys) {
      LATENTKV_TRY(translator.copy(gguf_key, key));
    }
    LATENTKV_TRY(translator.prefer_listed_layers());
    LATENTKV_TRY(translator.translate_widths());
    LATENTKV_TRY(translator.translate_indexer());
    LATENTKV_TRY(translator.leave_out_speculative_layers());
    LATENTKV_TRY(translator.translate_yarn_mscale());
    LATENTKV_TRY(translator.translate_rope_factors({bytes, header->tensors}));
    translator.report_what_is_lost();
    translator.report_unread_keys();
    return std::move(translator.config_);
  }

 private:
  GgufTranslator(GgufMetadata metadata, std::string_view architecture)
      : unread_(std::move(metadata)), prefix_(concat(architecture, ".")) {}

  ConfigKeys keys() const { return config_.document.root(); }
  std::string full_name(std::string_view gguf_key) const {
    return printable(concat(prefix_, gguf_key));
  }
  bool has(std::string_view gguf_key) const { return unread_.contains(concat(prefix_, gguf_key)); }
  void discard(std::string_view gguf_key) { unread_.erase(concat(prefix_, gguf_key)); }
  bool is_architecture(std::string_view name) const { return prefix_ == concat(name, "."); }

  /// Moves the value, if there is one, from `unread_` to the document.
  Status copy(std::string_view gguf_key, std::string_view key) {
    config_.file_names[std::string(key)] = full_name(gguf_key);
    const auto entry = unread_.extract(concat(prefix_, gguf_key));
    if (entry.empty()) return {};
    if (const auto text = GgufParser::as_string(entry.mapped())) {
      return config_.document.set(key, printable(*text)).with_context(full_name(gguf_key));
    }
    if (const auto json = GgufParser::as_json(entry.mapped())) {
      return config_.document.set(key, *json).with_context(full_name(gguf_key));
    }
    return invalid(full_name(gguf_key), " is an array, expected at most ", kMaxLayers,
                   " numbers in it");
  }

  Result<int> size(std::string_view key, int high) const {
    const Result<int> value = keys().get_size(key, 0, high, 0);
    if (value.ok()) return *value;
    return invalid(config_.file_names.find(key)->second,
                   value.status().message().substr(key.size()));
  }

  /// A list of KV heads says which layers have attention, so a family's pattern must not.
  Status prefer_listed_layers() {
    constexpr std::string_view kPattern = "full_attention_interval";
    if (!keys().is_list("num_key_value_heads") || keys().has(kPattern)) return {};
    return config_.document.set(kPattern, "null");
  }

  /// With the `_mla` keys, key_length is the cached row. Without them it is a head's query, as in
  /// files made before llama.cpp cached the latent. The model is MLA either way.
  Status translate_widths() {
    if (keys().has("compress_ratios")) {
      LATENTKV_TRY(copy("rope.dimension_count", "qk_rope_head_dim"));
      discard("attention.value_length");  // The row is key and value.
      return copy("attention.key_length", "head_dim");
    }
    if (!keys().has("kv_lora_rank") && has("attention.key_length_mla")) {
      LATENTKV_TRY(copy("attention.value_length", "kv_lora_rank"));
    }
    LATENTKV_ASSIGN(const int rank, size("kv_lora_rank", kMaxHeadWidth));
    const bool has_mla_keys = rank > 0 && has("attention.key_length_mla");
    const std::string_view ending = has_mla_keys ? "_mla" : "";
    LATENTKV_TRY(copy(concat("attention.value_length", ending), "v_head_dim"));
    if (rank == 0) {
      LATENTKV_TRY(copy("attention.key_length_swa", "swa_head_dim"));
      LATENTKV_TRY(copy("attention.value_length_swa", "swa_v_head_dim"));
      LATENTKV_TRY(copy("rope.dimension_count", "rotary_dim"));
      return copy("attention.key_length", "head_dim");
    }
    LATENTKV_TRY(copy(concat("attention.key_length", ending), "qk_head_dim"));
    LATENTKV_TRY(copy("rope.dimension_count", "qk_rope_head_dim"));
    // GGUF has no nope width and no nulls, and a family's defaults must not fill the gaps.
    LATENTKV_TRY(config_.document.set("qk_nope_head_dim", "null"));
    if (!keys().has("q_lora_rank")) LATENTKV_TRY(config_.document.set("q_lora_rank", "null"));
    if (!has_mla_keys) return {};
    LATENTKV_TRY(copy("attention.key_length_mla_swa", "swa_qk_head_dim"));
    LATENTKV_TRY(copy("attention.value_length_mla_swa", "swa_v_head_dim"));
    // These repeat the latent's width. Some converters leave a linear-attention head's size there.
    discard("attention.value_length");
    if (keys().has("swa_kv_lora_rank")) {
      discard("attention.key_length_swa");
      discard("attention.value_length_swa");
    }
    return check_row_width(rank);
  }

  Status check_row_width(int rank) {
    LATENTKV_TRY(copy("attention.key_length", "head_dim"));
    LATENTKV_ASSIGN(const int row, size("head_dim", 2 * kMaxHeadWidth));
    LATENTKV_ASSIGN(const int rope, size("qk_rope_head_dim", kMaxHeadWidth));
    if (row == 0 || row == rank + rope) return {};
    return invalid(full_name("attention.key_length"), " is ", row,
                   ", expected kv_lora_rank + rope.dimension_count = ", rank, " + ", rope);
  }

  Status translate_indexer() {
    // A family's default must not give an indexer to a file without one.
    if (!keys().has("index_topk")) return config_.document.set("index_topk", "null");
    LATENTKV_TRY(copy("attention.layer_norm_epsilon", "index_norm_eps"));
    constexpr std::string_view kKey = "indexer_types";
    LATENTKV_TRY(copy("attention.indexer.types", kKey));
    if (!keys().has(kKey)) return config_.document.set("index_topk_freq", "1");
    const Result<std::vector<std::int64_t>> owns_indexer = keys().get_ints(kKey);
    if (!owns_indexer.ok()) {
      return invalid(full_name("attention.indexer.types"), " is ", keys().describe(kKey),
                     ", expected a boolean for each layer");
    }
    std::string letters;
    for (const std::int64_t owns : *owns_indexer) {
      letters += owns != 0 ? 'F' : 'S';
    }
    return config_.document.set(kKey, letters);
  }

  /// block_count includes the layers for multi-token prediction.
  Status leave_out_speculative_layers() {
    LATENTKV_TRY(copy("nextn_predict_layers", "num_nextn_predict_layers"));
    LATENTKV_ASSIGN(const int extra, size("num_nextn_predict_layers", kMaxLayers));
    if (extra == 0) return {};
    LATENTKV_ASSIGN(const int blocks, size("num_hidden_layers", kMaxLayers));
    config_.file_names["num_hidden_layers"] += " - nextn_predict_layers";
    return config_.document.set("num_hidden_layers", concat(blocks - extra));
  }

  /// yarn_log_multiplier is 0.1 * mscale_all_dim, and mscale is taken to be the same.
  Status translate_yarn_mscale() {
    constexpr std::string_view kKey = "rope_scaling.mscale_all_dim";
    LATENTKV_TRY(copy("rope.scaling.yarn_log_multiplier", kKey));
    const Result<double> multiplier = keys().get_double(kKey);
    if (!multiplier.ok()) return {};  // Absent, or left for the rules to refuse.
    if (*multiplier == 1) {           // How Mistral's converter writes apply_scale: false.
      LATENTKV_TRY(config_.document.set(kKey, "0"));
      return config_.document.set("rope_scaling.apply_yarn_scaling", "false");
    }
    const std::string weight = concat(*multiplier / kYarnMscaleSlope);
    LATENTKV_TRY(config_.document.set(kKey, weight));
    config_.file_names["rope_scaling.mscale"] = full_name("rope.scaling.yarn_log_multiplier");
    return config_.document.set("rope_scaling.mscale", weight);
  }

  Status translate_rope_factors(const GgufRopeTensors& tensors) {
    constexpr std::string_view kType = "rope_scaling.rope_type";
    // Its factors are learned, so they are read with the weights.
    if (is_architecture("mistral-large4")) return {};
    LATENTKV_ASSIGN(const std::string type, keys().get_string(kType, "none"));
    // MiniCPM3's converter writes no key for LongRoPE.
    const bool is_longrope = tensors.has_longrope() || type == "longrope" ||
                             (!tensors.is_listed() && is_architecture("minicpm3"));
    if (!is_longrope && !tensors.has_fixed()) return {};
    ConfigDocument& document = config_.document;
    const std::optional<RopeFactors> factors = tensors.read();
    // Beside another scaling, or a window, the file does not say how or where the factors apply.
    const bool is_alone =
        (type == "none" || type == "longrope") && (is_longrope || !keys().has("sliding_window"));
    if (!factors || !is_alone) {
      if (is_longrope) return document.set(kType, kLongRopeInTensors);
      config_.file_names["rope_factors_in_tensors"] = GgufRopeTensors::kFixed;
      return document.set("rope_factors_in_tensors", "true");
    }
    config_.file_names[std::string(kType)] =
        concat("the tensor ", is_longrope ? GgufRopeTensors::kLong : GgufRopeTensors::kFixed);
    LATENTKV_TRY(document.set(kType, "longrope"));
    LATENTKV_TRY(document.set("rope_scaling.short_factor", factors->short_factor));
    LATENTKV_TRY(document.set("rope_scaling.long_factor", factors->long_factor));
    if (is_longrope && !keys().has("rope_scaling.original_max_position_embeddings")) {
      config_.warnings.push_back(concat(full_name("rope.scaling.original_context_length"),
                                        " is missing; assuming context_length, so LongRoPE keeps ",
                                        "its short factors and does not scale cos and sin"));
    }
    // Under LongRoPE the converter's attn_factor is the whole cos/sin scale.
    const Result<double> scale = keys().get_double("rope_scaling.attn_factor");
    if (!scale.ok()) return {};
    LATENTKV_TRY(document.set("rope_scaling.attn_factor", "1"));
    return document.set("rope_scaling.attention_factor", concat(*scale));
  }

  /// Names what llama.cpp's converter drops or changes, where the file shows that it may matter.
  void report_what_is_lost() {
    const auto warn = [&](std::string_view gguf_key, std::string_view gap) {
      config_.warnings.push_back(concat(full_name(gguf_key), gap));
    };
    if (is_architecture("mistral4") && !keys().has("rope_scaling.llama_4_scaling_beta")) {
      warn("attention.temperature_scale",
           " is missing: the model's llama_4_scaling_beta is not in the file, and is not applied");
    }
    if (is_architecture("deepseek2") && has("attention.temperature_length")) {
      warn("rope.scaling.yarn_log_multiplier",
           " is applied, but Mistral's files have it even where params.json has apply_scale false");
    }
    // GLM-5.2, which shares selections, was the first with this context.
    constexpr std::int64_t kSharingContext = 1 << 20;
    const Result<std::int64_t> context = keys().get_int("max_position_embeddings");
    if (is_architecture("glm-dsa") && !keys().has("indexer_types") && context.ok() &&
        *context >= kSharingContext) {
      warn("attention.indexer.types",
           " is missing, so every layer gets an indexer; the model may share selections");
    }
  }

  /// Looks at no array's entries, so that the time does not depend on their number.
  void report_unread_keys() {
    constexpr std::size_t kMaxWarnings = 64;
    // No converter writes a longer key, and looking up each of its words would be slow.
    constexpr std::size_t kMaxKeyBytes = 96;
    const std::string original = keys().describe("rope_scaling.original_max_position_embeddings");
    const bool has_other_layers =
        keys().is_list("num_key_value_heads") || keys().has("full_attention_interval");
    for (const auto& [name, value] : unread_) {
      if (config_.warnings.size() >= kMaxWarnings) return;
      if (!name.starts_with(prefix_)) continue;
      const std::string_view key = name.substr(prefix_.size());
      std::string text = "an array";
      if (const auto word = GgufParser::as_string(value)) {
        text = concat('"', printable(*word), '"');
      } else if (value.bytes.size() <= sizeof(double)) {
        text = GgufParser::as_json(value).value_or(text);
      }
      // The query scale's context is taken to be RoPE's.
      if (key == "attention.temperature_length" && text == original) continue;
      if (key.size() > kMaxKeyBytes ||
          KeyClassifier(key, has_other_layers).may_bear_on_attention(is_off(text))) {
        config_.warnings.push_back(unread_key_warning(printable(name), text));
      }
    }
  }

  GgufMetadata unread_;
  std::string prefix_;
  TranslatedConfig config_;
};

}  // namespace latentkv::detail
