// Translates GGUF metadata into config.json's keys, so that the same rules resolve both.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "config_document.hpp"
#include "field_reader.hpp"
#include "gguf_metadata.hpp"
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
    {"attention.key_length_swa", "swa_head_dim"},
    {"attention.value_length_swa", "swa_v_head_dim"},
    {"attention.compress_ratios", "compress_ratios"},
    {"attention.temperature_scale", "rope_scaling.llama_4_scaling_beta"},
    {"attention.indexer.head_count", "index_n_heads"},
    {"attention.indexer.key_length", "index_head_dim"},
    {"attention.indexer.top_k", "index_topk"},
    {"rope.freq_base", "rope_theta"},
    {"rope.freq_base_swa", "swa_rope_theta"},
    {"rope.dimension_count_swa", "swa_rotary_dim"},
    {"rope.scaling.type", "rope_scaling.rope_type"},
    {"rope.scaling.factor", "rope_scaling.factor"},
    {"rope.scaling.attn_factor", "rope_scaling.attn_factor"},
    {"rope.scaling.original_context_length", "rope_scaling.original_max_position_embeddings"},
    {"rope.scaling.yarn_beta_fast", "rope_scaling.beta_fast"},
    {"rope.scaling.yarn_beta_slow", "rope_scaling.beta_slow"},
};

struct TranslatedConfig {
  ConfigDocument document;
  KeyNames file_names;
};

class GgufTranslator {
 public:
  static Result<TranslatedConfig> translate(std::string_view bytes) {
    LATENTKV_ASSIGN(GgufMetadata metadata, GgufParser::parse(bytes));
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
    LATENTKV_TRY(translator.translate_widths());
    LATENTKV_TRY(translator.leave_out_speculative_layers());
    LATENTKV_TRY(translator.translate_yarn_mscale());
    LATENTKV_TRY(translator.mark_longrope());
    LATENTKV_TRY(translator.copy_other_rope_keys());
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

  /// With the `_mla` keys, key_length is the cached row. Without them it is a head's query, as in
  /// files made before llama.cpp cached the latent. The model is MLA either way.
  Status translate_widths() {
    if (keys().has("compress_ratios")) {
      LATENTKV_TRY(copy("rope.dimension_count", "qk_rope_head_dim"));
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
      LATENTKV_TRY(copy("rope.dimension_count", "rotary_dim"));
      return copy("attention.key_length", "head_dim");
    }
    LATENTKV_TRY(copy(concat("attention.key_length", ending), "qk_head_dim"));
    LATENTKV_TRY(copy("rope.dimension_count", "qk_rope_head_dim"));
    // GGUF has no nope width and no nulls, and a family's defaults must not fill the gaps.
    LATENTKV_TRY(config_.document.set("qk_nope_head_dim", "null"));
    if (!keys().has("q_lora_rank")) LATENTKV_TRY(config_.document.set("q_lora_rank", "null"));
    return has_mla_keys ? check_row_width(rank) : Status();
  }

  Status check_row_width(int rank) {
    LATENTKV_TRY(copy("attention.key_length", "head_dim"));
    LATENTKV_ASSIGN(const int row, size("head_dim", 2 * kMaxHeadWidth));
    LATENTKV_ASSIGN(const int rope, size("qk_rope_head_dim", kMaxHeadWidth));
    if (row == 0 || row == rank + rope) return {};
    return invalid(full_name("attention.key_length"), " is ", row,
                   ", expected kv_lora_rank + rope.dimension_count = ", rank, " + ", rope);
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
    const std::string weight = concat(*multiplier / kYarnMscaleSlope);
    LATENTKV_TRY(config_.document.set(kKey, weight));
    config_.file_names["rope_scaling.mscale"] = full_name("rope.scaling.yarn_log_multiplier");
    return config_.document.set("rope_scaling.mscale", weight);
  }

  /// GGUF keeps LongRoPE's factors in tensors, which are not read.
  Status mark_longrope() {
    constexpr std::string_view kKey = "rope_scaling.rope_type";
    const Result<std::string> type = keys().get_string(kKey);
    if (!type.ok() || *type != "longrope") return {};
    return config_.document.set(kKey, kLongRopeInTensors);
  }

  /// Copies the remaining "rope." keys to the RoPE block, where the rules report every key that
  /// they do not know.
  Status copy_other_rope_keys() {
    const std::string start = prefix_ + "rope.";
    for (const auto& entry : unread_) {
      if (!entry.first.starts_with(start) || entry.first.ends_with(".finetuned")) continue;
      const std::string_view last_word = entry.first.substr(entry.first.rfind('.') + 1);
      const std::string key = "rope_scaling." + printable(last_word);
      if (last_word.empty() || keys().has(key)) continue;
      LATENTKV_TRY(config_.document.set(key, GgufParser::as_json(entry.second).value_or("null")));
    }
    return {};
  }

  GgufMetadata unread_;
  std::string prefix_;
  TranslatedConfig config_;
};

}  // namespace latentkv::detail
