// Reads the fields of one attention module.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "families.hpp"
#include "field_reader.hpp"
#include "indexer_rules.hpp"
#include "key_vocabulary.hpp"
#include "latentkv/config/attention_config.hpp"
#include "layer_rules.hpp"
#include "rope_rules.hpp"
#include "shared_row_rules.hpp"

namespace latentkv::detail {

inline constexpr std::pair<std::string_view, OutputGate> kGateTypes[] = {
    {"none", OutputGate::none},
    {"elementwise", OutputGate::per_value},
    {"element_wise", OutputGate::per_value},
    {"headwise", OutputGate::per_head},
    {"head_wise", OutputGate::per_head},
    {"from_query", OutputGate::from_query},
};

/// Keys that mean nothing where all heads share one cached row. In hybrid models some of them
/// describe the linear-attention layers.
inline constexpr std::string_view kGroupedKeys =
    "head_dim num_key_value_heads swa_head_dim swa_num_key_value_heads rotary_dim "
    "partial_rotary_factor use_qk_norm max_window_layers";

/// Keys that a config whose MLA is switched off may still have.
inline constexpr std::string_view kMlaKeys =
    "q_lora_rank qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim";

/// A model is MLA when its fields say so, whatever its type.
inline AttentionKind detect_kind(FieldReader& reader) {
  const bool has_latent = reader.size("kv_lora_rank", 0, kMaxHeadWidth, 0) > 0;
  if (has_latent && reader.flag("use_mla", true)) {
    reader.explain("is_mla", reader.source("kv_lora_rank") + " is positive");
    return AttentionKind::mla;
  }
  for (const char* key : {"compress_ratios", "compress_rates"}) {
    if (!reader.has(key)) continue;
    reader.explain("is_mla", concat(key, ": one shared row is key and value"));
    return AttentionKind::shared_row;
  }
  reader.explain("is_mla", has_latent ? "use_mla is false" : "no positive kv_lora_rank");
  return AttentionKind::grouped;
}

class AttentionRules {
 public:
  static Result<AttentionConfig> resolve(FieldReader& reader, AttentionKind kind,
                                         const LayerSpec& spec) {
    reader.prefer_prefix(spec.role == LayerRole::sliding ? "swa_" : "global_");
    AttentionRules rules(reader, kind, spec);
    rules.read_dims();
    RopeRules::apply(reader, spec, rules.fields_);
    rules.read_softmax_scale();
    rules.read_projection_options();
    rules.read_gate_and_sinks();
    rules.read_window();
    rules.read_indexer();
    rules.name_undescribed_features();
    LATENTKV_TRY(reader.status());
    Result<AttentionConfig> attention = AttentionConfig::create(std::move(rules.fields_));
    if (!attention.ok()) return reader.respelled(attention.status());
    return attention;
  }

 private:
  AttentionRules(FieldReader& reader, AttentionKind kind, const LayerSpec& spec)
      : reader_(reader), kind_(kind), spec_(spec), dims_(fields_.dims) {}

  bool is_given_for_layer(std::string_view key) const { return spec_.sizes.contains(key); }
  bool has_size(std::string_view key) { return reader_.has(key) || is_given_for_layer(key); }

  std::string size_source(std::string_view key) {
    return is_given_for_layer(key) ? "given layer by layer" : reader_.source(key);
  }

  /// The layer's own value of the size `key`, else the model's.
  int size(std::string_view key, int low, int high, std::optional<int> fallback = {}) {
    const auto own = spec_.sizes.find(key);
    if (own == spec_.sizes.end()) return reader_.size(key, low, high, fallback);
    reader_.ignore_keys(key);
    const Status status = check_range(concat("one layer's ", key), own->second, low, high);
    reader_.fail(status);
    return status.ok() ? own->second : low;
  }

  /// Reads the size `key`, and records that key as the origin of `value`.
  int explained_size(std::string_view value, std::string_view key, int low, int high,
                     std::optional<int> fallback = {}) {
    reader_.explain(value, size_source(key));
    return size(key, low, high, fallback);
  }

  void read_dims() {
    dims_.hidden_size = explained_size("hidden_size", "hidden_size", 1, kMaxHiddenSize);
    dims_.num_heads = explained_size("num_heads", "num_attention_heads", 1, kMaxHeads);
    if (spec_.has_double_input) fields_.input_size = 2 * dims_.hidden_size;
    if (kind_ == AttentionKind::grouped) {
      read_grouped_dims();
      return;
    }
    dims_.q_lora_rank = explained_size("q_lora_rank", "q_lora_rank", 0, kMaxHeadWidth, 0);
    reader_.ignore_keys(kGroupedKeys);
    reader_.explain("num_kv_heads", "all heads share one cached row");
    reader_.explain("kv_head_dim", "head_size");
    if (kind_ == AttentionKind::mla) {
      read_mla_dims();
    } else {
      read_shared_row_dims();
    }
  }

