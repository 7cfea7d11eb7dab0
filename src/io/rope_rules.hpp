// Reads one kind of layer's RoPE parameters, in any of their spellings.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>

#include "field_reader.hpp"
#include "key_vocabulary.hpp"
#include "latentkv/config/attention_config.hpp"
#include "layer_roles.hpp"
#include "layer_spec.hpp"

namespace latentkv::detail {

inline constexpr std::string_view kLongRopeInTensors = "longrope, with factors in tensors";

class RopeRules {
 public:
  /// Sets `fields.rope`, and a grouped head's `rotary_dim`. The other sizes are already set.
  static void apply(FieldReader& reader, const LayerSpec& spec, AttentionFields& fields) {
    RopeRules rules(reader, spec, fields);
    rules.read_layout();
    if (fields.rope.layout == RopeLayout::none) {
      reader.explain("cos_sin_scale", "no RoPE");
      // If only some layers lack RoPE, the other layers use the block, so it is not reported.
      if (spec.has_rope) rules.report_unused_block();
      // Mistral Large 4's layers without RoPE keep the softmax scale of those with it.
      if (!spec.has_rope && fields.dims.kind() == AttentionKind::mla) rules.keep_softmax_factor();
      reader.ignore_keys(
          "mla_use_nope rope_theta rope_interleave partial_rotary_factor rotary_dim");
      return;
    }
    rules.read_theta();
    rules.read_rotary_dim();
    if (fields.dims.shared_row) rules.check_rotated_fraction();
    if (rules.is_scaling_switched_off()) {
      reader.explain("rope_type", "the RoPE block is null (override)");
      reader.explain("cos_sin_scale", "no YaRN or LongRoPE");
      rules.block_.clear();
    } else {
      rules.read_scaling();
    }
    rules.read_query_scale();
    // These only supply defaults for a block, which may have its own values or need none.
    reader.ignore_keys(
        "rope_theta swa_rope_theta compress_rope_theta partial_rotary_factor "
        "original_max_position_embeddings");
    rules.report_unread_keys();
  }

 private:
  RopeRules(FieldReader& reader, const LayerSpec& spec, AttentionFields& fields)
      : reader_(reader), spec_(spec), fields_(fields), rope_(fields.rope) {
    for (const char* name : {"rope_scaling", "rope_parameters", "yarn"}) {
      if (!block_.empty() || !reader_.has(name) || reader_.members(name).empty()) continue;
      block_ = block_for_layer(name);
    }
  }

  AttentionKind kind() const { return fields_.dims.kind(); }
  bool is_compressed() const { return spec_.compress_ratio > 0; }

  /// Whether an override sets the RoPE block to null. Either of the block's two names works, so the
  /// caller need not know which one the file uses.
  bool is_scaling_switched_off() {
    bool is_off = false;
    for (const char* name : {"rope_scaling", "rope_parameters"}) {
      if (!reader_.comes_from_override(name)) continue;
      if (reader_.has(name)) return false;
      is_off = true;
    }
    return is_off;
  }

  /// A block may hold one block for each layer type.
  std::string block_for_layer(std::string_view name) {
    const char* type = spec_.role == LayerRole::sliding ? "sliding_attention" : "full_attention";
    if (kind() == AttentionKind::shared_row) type = is_compressed() ? "compress" : "main";
    for (const std::string_view member : {std::string_view(spec_.type), std::string_view(type)}) {
      std::string inner = concat(name, ".", member);
      if (!member.empty() && reader_.is_object(inner)) return inner;
    }
    // The shared row's scaling is for its compressed layers alone.
    return kind() == AttentionKind::shared_row && !is_compressed() ? "" : std::string(name);
  }

