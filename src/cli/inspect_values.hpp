// The values that `latentkv inspect` reports, for one attention module and for a whole model.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/config/tensor_shapes.hpp"
#include "latentkv/io/config_file.hpp"
#include "program/json.hpp"
#include "program/messages.hpp"
#include "program/output.hpp"

namespace latentkv::cli {

/// Formats a number, a boolean or a string as text. Other values give an empty string.
inline std::string scalar_text(const Json& value) {
  constexpr int kDigits = 8;
  if (value.is_boolean()) return value.get<bool>() ? "yes" : "no";
  if (value.is_number_integer()) return concat(value.get<std::int64_t>());
  if (value.is_number_float()) return format_number(value.get<double>(), kDigits);
  if (value.is_string()) return value.get<std::string>();
  return "";
}

inline Json only_if(bool applies, Json value) {
  return applies ? std::move(value) : Json();
}

/// The names and values of one module. Null means "does not apply".
inline std::vector<std::pair<std::string, Json>> module_values(const AttentionConfig& attention) {
  const AttentionFields& fields = attention.fields();
  const AttentionDims& dims = fields.dims;
  const RopeConfig& rope = fields.rope;
  const bool is_mla = dims.kind() == AttentionKind::mla;
  const bool is_grouped = dims.kind() == AttentionKind::grouped;
  const bool rotates = rope.layout != RopeLayout::none;
  return {
      {"hidden_size", dims.hidden_size},
      {"num_heads", dims.num_heads},
      {"num_kv_heads", dims.num_kv_heads()},
      {"head_size", dims.head_size()},
      {"kv_head_dim", only_if(!is_grouped, dims.head_size())},
      {"qk_head_dim", dims.qk_head_dim()},
      {"v_head_dim", dims.value_dim()},
      {"q_lora_rank", only_if(dims.q_lora_rank > 0, dims.q_lora_rank)},
      {"kv_lora_rank", only_if(is_mla, dims.kv_lora_rank)},
      {"qk_nope_head_dim", only_if(is_mla, dims.qk_nope_head_dim)},
      {"rope_dim", rotates || !is_grouped ? dims.rope_dim() : 0},
      {"rope_interleaved", only_if(rotates, rope.layout == RopeLayout::interleaved)},
      {"rope_theta", only_if(rotates, rope.theta)},
      {"rope_type",
       only_if(rotates, rope.scaling == RopeScaling::none ? "default" : to_string(rope.scaling))},
      {"softmax_scale", attention.softmax_scale()},
      {"cos_sin_scale", only_if(rotates, rope.cos_sin_scale())},
      {"query_scale", only_if(fields.query_scale != 1, fields.query_scale)},
      {"latent_scale", only_if(fields.latent_scale != 1, fields.latent_scale)},
      {"llama_4_scaling_beta", only_if(rope.llama_4_scaling_beta != 0, rope.llama_4_scaling_beta)},
      {"sliding_window", only_if(fields.sliding_window > 0, fields.sliding_window)},
  };
}

/// Modules with the same description, and the layers that have them.
struct LayerKind {
  std::optional<AttentionConfig> attention;  ///< Absent for layers without a KV cache.
  std::vector<int> layers;
};

inline std::vector<LayerKind> layer_kinds(const ModelArchConfig& model) {
  std::vector<LayerKind> kinds;
  const auto add = [&](const std::optional<AttentionConfig>& attention, int layer) {
    auto kind = std::find_if(kinds.begin(), kinds.end(),
                             [&](const LayerKind& other) { return other.attention == attention; });
    if (kind == kinds.end()) kind = kinds.insert(kind, {attention, {}});
    if (kind->layers.empty() || kind->layers.back() != layer) kind->layers.push_back(layer);
  };
  for (int i = 0; i < model.num_layers(); ++i) {
    if (model.layers()[i].empty()) add(std::nullopt, i);
    for (const AttentionConfig& attention : model.layers()[i]) {
      add(attention, i);
    }
  }
  return kinds;
}

struct ReportedValue {
  std::string name;
  Json value;        ///< Null where it does not apply, is not known, or differs between layers.
  std::string text;  ///< Such as "576", "64 or 128", "unknown". Empty where it does not apply.
  std::string origin;
};

/// Combines `values`, one for each kind of layer, into the value for the whole model.
inline ReportedValue merge(const std::string& name, const std::vector<Json>& values) {
  std::vector<std::string> texts;
  for (const Json& value : values) {
    const std::string text = scalar_text(value);
    if (std::find(texts.begin(), texts.end(), text) == texts.end()) texts.push_back(text);
  }
  if (texts.size() == 1) return {name, values.front(), texts.front()};
  std::string choices;
  for (const std::string& text : texts) {
    choices += concat(choices.empty() ? "" : " or ", text.empty() ? "none" : text);
  }
  return {name, Json(), choices};
}

inline std::vector<ReportedValue> model_values(const ConfigFile& config) {
  const ModelArchConfig& model = config.arch;
  std::vector<ReportedValue> report = {merge("is_mla", {model.is_mla()}),
                                       merge("num_layers", {model.num_layers()}),
                                       merge("num_attention_layers", {model.num_attentions()})};
  std::map<std::string, std::vector<Json>> values_by_name;
  for (const LayerKind& kind : layer_kinds(model)) {
    if (!kind.attention) continue;
    for (auto& [name, value] : module_values(*kind.attention)) {
      values_by_name[name].push_back(std::move(value));
    }
  }
  for (const auto& member : module_values(model.attentions().front())) {
    ReportedValue& reported =
        report.emplace_back(merge(member.first, values_by_name[member.first]));
    if (reported.name == "head_size") reported.value = model.head_size();
  }
  for (ReportedValue& reported : report) {
    for (const ValueOrigin& origin : config.origins) {
      if (origin.name != reported.name) continue;
      reported.origin = origin.origin;
      if (!origin.is_known) reported = {reported.name, Json(), "unknown", origin.origin};
    }
  }
  return report;
}

/// Each tensor, without ".weight", and its shape unless that differs between modules.
using TensorShapes = std::vector<std::pair<std::string, std::optional<TensorShape>>>;

inline TensorShapes common_tensor_shapes(const std::vector<LayerKind>& kinds) {
  TensorShapes shapes;
  for (const LayerKind& kind : kinds) {
    if (!kind.attention) continue;
    for (ExpectedTensor& tensor : expected_tensors(*kind.attention)) {
      if (tensor.name.ends_with(".weight")) tensor.name.erase(tensor.name.rfind('.'));
      const auto known = std::find_if(shapes.begin(), shapes.end(), [&](const auto& other) {
        return other.first == tensor.name;
      });
      if (known == shapes.end()) {
        shapes.emplace_back(tensor.name, tensor.shape);
      } else if (known->second != tensor.shape) {
        known->second.reset();
      }
    }
  }
  return shapes;
}

}  // namespace latentkv::cli
