// The data that `latentkv inspect` collects, before it is printed as text or JSON.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "inspect_tensors.hpp"
#include "latentkv/cache/footprint.hpp"
#include "latentkv/io/checkpoint.hpp"
#include "latentkv/io/config_file.hpp"
#include "latentkv/layer/runnable.hpp"

namespace latentkv::cli {

struct InspectOptions {
  std::string path;
  std::vector<std::string> overrides;
  bool json = false;
  int ranks = 0;  ///< 0 if not requested, as for `context` and `memory_bytes`.
  CacheFormat format = CacheFormat::bf16;
  std::int64_t context = 0;
  std::int64_t memory_bytes = 0;
};

/// Every figure is absent if the size cannot be derived.
struct CacheReport {
  std::string unknown_because;
  std::optional<std::int64_t> per_token;
  std::optional<std::int64_t> indexer_per_token;
  std::optional<std::int64_t> per_token_beyond_windows;
  std::optional<std::int64_t> fixed;
  std::optional<std::int64_t> expanded_per_token;
  std::optional<std::int64_t> at_context;
  std::optional<std::int64_t> tokens_that_fit;  ///< Also absent if any number of tokens fits.
  std::vector<std::pair<CacheFormat, std::optional<std::int64_t>>> per_token_by_format;
};

struct ShardReport {
  ModelArchConfig model;
  std::optional<int> num_heads;  ///< Both head counts are absent if layers differ.
  std::optional<int> num_kv_heads;
  CacheReport cache;
};

struct InspectReport {
  ConfigFile config;
  CacheReport cache;
  std::optional<ShardReport> shard;
  std::optional<TensorCheck> tensors;
};

/// The extra bytes per token if every head's key and value were cached, as an engine that
/// does not absorb `kv_b_proj` caches them.
inline std::optional<std::int64_t> expansion_bytes(const ModelArchConfig& model,
                                                   CacheFormat format) {
  // An MLA-only format cannot hold expanded heads, so those are counted in fp8.
  const CacheFormat expanded_format = detail::is_mla_only(format) ? CacheFormat::fp8 : format;
  std::int64_t extra = 0;
  for (const AttentionConfig& attention : model.attentions()) {
    if (attention.kind() != AttentionKind::mla) return std::nullopt;
    const AttentionDims& dims = attention.dims();
    const Result<AttentionShape> heads = AttentionShape::grouped(
        dims.num_heads, dims.num_heads, dims.qk_head_dim(), dims.value_dim(), 1);
    if (!heads.ok()) return std::nullopt;
    const Result<RowLayout> expanded = RowLayout::create(*heads, expanded_format);
    const Result<RowLayout> latent = RowLayout::create(attention.shape(), format);
    if (!expanded.ok() || !latent.ok()) return std::nullopt;
    // A module that shares a latent still expands it with its own kv_b_proj.
    extra += expanded->row_bytes() - (attention.fields().shares_cache ? 0 : latent->row_bytes());
  }
  return extra;
}

inline Result<CacheReport> report_cache(const ModelArchConfig& model,
                                        const InspectOptions& options) {
  CacheReport report;
  for (const AttentionConfig& attention : model.attentions()) {
    report.unknown_because = attention.fields().unknown_cache_size;
    if (!report.unknown_because.empty()) return report;
  }
  LATENTKV_ASSIGN(const CacheFootprint footprint, CacheFootprint::create(model, options.format));
  report.per_token = footprint.bytes_per_token();
  report.indexer_per_token = footprint.indexer_bytes_per_token();
  report.per_token_beyond_windows = footprint.bytes_per_token_beyond_windows();
  report.fixed = footprint.fixed_bytes();
  if (const std::optional<std::int64_t> extra = expansion_bytes(model, options.format)) {
    report.expanded_per_token = footprint.bytes_per_token() + *extra;
  }
  if (options.context > 0) {
    report.at_context = footprint.bytes(options.context);
    if (!report.at_context) {
      return invalid("--context is ", options.context, ", whose cache size overflows 63 bits");
    }
  }
  if (options.memory_bytes > 0) {
    report.tokens_that_fit = footprint.tokens_that_fit(options.memory_bytes);
  }
  for (const CacheFormat format : kCacheFormats) {
    const Result<CacheFootprint> other = CacheFootprint::create(model, format);
    auto& entry = report.per_token_by_format.emplace_back(format, std::nullopt);
    if (other.ok()) entry.second = other->bytes_per_token();
  }
  return report;
}

inline Result<ShardReport> report_shard(const ModelArchConfig& whole,
                                        const InspectOptions& options) {
  LATENTKV_ASSIGN(const ModelArchConfig model, whole.shard(options.ranks));
  LATENTKV_ASSIGN(CacheReport cache, report_cache(model, options));
  return ShardReport{
      model,
      detail::common_value(model, [](const AttentionConfig& one) { return one.dims().num_heads; }),
      detail::common_value(model,
                           [](const AttentionConfig& one) { return one.dims().num_kv_heads(); }),
      std::move(cache)};
}

/// Returns nothing unless `path` is a folder.
inline std::optional<TensorCheck> check_folder(const ConfigFile& config, const std::string& path) {
  std::error_code error;
  if (!std::filesystem::is_directory(path, error)) return std::nullopt;
  const Result<Checkpoint> checkpoint = Checkpoint::open(path);
  if (checkpoint.ok()) return TensorChecker::run(config, *checkpoint);
  // Weights that were never downloaded are not an error.
  const Status& status = checkpoint.status();
  if (status.code() == StatusCode::not_found) return TensorCheck{.unchecked = {status.message()}};
  return TensorCheck{.problems = {status.message()}};
}

inline Result<InspectReport> make_report(const InspectOptions& options) {
  LATENTKV_ASSIGN(ConfigFile config, load_config(options.path, options.overrides));
  LATENTKV_ASSIGN(CacheReport cache, report_cache(config.arch, options));
  InspectReport report{std::move(config), std::move(cache)};
  if (options.ranks > 0) {
    LATENTKV_ASSIGN(report.shard, report_shard(report.config.arch, options));
  }
  report.tensors = check_folder(report.config, options.path);
  return report;
}

}  // namespace latentkv::cli