  void read_mla_dims() {
    dims_.kv_lora_rank = explained_size("kv_lora_rank", "kv_lora_rank", 1, kMaxHeadWidth);
    dims_.qk_rope_head_dim = explained_size("rope_dim", "qk_rope_head_dim", 0, kMaxHeadWidth);
    const std::string rope = size_source("qk_rope_head_dim");
    reader_.explain("head_size", concat(size_source("kv_lora_rank"), " + ", rope));
    read_nope_width(rope);
    if (!spec_.has_rope && reader_.flag("no_rope_layers_drop_rope_key")) {
      dims_.qk_nope_head_dim += std::exchange(dims_.qk_rope_head_dim, 0);
      reader_.explain("rope_dim", "0 in layers without RoPE (family default)");
    }

    if (!has_size("v_head_dim") && reader_.flag("v_head_dim_is_hidden_per_head")) {
      dims_.v_head_dim = dims_.hidden_size / std::max(dims_.num_heads, 1);
      reader_.explain("v_head_dim", hidden_per_head() + " (family default)");
    } else {
      dims_.v_head_dim = explained_size("v_head_dim", "v_head_dim", 1, kMaxHeadWidth);
    }
  }

  /// qk_head_dim stands in for a missing nope width, and must otherwise agree with it.
  void read_nope_width(const std::string& rope_source) {
    const int rope = dims_.qk_rope_head_dim;
    if (!has_size("qk_nope_head_dim") && has_size("qk_head_dim")) {
      dims_.qk_nope_head_dim =
          explained_size("qk_head_dim", "qk_head_dim", rope + 1, kMaxHeadWidth) - rope;
      reader_.explain("qk_nope_head_dim", concat(size_source("qk_head_dim"), " - ", rope_source));
      return;
    }
    const int nope = explained_size("qk_nope_head_dim", "qk_nope_head_dim", 1, kMaxHeadWidth);
    dims_.qk_nope_head_dim = nope;
    const std::string sum = concat(size_source("qk_nope_head_dim"), " + ", rope_source);
    reader_.explain("qk_head_dim", sum);
    // A plain qk_head_dim does not apply to layers that may have their own widths.
    const bool has_own_widths =
        (spec_.role == LayerRole::sliding && !reader_.has("swa_qk_head_dim")) ||
        is_given_for_layer("qk_nope_head_dim") || is_given_for_layer("qk_rope_head_dim");
    const int stated = reader_.size("qk_head_dim", 0, 2 * kMaxHeadWidth, nope + rope);
    if (stated != nope + rope && !has_own_widths) {
      reader_.reject("qk_head_dim", concat(sum, " = ", nope, " + ", rope, " = ", nope + rope));
    }
  }

  void read_shared_row_dims() {
    dims_.shared_row = true;
    dims_.head_dim = explained_size("head_size", "head_dim", 1, kMaxHeadWidth);
    reader_.explain("qk_head_dim", "head_size");
    reader_.explain("v_head_dim", "head_size");
    if (!reader_.has("qk_rope_head_dim") && reader_.has("partial_rotary_factor")) {
      const double fraction = std::min(reader_.number("partial_rotary_factor"), 1.0);
      dims_.qk_rope_head_dim = static_cast<int>(dims_.head_dim * fraction);
      reader_.explain("rope_dim", "head_dim * partial_rotary_factor");
    } else {
      dims_.qk_rope_head_dim = explained_size("rope_dim", "qk_rope_head_dim", 0, kMaxHeadWidth);
    }
    SharedRowRules::apply(reader_, spec_, fields_);
  }

  void read_grouped_dims() {
    dims_.num_key_value_heads = read_kv_heads();
    dims_.head_dim = size("head_dim", 0, kMaxHeadWidth, 0);
    reader_.explain("head_size", dims_.head_dim > 0 ? size_source("head_dim")
                                                    : concat(hidden_per_head(), ", as head_dim is ",
                                                             reader_.describe("head_dim")));
    reader_.explain("qk_head_dim", "head_size");
    // In a config whose MLA is switched off, v_head_dim is one of the unused MLA keys.
    const bool has_mla_keys =
        reader_.has("use_mla") || reader_.has("kv_lora_rank") || reader_.is_null("kv_lora_rank");
    if (has_mla_keys) {
      reader_.ignore_keys(kMlaKeys);
    } else {
      dims_.v_head_dim = size("v_head_dim", 0, kMaxHeadWidth, 0);
    }
    reader_.explain("v_head_dim", dims_.v_head_dim > 0 ? size_source("v_head_dim") : "head_size");
    if (is_given_for_layer("kv_lora_rank")) {
      leave_cache_unknown("a kv_lora_rank for one layer of a model without MLA");
    }
  }