  /// transformers takes a shared row's rope width from its block.
  void check_rotated_fraction() {
    const std::string key = in_block("partial_rotary_factor");
    const AttentionDims& dims = fields_.dims;
    if (!reader_.has(key) ||
        std::floor(dims.head_dim * reader_.number(key)) == dims.qk_rope_head_dim)
      return;
    reader_.reject(key, concat("qk_rope_head_dim / head_dim, which is ", dims.qk_rope_head_dim,
                               " / ", dims.head_dim));
  }

  /// The path of a key of the block. Without a block, a path that no config has.
  std::string in_block(std::string_view key) const { return concat(block_, ".", key); }

  /// The path of `key` in the RoPE block if it is there, else at the model's top level.
  std::string inner_or_outer(std::string_view key) {
    return reader_.has(in_block(key)) ? in_block(key) : std::string(key);
  }

  /// The reason why nothing is rotated, or an empty string if RoPE applies.
  std::string reason_for_no_rope() {
    if (kind() != AttentionKind::grouped && fields_.dims.qk_rope_head_dim == 0) {
      return "rope width is 0";
    }
    if (!spec_.has_rope) return reader_.has("no_rope_layers") ? "no_rope_layers" : "in some layers";
    if (kind() == AttentionKind::mla && reader_.flag("mla_use_nope")) {
      return reader_.source("mla_use_nope");
    }
    const char* key = "position_embedding_type";
    const std::string type = reader_.is_word(key) ? lower_case(reader_.text(key)) : "";
    const bool names_rope = type == "rope" || type == "rotary" || type == "yarn";
    // The key counts for more than a family's default.
    if (!reader_.flag("use_rope", true) && !(names_rope && reader_.family_sets("use_rope"))) {
      return reader_.source("use_rope");
    }
    if (reader_.is_on("alibi")) return reader_.source("alibi");
    if (type == "nope" || type == "absolute" || type == "learned") return key;
    if (!type.empty() && !names_rope) {
      reader_.warn(unread_key_warning(reader_.name(key), reader_.describe(key)));
    }
    return "";
  }

  void read_layout() {
    if (const std::string reason = reason_for_no_rope(); !reason.empty()) {
      rope_.layout = RopeLayout::none;
      reader_.explain("rope_interleaved", "no RoPE: " + reason);
      return;
    }
    // Meta's and Mistral's own files, which say "dim", go with weights laid out for adjacent pairs.
    const bool is_native = reader_.has("dim") && !reader_.has("model_type");
    const bool by_default = kind() != AttentionKind::grouped || is_native;
    const std::string key = inner_or_outer("rope_interleave");
    rope_.layout = reader_.flag(key, by_default) ? RopeLayout::interleaved : RopeLayout::half_split;
    const char* rule = by_default ? "adjacent pairs by default" : "halves by default";
    reader_.explain("rope_interleaved", reader_.has(key) ? reader_.source(key) : rule);
  }

  /// The most specific key that gives the base, unless the caller overrode the plain one.
  std::string theta_key() {
    const bool is_overridden = reader_.is_overridden("rope_theta");
    if (!is_overridden && reader_.has(in_block("rope_theta"))) return in_block("rope_theta");
    if (is_compressed() && reader_.has("compress_rope_theta")) return "compress_rope_theta";
    if (spec_.role == LayerRole::sliding && reader_.has("swa_rope_theta")) return "swa_rope_theta";
    const char* in_other_block = "rope_parameters.rope_theta";
    return !is_overridden && reader_.has(in_other_block) ? in_other_block : "rope_theta";
  }

  void read_theta() {
    const std::string key = theta_key();
    // ChatGLM gives its base as a multiple of the usual one.
    rope_.theta = reader_.number(key, rope_.theta * reader_.number("rope_ratio", 1));
    reader_.explain("rope_theta", reader_.source(key));
    if (!reader_.has(key) && block_.empty() && kind() == AttentionKind::mla) {
      reader_.warn(concat("the config has no rope_theta and no RoPE block; assuming base ",
                          rope_.theta, " without scaling"));
    }
  }

