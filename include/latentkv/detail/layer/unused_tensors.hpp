// Finds tensors of an attention module that loading left unused. Such a tensor belongs to a feature
// that the config did not show, and the layer's output would be wrong without it.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/core/tensor.hpp"

namespace latentkv::detail {

/// The last word of tensors that do not change a module's output.
inline constexpr std::string_view kHarmlessParts[] = {
    // RoPE tables follow from the config.
    "inv_freq", "cos_cached", "sin_cached",
    // Calibration for engines that quantise activations.
    "input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "output_scale",
    "activation_scale", "qscale_act",
    // Calibration for engines that quantise the cache or the attention itself.
    "k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "k_zero_point", "v_zero_point",
    "q_zero_point"};

inline bool has_harmless_name(std::string_view name) {
  const std::string_view part = name.substr(name.rfind('.') + 1);
  return std::count(std::begin(kHarmlessParts), std::end(kHarmlessParts), part) > 0;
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
  Status check_all_used(const std::string& prefix, std::vector<std::string_view> redundant) const {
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
          std::any_of(redundant.begin(), redundant.end(), starts) || is_harmless(name)) {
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

  bool is_harmless(std::string_view name) const {
    if (has_harmless_name(name)) return true;
    // transformers saves a projection of width 0 as an empty tensor.
    const Result<StoredTensor> stored = source_.get_stored(name);
    return stored.ok() && byte_count(stored->shape, 1) == 0;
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
