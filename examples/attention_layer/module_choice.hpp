// Which attention module of a model to run, and what its tensors are called.
#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/errors.hpp"
#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/layer/module_prefix.hpp"

namespace example {

struct ModuleChoice {
  latentkv::AttentionConfig config;
  std::string prefix;
};

/// The number that follows the last `label` in `text`.
inline std::optional<int> number_after(std::string_view text, std::string_view label) {
  const std::size_t start = text.rfind(label);
  if (start == std::string_view::npos) return std::nullopt;
  int number = 0;
  const char* const end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data() + start + label.size(), end, number);
  if (parsed.ec != std::errc() || number < 0) return std::nullopt;
  return number;
}

/// The module with the tensors `prefix`, such as "model.layers.3.self_attn". In a layer with
/// several modules, the module's number follows: "self_attn.1".
inline Result<ModuleChoice> module_named(const latentkv::ModelArchConfig& model,
                                         const std::string& prefix) {
  std::optional<int> layer = number_after(prefix, prefix.starts_with("blk.") ? "blk." : "layers.");
  if (prefix.starts_with("midlayer.")) layer = 0;  // An EAGLE-3 draft's first layer.
  if (!layer || *layer >= model.num_layers()) {
    // The prefix may name a multi-token prediction layer, which repeats the model's attention.
    const auto all = model.attentions();
    if (std::count(all.begin(), all.end(), all.front()) == std::ssize(all)) {
      return ModuleChoice{all.front(), prefix};
    }
    return invalid("--module is '", prefix, "', expected \"layers.N\" in it with N below ",
                   model.num_layers(), ", as the model's layers differ");
  }
  const latentkv::ModelArchConfig::Layer& modules = model.layers()[*layer];
  const int index = number_after(prefix, "attn.").value_or(0);
  if (index < std::ssize(modules)) return ModuleChoice{modules[index], prefix};
  return invalid("--module is '", prefix, "', but layer ", *layer, " has ", modules.size(),
                 " attention modules with a KV cache");
}

/// The first module of layer `layer`. If `layer` is -1, the first module of the model.
inline Result<ModuleChoice> module_in_layer(const latentkv::ModelArchConfig& model,
                                            const latentkv::TensorSource& source, int layer) {
  if (layer >= model.num_layers()) {
    return invalid("--layer is ", layer, ", expected 0 to ", model.num_layers() - 1);
  }
  if (layer < 0) {
    do {
      ++layer;
    } while (model.layers()[layer].empty());
  }
  const latentkv::ModelArchConfig::Layer& modules = model.layers()[layer];
  if (modules.empty()) return invalid("--layer is ", layer, ", which has no KV cache");
  std::size_t index = 0;
  for (const latentkv::ModelArchConfig::Layer& earlier : model.layers().first(layer)) {
    index += earlier.size();
  }
  LATENTKV_ASSIGN(std::string prefix, latentkv::module_prefix(source, model, index));
  return ModuleChoice{modules.front(), std::move(prefix)};
}

/// Refuses a module whose output depends on more than its own input.
inline Status check_runs_alone(const ModuleChoice& module) {
  const latentkv::AttentionFields& fields = module.config.fields();
  std::string needs = fields.shares_cache ? "reads the rows that an earlier layer caches" : "";
  if (fields.indexer && fields.indexer->shared) {
    needs += concat(needs.empty() ? "" : " and ", "reuses the keys that an earlier layer selects");
  }
  if (needs.empty()) return {};
  return unsupported(module.prefix, " ", needs, ", so it cannot run alone; run the layers in ",
                     "order on one cache, as tiny_deepseek does");
}

}  // namespace example