  /// MLA's rope width is its own key: a partial_rotary_factor there is relative to a `head_dim`
  /// that MLA ignores.
  void read_rotary_dim() {
    const std::string key = inner_or_outer("partial_rotary_factor");
    if (kind() != AttentionKind::grouped) return;
    AttentionDims& dims = fields_.dims;
    if (reader_.has("rotary_dim")) {
      dims.rotary_dim = reader_.size("rotary_dim", 0, kMaxHeadWidth);
      reader_.explain("rope_dim", reader_.source("rotary_dim"));
    } else if (reader_.has(key)) {
      const double fraction = reader_.number(key, 0);
      if (fraction > 1) reader_.reject(key, "0 to 1");
      // Given an odd width, the models' code makes one more frequency, and so rotates one more
      // column.
      const int width = static_cast<int>(dims.head_size() * std::min(fraction, 1.0));
      dims.rotary_dim = std::min(width + width % 2, dims.head_size());
      if (width == 0) rope_.layout = RopeLayout::none;
      reader_.explain("rope_dim", "head_size * " + reader_.source(key));
    } else {
      reader_.explain("rope_dim", "head_size");
    }
  }

  static bool is_type_key(std::string_view name) { return name == "type" || name == "rope_type"; }

  std::string type_key() {
    const bool has_short_key = reader_.has(in_block("type"));
    const bool has_long_key = reader_.has(in_block("rope_type"));
    return in_block(has_short_key && !has_long_key ? "type" : "rope_type");
  }

  /// The RoPE type that `key` holds, by its usual name.
  std::string type_at(const std::string& key) {
    std::string type = lower_case(reader_.text(key));
    if (type.empty() || type == "none" || type == "mrope") return "default";
    if (type == "deepseek_yarn") return "yarn";
    if (type == "su") return "longrope";
    return type;
  }

  void read_scaling() {
    const std::string key = type_key();
    const std::string type = type_at(key);
    const bool is_plain = type == "default";
    const bool may_be_scaled = kind() != AttentionKind::shared_row || is_compressed();

    if (block_ == "yarn") {
      read_mistral_yarn();
    } else if (block_.empty() && may_be_scaled && reader_.has("rope_factor")) {
      read_deepseek_native_yarn();
    } else if (type == "yarn") {
      read_yarn();
    } else if (type == "longrope") {
      read_longrope();
    } else if (type == "llama3") {
      read_llama3();
    } else if (type == "linear") {
      rope_.scaling = RopeScaling::linear;
      rope_.factor = reader_.number(in_block("factor"));
    } else if (type == "dynamic" || type == "proportional") {
      report_type(key, "is not implemented");
    } else if (type == kLongRopeInTensors) {
      reader_.cannot_derive("cos_sin_scale", report_type(key, "is not read"));
    } else if (!is_plain) {
      const std::string reason = report_type(key, "is not known");
      reader_.cannot_derive("cos_sin_scale", reason);
      if (kind() == AttentionKind::mla) reader_.cannot_derive("softmax_scale", reason);
    }
    if (!is_plain && rope_.scaling != RopeScaling::yarn) read_softmax_mscale();
    if (rope_.scaling != RopeScaling::none) read_mscale_overrides();
    const bool has_mscale =
        rope_.scaling == RopeScaling::yarn || rope_.scaling == RopeScaling::longrope;
    if (!has_mscale && !has_unread_type_) {
      reader_.explain("cos_sin_scale", "no YaRN or LongRoPE");
    }
    if (reader_.has(key)) {
      reader_.explain("rope_type", reader_.source(key));
    } else if (rope_.scaling == RopeScaling::none) {
      reader_.explain("rope_type", "no scaling given");
    }
  }

  void keep_softmax_factor() {
    if (is_scaling_switched_off()) return;
    read_scaling();
    if (const double factor = rope_.softmax_factor(); factor != 1) {
      fields_.softmax_scale = factor / std::sqrt(fields_.dims.qk_head_dim());
    }
    rope_ = {.layout = RopeLayout::none};
  }

