// The report as text.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "inspect_report.hpp"
#include "inspect_values.hpp"
#include "program/output.hpp"

namespace latentkv::cli {

using Table = std::vector<std::vector<std::string>>;

inline void print_section(std::string_view title, const Table& rows) {
  if (rows.empty()) return;
  print_line("");
  print_line(title);
  print_table(rows, "  ");
}

/// "0-2, 5, 7-9, ..."
inline std::string layer_ranges(const std::vector<int>& layers) {
  constexpr int kMaxRanges = 3;
  std::string text;
  std::size_t first = 0;
  for (int ranges = 0; first < layers.size(); ++ranges) {
    if (ranges == kMaxRanges) return text + ", ...";
    std::size_t last = first;
    while (last + 1 < layers.size() && layers[last + 1] == layers[last] + 1) {
      ++last;
    }
    text += concat(ranges > 0 ? ", " : "", layers[first]);
    if (last > first) text += concat("-", layers[last]);
    first = last + 1;
  }
  return text;
}

inline std::string geometry_text(const AttentionDims& dims) {
  const std::string heads = concat(dims.num_heads, " heads");
  if (dims.kind() == AttentionKind::mla) {
    return concat("MLA, ", heads, ", row ", dims.kv_lora_rank, " + ", dims.rope_dim());
  }
  if (dims.shared_row) return concat("shared row of ", dims.head_size(), ", ", heads);
  const int kv_heads = dims.num_kv_heads();
  const char* name = kv_heads == dims.num_heads ? "MHA" : kv_heads == 1 ? "MQA" : "GQA";
  return concat(name, ", ", heads, " over ", kv_heads, " x ", dims.head_size());
}

inline std::string module_text(const AttentionFields& fields) {
  std::string text = geometry_text(fields.dims);
  if (fields.rope.layout == RopeLayout::none) text += ", no RoPE";
  if (fields.sliding_window > 0) text += concat(", window ", fields.sliding_window);
  if (fields.compress_ratio > 0) {
    text += concat(", history compressed ", fields.compress_ratio, ":1");
    if (fields.compressor.overlaps) text += " with overlap";
    if (fields.compressor.source_distance > 0) {
      text += concat(" (reads the one ", fields.compressor.source_distance, " back)");
    }
  }
  if (fields.dims.o_groups > 0) {
    text += concat(", output in ", fields.dims.o_groups, " groups of ", fields.dims.o_lora_rank);
  }
  if (const std::optional<IndexerConfig>& indexer = fields.indexer) {
    text += fields.compress_ratio > 0
                ? concat(", sparse top ", indexer->top_k / fields.compress_ratio, " entries")
                : concat(", sparse top ", indexer->top_k);
    text += indexer->shared
                ? " (selection reused)"
                : concat(" (indexer ", indexer->num_heads, " x ", indexer->head_dim, ")");
    if (indexer->first_tokens + indexer->recent_tokens > 0) {
      text +=
          concat(" with the first ", indexer->first_tokens, " and last ", indexer->recent_tokens);
    }
  }
  if (fields.output_gate != OutputGate::none) text += ", gated";
  if (fields.sinks) text += ", sinks";
  if (fields.rope_key_norm) text += ", normed rope key";
  if (fields.rope.learned_frequencies) text += ", learned frequencies";
  if (fields.learned_query_scale) text += ", learned query scale";
  if (fields.input_size > 0) text += concat(", input ", fields.input_size);
  if (fields.shares_cache) text += ", no cache of its own";
  if (fields.cache_source_distance > 0) {
    text += concat(" (reads the one ", fields.cache_source_distance, " back)");
  }
  return text;
}

inline void print_layers(const std::vector<LayerKind>& kinds) {
  Table layers;
  Table undescribed;
  for (const LayerKind& kind : kinds) {
    layers.push_back({layer_ranges(kind.layers), concat("(", kind.layers.size(), ")"),
                      kind.attention ? module_text(kind.attention->fields()) : "no KV cache"});
    if (!kind.attention) continue;
    for (const std::string& feature : detail::missing_features(*kind.attention)) {
      const Table::value_type row = {feature};
      if (std::count(undescribed.begin(), undescribed.end(), row) == 0) undescribed.push_back(row);
    }
  }
  print_section("Layers", layers);
  print_section("Also in this model's attention, and not run by latentkv's layers", undescribed);
}

inline void print_tensors(const std::vector<LayerKind>& kinds) {
  Table rows;
  for (const auto& [name, shape] : common_tensor_shapes(kinds)) {
    rows.push_back({name, shape ? detail::shape_text(*shape) : "differs between layers"});
  }
  print_section("Tensors", rows);
}

inline std::string size_text(std::int64_t bytes) {
  return format_bytes(static_cast<double>(bytes));
}

/// The rows for --context and --memory.
inline void add_capacity_rows(const CacheReport& cache, const InspectOptions& options,
                              Table& rows) {
  if (cache.at_context) {
    rows.push_back({concat(options.context, " tokens"), size_text(*cache.at_context)});
  }
  if (options.memory_bytes > 0) {
    rows.push_back({concat(size_text(options.memory_bytes), " holds"),
                    cache.tokens_that_fit ? concat(*cache.tokens_that_fit, " tokens")
                                          : "a sequence of any length"});
  }
}

inline Table cache_rows(const CacheReport& cache, const InspectOptions& options) {
  if (!cache.per_token) return {{"per token", "unknown: " + cache.unknown_because}};
  const std::int64_t per_token = *cache.per_token;
  Table rows = {{"per token", size_text(per_token), concat(per_token, " bytes over all layers")}};
  if (*cache.indexer_per_token > 0) {
    rows.push_back({"of which indexer", size_text(*cache.indexer_per_token)});
  }
  if (*cache.per_token_beyond_windows != per_token) {
    rows.push_back({"beyond the windows", size_text(*cache.per_token_beyond_windows),
                    concat(*cache.per_token_beyond_windows, " bytes")});
    rows.push_back(
        {"fixed part", size_text(*cache.fixed), "a sequence's full windows and compressor state"});
  }
  if (cache.expanded_per_token && per_token > 0) {
    const double ratio =
        static_cast<double>(*cache.expanded_per_token) / static_cast<double>(per_token);
    rows.push_back({"if expanded", size_text(*cache.expanded_per_token),
                    format_number(ratio, 3) + " times as much"});
  }
  add_capacity_rows(cache, options, rows);
  std::string others;
  for (const auto& [format, bytes] : cache.per_token_by_format) {
    if (format == options.format || format == CacheFormat::fp8_fnuz || !bytes) continue;
    others += concat(others.empty() ? "" : ", ", to_string(format), " ", size_text(*bytes));
  }
  rows.push_back({"other formats", others});
  return rows;
}

inline Table shard_rows(const ShardReport& shard, const InspectOptions& options) {
  const auto count_text = [](const std::optional<int>& count) {
    return count ? concat(*count) : "differs between layers";
  };
  Table rows = {{"heads", count_text(shard.num_heads)},
                {"KV heads", count_text(shard.num_kv_heads)}};
  if (shard.cache.per_token) {
    rows.push_back({"cache per token", size_text(*shard.cache.per_token),
                    shard.model.is_mla() ? "every rank keeps the whole latent" : ""});
    add_capacity_rows(shard.cache, options, rows);
  }
  return rows;
}

/// The first problem is the command's error, so here they are only counted.
inline Table tensor_check_rows(const TensorCheck& check) {
  Table rows;
  if (check.matching > 0)
    rows.push_back({concat(check.matching, " attention tensors match the config")});
  if (!check.problems.empty()) {
    rows.push_back({concat("missing, truncated or misshapen: ", check.problems.size())});
  }
  if (!check.implied.empty()) rows.push_back({"the tensors imply " + check.implied});
  for (const std::string& name : check.unexplained) {
    rows.push_back({"not explained by the config: " + name});
  }
  for (const std::string& reason : check.unchecked) {
    rows.push_back({"not checked: " + reason});
  }
  return rows;
}

inline void print_report(const InspectReport& report, const InspectOptions& options) {
  const ConfigFile& config = report.config;
  std::string title = config.model_type.empty() ? "Model without a model_type" : config.model_type;
  if (std::string nesting = config.keys.path(""); !nesting.empty()) {
    nesting.pop_back();
    title += concat(" (under ", nesting, ")");
  }
  print_line(title);
  Table values;
  for (const ReportedValue& reported : model_values(config)) {
    if (!reported.text.empty()) values.push_back({reported.name, reported.text, reported.origin});
  }
  print_table(values, "  ");

  const std::vector<LayerKind> kinds = layer_kinds(config.arch);
  print_layers(kinds);
  print_tensors(kinds);
  print_section(concat("Cache in ", to_string(options.format)), cache_rows(report.cache, options));
  if (report.shard) {
    print_section(concat("Each of ", options.ranks, " ranks"), shard_rows(*report.shard, options));
  }
  if (report.tensors) print_section("Checkpoint", tensor_check_rows(*report.tensors));
}

}  // namespace latentkv::cli
