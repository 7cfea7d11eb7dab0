// The report as one JSON object. docs/config.md lists its keys.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "inspect_report.hpp"
#include "inspect_values.hpp"
#include "program/output.hpp"

namespace latentkv::cli {

inline std::string_view gate_name(OutputGate gate) {
  switch (gate) {
    case OutputGate::none: return "none";
    case OutputGate::per_value: return "per_value";
    case OutputGate::per_head: return "per_head";
    case OutputGate::from_query: return "from_query";
  }
  return "unknown";
}

inline Json shapes_json(const std::vector<LayerKind>& kinds) {
  Json json = Json::object();
  for (const auto& [name, shape] : common_tensor_shapes(kinds)) {
    json.set(name, shape);
  }
  return json;
}

inline Json indexer_json(const IndexerConfig& indexer) {
  Json json;
  json.set("num_heads", indexer.num_heads).set("head_dim", indexer.head_dim);
  json.set("top_k", indexer.top_k).set("shared", indexer.shared);
  json.set("pool_size", only_if(indexer.pool_size > 0, indexer.pool_size));
  json.set("rope_layout", to_string(indexer.rope_layout));
  return json;
}

inline Json layer_kind_json(const LayerKind& kind, const ConfigFile& config) {
  Json json;
  json.set("kind", kind.attention ? to_string(kind.attention->kind()) : "no_kv_cache");
  json.set("layers", kind.layers);
  if (!kind.attention) return json;
  for (auto& [name, value] : module_values(*kind.attention)) {
    json.set(name, std::move(value));
  }
  const AttentionFields& fields = kind.attention->fields();
  for (const ValueOrigin& origin : config.origins) {
    const bool is_of_module = origin.name != "num_attention_layers";
    if (!origin.is_known && is_of_module && !fields.undescribed.empty()) json.set(origin.name, {});
  }
  json.set("output_gate", gate_name(fields.output_gate)).set("sinks", fields.sinks);
  json.set("compress_ratio", only_if(fields.compress_ratio > 0, fields.compress_ratio));
  json.set("indexer", fields.indexer ? indexer_json(*fields.indexer) : Json());
  json.set("undescribed", fields.undescribed);
  json.set("tensor_shapes", shapes_json({kind}));
  return json;
}

inline void add_cache(const CacheReport& cache, const InspectOptions& options, Json& json) {
  json.set("cache_bytes_per_token", cache.per_token);
  json.set("indexer_cache_bytes_per_token", cache.indexer_per_token);
  json.set("cache_bytes_per_token_beyond_windows", cache.per_token_beyond_windows);
  json.set("expanded_cache_bytes_per_token", cache.expanded_per_token);
  Json by_format;
  for (const auto& [format, bytes] : cache.per_token_by_format) {
    by_format.set(to_string(format), bytes);
  }
  json.set("cache_bytes_per_token_by_format", std::move(by_format));
  if (options.context > 0)
    json.set("context", options.context).set("cache_bytes", cache.at_context);
  if (options.memory_bytes > 0) {
    json.set("memory_bytes", options.memory_bytes).set("tokens_that_fit", cache.tokens_that_fit);
  }
}

inline Json shard_json(const ShardReport& shard, const InspectOptions& options) {
  Json json;
  json.set("ranks", options.ranks);
  json.set("heads_per_rank", shard.num_heads).set("kv_heads_per_rank", shard.num_kv_heads);
  json.set("tensor_shapes", shapes_json(layer_kinds(shard.model)));
  add_cache(shard.cache, options, json);
  return json;
}

inline Json tensor_check_json(const TensorCheck& check) {
  Json json;
  json.set("matching", check.matching).set("problems", check.problems);
  json.set("implied", only_if(!check.implied.empty(), check.implied));
  json.set("unchecked", check.unchecked).set("unexplained", check.unexplained);
  return json;
}

inline Json report_json(const InspectReport& report, const InspectOptions& options) {
  const ConfigFile& config = report.config;
  Json json;
  Json origins = Json::object();
  json.set("model_type", only_if(!config.model_type.empty(), config.model_type));
  for (const ReportedValue& reported : model_values(config)) {
    json.set(reported.name, reported.value);
    if (!reported.origin.empty()) origins.set(reported.name, reported.origin);
  }
  if (!report.cache.per_token) origins.set("cache_bytes_per_token", report.cache.unknown_because);

  const std::vector<LayerKind> kinds = layer_kinds(config.arch);
  json.set("tensor_shapes", shapes_json(kinds));
  json.set("cache_format", to_string(options.format));
  add_cache(report.cache, options, json);
  if (report.shard) json.set("tensor_parallel", shard_json(*report.shard, options));
  if (report.tensors) json.set("checkpoint", tensor_check_json(*report.tensors));

  std::vector<Json> described_kinds;
  described_kinds.reserve(kinds.size());
  for (const LayerKind& kind : kinds) {
    described_kinds.push_back(layer_kind_json(kind, config));
  }
  json.set("layer_kinds", described_kinds);
  json.set("origins", std::move(origins));
  json.set("warnings", config.warnings);
  return json;
}

}  // namespace latentkv::cli