  std::string report_type(const std::string& key, std::string_view verdict) {
    const std::string feature = "RoPE type " + reader_.describe(key);
    fields_.undescribed.push_back(feature);
    reader_.warn(concat(reader_.name(key), ": ", feature, " ", verdict));
    reader_.cannot_derive("rope_type", concat(feature, " ", verdict));
    has_unread_type_ = true;
    return concat(feature, " ", verdict);
  }

  int context_length(std::string_view key) { return reader_.size(key, 2, kMaxTokenCount); }

  /// As in transformers, the model's key wins over the block's, and the whole context is the
  /// fallback.
  void read_original_context() {
    constexpr const char* kKey = "original_max_position_embeddings";
    const bool block_has_it = reader_.has(in_block(kKey));
    std::string key = reader_.has(kKey) ? kKey : in_block(kKey);
    if (!block_has_it && !reader_.has(kKey) && reader_.has("max_position_embeddings")) {
      key = "max_position_embeddings";
    }
    rope_.original_max_position_embeddings = context_length(key);
  }

  /// Without a factor, the factor is the model's context length over the original length.
  void read_scaling_factor() {
    read_original_context();
    if (reader_.has(in_block("factor")) || !reader_.has("max_position_embeddings")) {
      rope_.factor = reader_.number(in_block("factor"));
    } else {
      rope_.factor = context_length("max_position_embeddings") /
                     static_cast<double>(rope_.original_max_position_embeddings);
    }
  }

  /// 0 stands for the default, as it does in transformers.
  void read_betas(std::string_view fast_key, std::string_view slow_key) {
    if (const double fast = reader_.number(fast_key, 0); fast > 0) rope_.beta_fast = fast;
    if (const double slow = reader_.number(slow_key, 0); slow > 0) rope_.beta_slow = slow;
  }

  void read_yarn() {
    rope_.scaling = RopeScaling::yarn;
    read_scaling_factor();
    read_betas(in_block("beta_fast"), in_block("beta_slow"));
    rope_.truncate = reader_.flag(in_block("truncate"), true);
    const bool has_mscale = reader_.has(in_block("mscale"));
    const double mscale = reader_.number(in_block("mscale"), 0);
    rope_.mscale_all_dim = reader_.number(in_block("mscale_all_dim"), 0);

    if (kind() == AttentionKind::shared_row ||
        !reader_.flag(in_block("apply_yarn_scaling"), true)) {
      disable_mscale("this YaRN changes frequencies only");
      if (block_.ends_with(".compress") && !reader_.has(in_block("attention_factor"))) {
        reader_.warn(concat(block_, " has no attention_factor: leaving cos and sin unscaled as ",
                            "DeepSeek's code does; transformers scales them by ",
                            yarn_mscale(rope_.factor, 1)));
      }
    } else if (mscale != 0 && rope_.mscale_all_dim != 0) {
      rope_.mscale = mscale;
      reader_.explain("cos_sin_scale", "m(mscale) / m(mscale_all_dim)");
    } else {
      // transformers takes the ratio only if both are given; DeepSeek's code gives each its own
      // default.
      const double chosen = yarn_mscale(rope_.factor, 1);
      const double other = yarn_mscale(rope_.factor, has_mscale ? mscale : 1) /
                           yarn_mscale(rope_.factor, rope_.mscale_all_dim);
      if (rope_.mscale_all_dim != 0) rope_.attention_factor = chosen;
      reader_.explain("cos_sin_scale", "m(1)");
      if (chosen != other && !reader_.has(in_block("attention_factor"))) {
        reader_.warn(concat(block_, " sets only one of mscale and mscale_all_dim: scaling cos and ",
                            "sin by ", chosen, " as transformers does; DeepSeek's code gives ",
                            other));
      }
    }
  }

  void disable_mscale(const std::string& reason) {
    rope_.mscale = 0;
    rope_.mscale_all_dim = 0;
    reader_.explain("cos_sin_scale", reason);
  }

