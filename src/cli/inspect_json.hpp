// The report as one JSON object. docs/config.md lists its keys.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "inspect_report.hpp"
#include "inspect_values.hpp"
#include "program/json.hpp"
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
    json[name] = or_null(shape);
  }
  return json;
}

inline Json indexer_json(const IndexerConfig& indexer) {
  return {
      {"num_heads", indexer.num_heads},
      {"head_dim", indexer.head_dim},
      {"top_k", indexer.top_k},
      {"shared", indexer.shared},
      {"pool_size", only_if(indexer.pool_size > 0, indexer.pool_size)},
      {"rope_layout", to_string(indexer.rope_layout)},
      {"queries_from_input", indexer.queries_from_input},
      {"learned_query_scale", indexer.learned_query_scale},
      {"first_tokens", indexer.first_tokens},
      {"recent_tokens", indexer.recent_tokens},
      {"keys_from_entries", indexer.keys_from_entries},
      {"candidate_blocks", only_if(indexer.candidate_blocks > 0, indexer.candidate_blocks)},
      {"candidate_block_size", only_if(indexer.candidate_blocks > 0, indexer.candidate_block_size)},
      {"selects_blocks", indexer.selects_blocks}};
}

inline Json compressor_json(const CompressorConfig& compressor) {
  return {{"overlaps", compressor.overlaps},
          {"has_gate", compressor.has_gate},
          {"has_position_bias", compressor.has_position_bias},
          {"source_distance", only_if(compressor.source_distance > 0, compressor.source_distance)}};
}

inline Json layer_kind_json(const LayerKind& kind, const ConfigFile& config) {
  Json json;
  json["kind"] = kind.attention ? to_string(kind.attention->kind()) : "no_kv_cache";
  json["layers"] = kind.layers;
  if (!kind.attention) return json;
  for (auto& [name, value] : module_values(*kind.attention)) {
    json[name] = std::move(value);
  }
  const AttentionFields& fields = kind.attention->fields();
  for (const ValueOrigin& origin : config.origins) {
    const bool is_per_module = origin.name != "num_attention_layers";
    if (!origin.is_known && is_per_module && !fields.undescribed.empty()) {
      json[origin.name] = nullptr;
    }
  }
  json["output_gate"] = gate_name(fields.output_gate);
  json["sinks"] = fields.sinks;
  json["compress_ratio"] = only_if(fields.compress_ratio > 0, fields.compress_ratio);
  json["compressor"] = fields.compress_ratio > 0 ? compressor_json(fields.compressor) : Json();
  json["o_groups"] = only_if(fields.dims.o_groups > 0, fields.dims.o_groups);
  json["o_lora_rank"] = only_if(fields.dims.o_groups > 0, fields.dims.o_lora_rank);
  json["query_head_norm"] = only_if(fields.dims.shared_row, fields.query_head_norm);
  json["indexer"] = fields.indexer ? indexer_json(*fields.indexer) : Json();
  json["input_size"] = fields.input_width();
  json["shares_cache"] = fields.shares_cache;
  json["cache_source_distance"] =
      only_if(fields.cache_source_distance > 0, fields.cache_source_distance);
  json["rope_key_norm"] = fields.rope_key_norm;
  json["learned_query_scale"] = fields.learned_query_scale;
  json["learned_rope_frequencies"] = fields.rope.learned_frequencies;
  json["undescribed"] = fields.undescribed;
  json["runnable"] = check_runnable(*kind.attention).ok();
  json["tensor_shapes"] = shapes_json({kind});
  return json;
}

inline void add_cache(const CacheReport& cache, const InspectOptions& options, Json& json) {
  json["cache_bytes_per_token"] = or_null(cache.per_token);
  json["indexer_cache_bytes_per_token"] = or_null(cache.indexer_per_token);
  json["cache_bytes_per_token_beyond_windows"] = or_null(cache.per_token_beyond_windows);
  json["fixed_cache_bytes"] = or_null(cache.fixed);
  json["expanded_cache_bytes_per_token"] = or_null(cache.expanded_per_token);
  Json by_format;  // Stays null if the cache's size is unknown.
  for (const auto& [format, bytes] : cache.per_token_by_format) {
    by_format[std::string(to_string(format))] = or_null(bytes);
  }
  json["cache_bytes_per_token_by_format"] = std::move(by_format);
  if (options.context > 0) {
    json["context"] = options.context;
    json["cache_bytes"] = or_null(cache.at_context);
  }
  if (options.memory_bytes > 0) {
    json["memory_bytes"] = options.memory_bytes;
    json["tokens_that_fit"] = or_null(cache.tokens_that_fit);
  }
}

inline Json shard_json(const ShardReport& shard, const InspectOptions& options) {
  Json json = {{"ranks", options.ranks},
               {"heads_per_rank", or_null(shard.num_heads)},
               {"kv_heads_per_rank", or_null(shard.num_kv_heads)},
               {"tensor_shapes", shapes_json(layer_kinds(shard.model))}};
  add_cache(shard.cache, options, json);
  return json;
}

inline Json tensor_check_json(const TensorCheck& check) {
  return {{"matching", check.matching},
          {"problems", check.problems},
          {"implied", only_if(!check.implied.empty(), check.implied)},
          {"unchecked", check.unchecked},
          {"unexplained", check.unexplained}};
}

inline Json report_json(const InspectReport& report, const InspectOptions& options) {
  const ConfigFile& config = report.config;
  Json json;
  Json origins = Json::object();
  json["model_type"] = only_if(!config.model_type.empty(), config.model_type);
  for (const ReportedValue& reported : model_values(config)) {
    json[reported.name] = reported.value;
    if (!reported.origin.empty()) origins[reported.name] = reported.origin;
  }
  if (!report.cache.per_token) origins["cache_bytes_per_token"] = report.cache.unknown_because;

  const std::vector<LayerKind> kinds = layer_kinds(config.arch);
  json["tensor_shapes"] = shapes_json(kinds);
  json["cache_format"] = to_string(options.format);
  add_cache(report.cache, options, json);
  if (report.shard) json["tensor_parallel"] = shard_json(*report.shard, options);
  if (report.tensors) json["checkpoint"] = tensor_check_json(*report.tensors);

  json["layer_kinds"] = Json::array();
  for (const LayerKind& kind : kinds) {
    json["layer_kinds"].push_back(layer_kind_json(kind, config));
  }
  json["origins"] = std::move(origins);
  json["warnings"] = config.warnings;
  return json;
}

}  // namespace latentkv::cli
