// Finds tensors of an attention module that loading left unused. Such a tensor belongs to a feature
// that the config did not show, and the layer's output would be wrong without it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/core/tensor.hpp"

namespace latentkv::detail {

// The lists below hold the last word of a tensor's name.

/// RoPE tables follow from the config.
inline constexpr std::string_view kRopeTableParts[] = {"inv_freq", "cos_cached", "sin_cached"};

/// Calibration for engines that quantise activations or the cache. Some quantisers leave the config
/// as it was, so a scalar of such a name passes in any model.
inline constexpr std::string_view kCalibrationParts[] = {
    "input_scale",    "input_zero_point", "input_global_scale",
    "input_scale_ub", "activation_scale", "qscale_act",
    "k_scale",        "v_scale",          "kv_scale",
    "k_zero_point",   "v_zero_point"};

/// Calibration in a quantised model. In another, these would be learned weights.
inline constexpr std::string_view kAmbiguousParts[] = {"q_scale", "q_zero_point", "prob_scale",
                                                       "output_scale"};

/// Whether the tensor `name` can be left unused. `is_quantised` is true if the config names a
/// quantisation method.
inline bool is_harmless(const TensorSource& source, std::string_view name, bool is_quantised) {
  const auto is_among = [&](std::span<const std::string_view> parts) {
    return std::count(parts.begin(), parts.end(), name.substr(name.rfind('.') + 1)) > 0;
  };
  if (is_among(kRopeTableParts)) return true;
  if (is_quantised && (is_among(kCalibrationParts) || is_among(kAmbiguousParts))) return true;
  const Result<StoredTensor> stored = source.get_stored(name);
  if (!stored.ok()) {
    return is_among(kCalibrationParts) && (source.get(name, {}).ok() || source.get(name, {1}).ok());
  }
  const std::optional<std::int64_t> count = byte_count(stored->shape, 1);
  // transformers saves a projection of width 0 as an empty tensor.
  return count == 0 || (count == 1 && is_among(kCalibrationParts));
}

constexpr bool is_gguf_prefix(std::string_view prefix) {
  return prefix.starts_with("blk.");
}

/// A GGUF file has one prefix for a whole layer. Names that start like this are outside attention.
inline constexpr std::string_view kGgufOutsideAttention[] = {
    "attn_norm.", "attn_res_", "attn_rot_embd",        "exp_probs_b",    "ffn_",
    "hc_",        "nextn.",    "post_attention_norm.", "post_ffw_norm.", "layer_output_"};

/// Tensors of optional features, to ask for where a source cannot list its names.
inline constexpr std::string_view kFeatureTensors[] = {"gate_proj.weight",
                                                       "g_proj.weight",
                                                       "linear_gate.weight",
                                                       "learnable_sink_param",
                                                       "sinks",
                                                       "attention_sink_bias",
                                                       "q_norm.weight",
                                                       "k_norm.weight",
                                                       "k_rope_only_layernorm.weight",
                                                       "q_a_proj.weight",
                                                       "indexer.wk.weight",
                                                       "ssmax_scaling.s"};

/// Forwards to another source, and records the names that were asked for.
class RecordingSource final : public TensorSource {
 public:
  explicit RecordingSource(const TensorSource& source) : source_(source) {}

  bool contains(std::string_view name) const override { return source_.contains(name); }

  Result<Tensor> get(std::string_view name, const TensorShape& expected) const override {
    used_.emplace(name);
    return source_.get(name, expected);
  }

  Result<StoredTensor> get_stored(std::string_view name) const override {
    used_.emplace(name);
    return source_.get_stored(name);
  }

  std::optional<std::vector<std::string>> names_with_prefix(
      std::string_view prefix) const override {
    return source_.names_with_prefix(prefix);
  }

  /// Fails if a tensor below `prefix` was not asked for, unless it is harmless or its name after
  /// the prefix starts with one of `redundant`.
  Status check_all_used(const std::string& prefix, std::vector<std::string_view> redundant,
                        bool is_quantised) const {
    constexpr int kMaxNamed = 4;
    if (is_gguf_prefix(prefix)) {
      redundant.insert(redundant.end(), std::begin(kGgufOutsideAttention),
                       std::end(kGgufOutsideAttention));
    }
    std::string named;
    int count = 0;
    for (const std::string& name : candidates(prefix)) {
      const auto starts = [&](std::string_view start) {
        return name.compare(prefix.size(), start.size(), start) == 0;
      };
      if (!name.starts_with(prefix) || used_.contains(name) ||
          std::any_of(redundant.begin(), redundant.end(), starts) ||
          is_harmless(source_, name, is_quantised)) {
        continue;
      }
      if (++count <= kMaxNamed) named += concat(count > 1 ? ", '" : "'", shown(name), "'");
    }
    if (count == 0) return {};
    if (count > kMaxNamed) named += concat(" and ", count - kMaxNamed, " more");
    return unsupported("the attention that the config describes does not use ",
                       count > 1 ? "tensors " : "tensor ", named,
                       ", so its output would be wrong (allow_unused_tensors loads it anyway)");
  }

 private:
  std::vector<std::string> candidates(const std::string& prefix) const {
    if (auto listed = source_.names_with_prefix(prefix)) return *std::move(listed);
    std::vector<std::string> names;
    for (const std::string_view tensor : kFeatureTensors) {
      if (source_.contains(concat(prefix, tensor))) names.push_back(concat(prefix, tensor));
    }
    return names;
  }

  /// A name from a file may be long, or hold control characters.
  static std::string shown(std::string_view name) {
    constexpr std::size_t kMaxLength = 160;
    std::string text(name.substr(0, kMaxLength));
    std::replace_if(
        text.begin(), text.end(), [](char letter) { return letter < ' ' || letter > '~'; }, '?');
    return text;
  }

  const TensorSource& source_;
  mutable std::set<std::string, std::less<>> used_;
};

}  // namespace latentkv::detail