  /// In the native formats YaRN's mscale goes into MLA's softmax scale, and not into cos and sin.
  void scale_softmax_only(double weight) {
    rope_.mscale = weight;
    rope_.mscale_all_dim = weight;
    reader_.explain("cos_sin_scale", "YaRN's magnitude is in the softmax scale");
  }

  void read_mistral_yarn() {
    rope_.scaling = RopeScaling::yarn;
    read_scaling_factor();
    read_betas("yarn.beta", "yarn.alpha");
    reader_.explain("rope_type", "the yarn block");
    if (!reader_.flag("yarn.apply_scale", true)) {
      disable_mscale("yarn.apply_scale is false");
    } else if (kind() == AttentionKind::mla) {
      scale_softmax_only(1);
    } else {
      reader_.explain("cos_sin_scale", "m(1)");
    }
  }

  void read_deepseek_native_yarn() {
    rope_.scaling = RopeScaling::yarn;
    rope_.factor = reader_.number("rope_factor");
    rope_.original_max_position_embeddings = context_length("original_seq_len");
    read_betas("beta_fast", "beta_slow");
    scale_softmax_only(kind() == AttentionKind::mla ? reader_.number("mscale", 1) : 0);
    reader_.explain("rope_type", "rope_factor");
  }

  void read_longrope() {
    rope_.scaling = RopeScaling::longrope;
    read_scaling_factor();
    rope_.short_factor = reader_.numbers(in_block("short_factor"));
    rope_.long_factor = reader_.numbers(in_block("long_factor"));
    reader_.explain("cos_sin_scale", "sqrt(1 + ln(factor) / ln(original context))");
  }

  void read_llama3() {
    rope_.scaling = RopeScaling::llama3;
    read_scaling_factor();
    rope_.low_freq_factor = reader_.number(in_block("low_freq_factor"), rope_.low_freq_factor);
    rope_.high_freq_factor = reader_.number(in_block("high_freq_factor"), rope_.high_freq_factor);
  }

  /// As in transformers, mscale_all_dim reaches MLA's softmax scale under every scaled type.
  void read_softmax_mscale() {
    if (kind() != AttentionKind::mla) return;
    const double weight = reader_.number(in_block("mscale_all_dim"), 0);
    if (!has_unread_type_) {
      rope_.mscale_all_dim = weight;
    } else if (weight != 0) {
      reader_.cannot_derive("softmax_scale", "mscale_all_dim of a RoPE type that is not read");
    }
  }

  void read_mscale_overrides() {
    const std::string multiplier = in_block("attn_factor");
    const std::string replacement = in_block("attention_factor");
    rope_.attn_factor = reader_.number(multiplier, 1);
    if (reader_.has(replacement)) {
      rope_.attention_factor = reader_.number(replacement);
      reader_.explain("cos_sin_scale", "replaced by " + reader_.source(replacement));
      if (rope_.attn_factor == 1) return;
      reader_.warn(concat(reader_.name(multiplier), " is not applied: ", reader_.name(replacement),
                          " gives the whole cos/sin scale"));
    } else if (reader_.has(multiplier)) {
      if (rope_.attention_factor) *rope_.attention_factor *= rope_.attn_factor;
      reader_.explain("cos_sin_scale", "times " + reader_.source(multiplier));
    }
  }

  void read_query_scale() {
    if (const std::string key = in_block("llama_4_scaling_beta"); reader_.has(key)) {
      rope_.llama_4_scaling_beta = reader_.number(key, 0);
      reader_.explain("llama_4_scaling_beta", reader_.source(key));
      read_original_context();
    } else if (reader_.has("llama_4_scaling")) {
      rope_.llama_4_scaling_beta = reader_.number("llama_4_scaling.beta");
      reader_.explain("llama_4_scaling_beta", "llama_4_scaling.beta");
      const int context = context_length("llama_4_scaling.original_max_position_embeddings");
      int& shared_context = rope_.original_max_position_embeddings;
      if (shared_context == 0) shared_context = context;
      if (shared_context != context) {
        fields_.undescribed.emplace_back("a query scale with a context length other than RoPE's");
      }
    }
  }