  int read_kv_heads() {
    reader_.ignore_keys("multi_query_attention new_decoder_architecture");
    if (const char* key = "num_key_value_heads"; is_given_for_layer(key)) {
      return explained_size("num_kv_heads", key, 0, kMaxHeads);
    }
    // An overridden head count wins over the file's multi-query flags, but not over overridden
    // flags.
    const auto is_switched = [&](std::string_view key, bool value) {
      return reader_.flag(key, !value) == value &&
             (reader_.comes_from_override(key) ||
              !reader_.comes_from_override("num_key_value_heads"));
    };
    if (is_switched("multi_query", true) && !reader_.flag("new_decoder_architecture")) {
      reader_.explain("num_kv_heads", "multi_query");
      return 1;
    }
    if (!reader_.has("num_key_value_heads") || is_switched("multi_query_attention", false)) {
      reader_.explain("num_kv_heads", "num_heads");
      return 0;
    }
    const int count = explained_size("num_kv_heads", "num_key_value_heads", 0, kMaxHeads);
    const bool doubles = spec_.role == LayerRole::sliding &&
                         !reader_.has("swa_num_key_value_heads") &&
                         reader_.flag("swa_kv_heads_are_doubled");
    if (doubles) reader_.explain("num_kv_heads", "twice that in sliding layers (family default)");
    return doubles ? 2 * count : count;
  }

  std::string hidden_per_head() {
    return concat(reader_.source("hidden_size"), " / ", reader_.source("num_attention_heads"));
  }

  void read_softmax_scale() {
    std::string origin = "qk_head_dim^-1/2";
    if (reader_.has("softmax_scale")) {
      fields_.softmax_scale = reader_.number("softmax_scale");
      origin = reader_.source("softmax_scale");
    } else if (reader_.has("query_pre_attn_scalar")) {
      fields_.softmax_scale = 1 / std::sqrt(reader_.number("query_pre_attn_scalar"));
      origin = reader_.source("query_pre_attn_scalar") + "^-1/2";
    } else if (!reader_.flag("scale_attn_weights", true)) {
      fields_.softmax_scale = 1;
      origin = "scale_attn_weights is false";
    } else if (kind_ == AttentionKind::mla && fields_.rope.softmax_factor() != 1) {
      if (!reader_.flag("softmax_scale_has_mscale", true)) {
        fields_.softmax_scale = 1 / std::sqrt(dims_.qk_head_dim());
        reader_.explain("softmax_scale", origin + ", without mscale (family default)");
        return;
      }
      origin += " * m(mscale_all_dim)^2, m(x) = 1 + 0.1 x ln(factor)";
    }
    reader_.explain("softmax_scale", origin);
  }

  void read_projection_options() {
    const bool has_biases = reader_.flag("attention_bias");
    fields_.output_bias = reader_.flag("attention_out_bias", has_biases);
    fields_.input_bias = reader_.flag("qkv_bias", has_biases);
    if (kind_ != AttentionKind::mla) return;
    fields_.latent_norm_eps =
        norm_epsilon(reader_, "latent_norm_uses_rms_norm_eps", fields_.latent_norm_eps);
    fields_.rope_key_norm = reader_.flag("k_rope_only_layernorm");
    fields_.learned_query_scale = reader_.flag("ssmax_scaling");
    fields_.rope.learned_frequencies = reader_.flag("learned_rope_frequencies");
    // LongCat's configs name their attention, without and with an indexer.
    if (const char* key = "attention_method"; reader_.has(key)) {
      const std::string method = reader_.text(key);
      if (method != "MLA" && method != "LSA") {
        reader_.warn(unread_key_warning(reader_.name(key), reader_.describe(key)));
      }
    }
    const double hidden = dims_.hidden_size;
    if (reader_.flag("mla_scale_q_lora") && dims_.q_lora_rank > 0) {
      fields_.query_scale = std::sqrt(hidden / dims_.q_lora_rank);
      reader_.explain("query_scale",
                      "sqrt(hidden_size / q_lora_rank), by " + reader_.source("mla_scale_q_lora"));
    }
    if (reader_.flag("mla_scale_kv_lora")) {
      fields_.latent_scale = std::sqrt(hidden / dims_.kv_lora_rank);
      reader_.explain("latent_scale", "sqrt(hidden_size / kv_lora_rank), by " +
                                          reader_.source("mla_scale_kv_lora"));
    }
  }

