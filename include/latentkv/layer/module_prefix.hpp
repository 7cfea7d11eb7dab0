// Where a checkpoint keeps each attention module of a model.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/detail/layer/module_loader.hpp"

namespace latentkv {
namespace detail {

/// What precedes a layer's number. Multimodal models nest their decoder.
inline constexpr std::string_view kLayerPrefixes[] = {
    "model.layers.",          "model.language_model.layers.", "language_model.model.layers.",
    "language_model.layers.", "language.model.layers.",       "model.text_model.layers.",
    "llm.model.layers.",      "thinker.model.layers.",        "layers."};

inline constexpr std::string_view kModuleNames[] = {".self_attn", ".attention", ".attn"};

/// `suffix` is the module's number with a leading dot, or empty in a layer with one module.
inline std::string find_module(const TensorSource& source, int layer, const std::string& suffix) {
  const auto has_module = [&](const std::string& prefix) {
    return is_matrix(source, matrix_name(source, prefix + ".", "o_proj")) ||
           is_matrix(source, matrix_name(source, prefix + ".", "o_b_proj")) ||
           is_matrix(source, matrix_name(source, prefix + ".", "kv_b_proj"));
  };
  for (const std::string_view layers : kLayerPrefixes) {
    for (const std::string_view module : kModuleNames) {
      std::string prefix = concat(layers, layer, module, suffix);
      if (has_module(prefix)) return prefix;
    }
  }
  if (suffix.empty() && has_module(concat("blk.", layer))) return concat("blk.", layer);
  // An EAGLE-3 draft has one layer, without a number.
  if (layer == 0 && has_module("midlayer.self_attn")) return "midlayer.self_attn";
  return concat(kLayerPrefixes[0], layer, kModuleNames[0], suffix);
}

}  // namespace detail

/// The prefix of the tensors of `model.attentions()[index]` in `source`, such as
/// "model.layers.3.self_attn". The index is not the layer's number where a layer has no KV cache or
/// several modules. If the source lacks the module, as DummyWeights does, this is transformers'
/// usual prefix.
inline Result<std::string> module_prefix(const TensorSource& source, const ModelArchConfig& model,
                                         std::size_t index) {
  std::size_t remaining = index;
  for (int layer = 0; layer < model.num_layers(); ++layer) {
    const std::size_t modules = model.layers()[layer].size();
    if (remaining < modules) {
      return detail::find_module(source, layer, modules > 1 ? detail::concat(".", remaining) : "");
    }
    remaining -= modules;
  }
  return detail::invalid("the attention module's index is ", index, ", expected 0 to ",
                         model.attentions().size() - 1);
}

}  // namespace latentkv