  /// Files often carry the same block under both names; it matters only where they differ.
  void report_ignored_block() {
    if (!reader_.is_object("rope_parameters")) return;
    for (const std::string_view name : reader_.members("rope_parameters")) {
      if (reader_.has_enough_warnings()) return;
      const std::string key = concat("rope_parameters.", name);
      if (is_type_key(name)) {
        report_ignored_type(key);
        continue;
      }
      const bool is_only_base = name == "rope_theta" && !reader_.has(in_block(name));
      if (is_only_base || reader_.describe(key) == reader_.describe(in_block(name))) continue;
      reader_.warn(reader_.name(key) + " is not applied: rope_scaling takes its place");
    }
  }

  void report_ignored_type(const std::string& key) {
    const std::string applied = type_key();
    if (!reader_.is_word(key) || type_at(key) == type_at(applied)) return;
    reader_.warn(concat(reader_.name(key), " is ", reader_.describe(key), ", and is not applied: ",
                        reader_.name(applied), " is ", reader_.describe(applied)));
  }

  /// Warns that the RoPE block is unused in a model without RoPE. Keys that describe only unscaled
  /// RoPE get no warning.
  void report_unused_block() {
    if (block_.empty()) return;
    const std::string reason = reason_for_no_rope();
    for (const std::string_view name : reader_.members(block_)) {
      if (reader_.has_enough_warnings()) return;
      const std::string key = in_block(name);
      const bool is_plain = is_type_key(name)
                                ? reader_.is_word(key) && type_at(key) == "default"
                                : name == "rope_theta" || name == "partial_rotary_factor";
      if (is_plain || !reader_.has(key)) continue;
      reader_.warn(concat(reader_.name(key), " is ", reader_.describe(key),
                          ", and is not applied: there is no RoPE (", reason, ")"));
    }
  }

  /// Beside the blocks of layer types, only plain RoPE's keys are understood.
  void report_keys_beside_block() {
    const std::size_t dot = block_.find('.');
    if (dot == std::string::npos) return;
    const std::string outer = block_.substr(0, dot);
    for (const std::string_view name : reader_.members(outer)) {
      if (reader_.has_enough_warnings()) return;
      if (find_layer_type(name) != nullptr || name == "main" || name == "compress") continue;
      const std::string key = concat(outer, ".", name);
      const bool is_plain = is_type_key(name) ? reader_.is_word(key) && type_at(key) == "default"
                                              : name == "rope_theta" && outer == "rope_parameters";
      if (is_plain || !reader_.has(key)) continue;
      reader_.warn(unread_key_warning(reader_.name(key), reader_.describe(key)));
    }
  }

  void report_unread_keys() {
    if (block_.empty()) return;
    report_keys_beside_block();
    report_ignored_type(in_block("type"));
    if (block_ == "rope_scaling") report_ignored_block();
    for (const std::string_view name : reader_.members(block_)) {
      if (reader_.has_enough_warnings()) return;
      // transformers copies the model's context length into the block.
      if (reader_.was_looked_up(in_block(name)) || name == "max_position_embeddings") continue;
      // The warning about the type covers the keys that all scaled types have.
      const bool is_common_key = name == "factor" || name == "original_max_position_embeddings";
      if (has_unread_type_ && is_common_key) continue;
      reader_.warn(concat(reader_.name(block_), ".", printable(name),
                          " is not known for this RoPE type, and is not applied"));
    }
  }

  FieldReader& reader_;
  const LayerSpec& spec_;
  AttentionFields& fields_;
  RopeConfig& rope_;
  std::string block_;  ///< The path of the RoPE block, or empty.
  bool has_unread_type_ = false;
};

}  // namespace latentkv::detail