  void read_gate_and_sinks() {
    fields_.sinks = reader_.flag("attention_sinks", kind_ == AttentionKind::shared_row);
    const char* key = "attention_gate_type";
    if (const char* gated = "mla_use_output_gate"; kind_ == AttentionKind::mla) {
      if (reader_.is_word(gated) && reader_.is_on(gated) &&
          lower_case(reader_.text(gated)) != "true") {
        key = gated;
      } else if (reader_.flag(gated)) {
        fields_.output_gate = OutputGate::per_value;
        if (!reader_.has(key)) key = "gating_type";
      } else if (reader_.has(gated)) {
        reader_.ignore_keys("gating_type");
      }
    }
    if (!reader_.has(key)) return;
    const std::string type = reader_.text(key);
    for (const auto& [name, gate] : kGateTypes) {
      if (type != name) continue;
      fields_.output_gate = gate;
      return;
    }
    fields_.undescribed.push_back(concat("output gate ", reader_.describe(key)));
  }

  void read_window() {
    fields_.shares_cache = spec_.shares_cache;
    fields_.cache_source_distance = spec_.cache_source_distance;
    if (spec_.shares_cache && (kind_ != AttentionKind::mla || spec_.cache_source_distance == 0)) {
      fields_.undescribed.emplace_back("a cache shared between layers");
    }
    if (spec_.role == LayerRole::chunked) {
      fields_.sliding_window =
          explained_size("sliding_window", "attention_chunk_size", 1, kMaxTokenCount);
      fields_.undescribed.emplace_back("attention within fixed chunks");
    } else if (spec_.role == LayerRole::sliding || kind_ == AttentionKind::shared_row) {
      const char* key = "sliding_window";
      if (!is_given_for_layer(key) && reader_.is_unlimited(key)) return;
      if (spec_.role == LayerRole::sliding && !has_size(key) && !reader_.is_null(key)) {
        reader_.warn(reader_.name(key) + " is missing, so the sliding layers get no window");
      }
      fields_.sliding_window = explained_size(key, key, 0, kMaxTokenCount, 0);
    }
  }

  void read_indexer() {
    const bool is_sparse =
        reader_.size("index_topk", 0, kMaxTokenCount, 0) > 0 && reader_.flag("use_dsa", true);
    const bool is_named_sparse = spec_.sparsity == Sparsity::sparse;
    if (kind_ == AttentionKind::grouped && (is_sparse || is_named_sparse)) {
      leave_cache_unknown("a sparse indexer outside MLA");
    } else if (is_sparse) {
      fields_.indexer = IndexerRules::read(reader_, kind_, spec_, fields_.undescribed);
    } else if (is_named_sparse && reader_.flag("use_dsa", true)) {
      leave_cache_unknown("a sparse layer without index_topk");
      reader_.warn(reader_.name("index_topk") + " is missing, but the config has sparse layers");
    } else if (reader_.has("index_topk") || reader_.comes_from_override("index_topk")) {
      reader_.ignore_keys(kIndexerKeys);
    }
  }

  void leave_cache_unknown(const std::string& feature) {
    fields_.undescribed.push_back(feature);
    fields_.unknown_cache_size = "no rule covers " + feature;
  }

  void name_undescribed_features() {
    for (const UndescribedFeature& row : kUndescribedFeatures) {
      const bool is_read = kind_ == AttentionKind::shared_row && row.key == kEntrySourcesKey;
      const bool applies =
          !is_read && (row.scope != FeatureScope::grouped_only || kind_ == AttentionKind::grouped);
      if (!applies || !reader_.is_on(row.key)) continue;
      std::string feature(row.feature);
      if (!reader_.family_sets(row.key)) feature += concat(" (", reader_.source(row.key), ")");
      if (row.scope == FeatureScope::cache_size) {
        leave_cache_unknown(feature);
      } else {
        fields_.undescribed.push_back(std::move(feature));
      }
    }
    for (const char* key : {"is_causal", "full_attention_causal", "dflash_config.causal"}) {
      if (reader_.flag(key, true)) continue;
      fields_.undescribed.push_back(concat("attention that is not causal (", key, ")"));
    }
    if (kind_ == AttentionKind::mla && spec_.compress_ratio > 0) {
      leave_cache_unknown("compressed KV beside a latent (compress_ratios)");
    }
    if (const char* key = "index_source_layer_ids";
        kind_ != AttentionKind::shared_row && reader_.has(key)) {
      reader_.warn(unread_key_warning(reader_.name(key), reader_.describe(key)));
    }
    if (!spec_.unknown.empty()) {
      leave_cache_unknown(spec_.unknown);
      reader_.warn(spec_.unknown + " is not known");
    }
  }

  FieldReader& reader_;
  AttentionKind kind_;
  const LayerSpec& spec_;
  AttentionFields fields_;
  AttentionDims& dims_;
};

}  // namespace latentkv::detail
