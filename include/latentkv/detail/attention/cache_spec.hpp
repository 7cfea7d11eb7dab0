// Decides which arrays a PagedCache has, and how many pages.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "latentkv/attention/cache_options.hpp"
#include "latentkv/cache/compressed_layouts.hpp"
#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/detail/attention/check_arguments.hpp"
#include "latentkv/detail/cache/sequence_table.hpp"

namespace latentkv::detail {

/// The rows of one kind that one module caches.
struct CacheTensorSpec {
  std::string name;  ///< Such as "3.entries".
  RowLayout layout;
  std::size_t group;
  int tokens_per_row;
  /// The order of the rotated columns; absent if the cache was not told.
  std::optional<RopeLayout> rope_layout;
};

/// Which arrays a module uses.
struct ModuleArrays {
  std::size_t rows = 0;
  std::optional<std::size_t> index_keys;
  std::optional<std::size_t> entries;
  std::optional<std::size_t> state;
};

class CacheSpec {
 public:
  std::vector<PageGroupSpec> groups = {{}};
  std::vector<CacheTensorSpec> arrays;
  std::vector<ModuleArrays> modules;

  static Result<CacheSpec> create(const ModelArchConfig& config, const CacheOptions& options) {
    LATENTKV_TRY(check_options(options));
    CacheSpec plan;
    std::int64_t page_tokens = options.page_size;
    for (const AttentionConfig& module : config.attentions()) {
      page_tokens =
          std::lcm(page_tokens, std::int64_t{std::max(module.fields().compress_ratio, 1)});
      LATENTKV_TRY(check_range("the least common multiple of page_size and compress_ratios",
                               page_tokens, 1, kMaxKvLength));
    }
    plan.groups[0].page_size = static_cast<int>(page_tokens);
    for (const AttentionConfig& module : config.attentions()) {
      LATENTKV_TRY(plan.add_module(module, options));
    }
    LATENTKV_TRY(plan.count_pages(options));
    return plan;
  }

  static Result<CacheSpec> create(const AttentionShape& shape, int num_layers,
                                  const CacheOptions& options) {
    LATENTKV_TRY(check_range("num_layers", num_layers, 1, kMaxLayers));
    LATENTKV_ASSIGN(const RowLayout layout, RowLayout::create(shape, options.cache_format));
    LATENTKV_TRY(check_options(options));
    CacheSpec plan;
    plan.groups[0].page_size = options.page_size;
    for (int layer = 0; layer < num_layers; ++layer) {
      const std::size_t rows = plan.add_array("rows", layout, 0, 1, options.rope_layout);
      plan.modules.push_back({.rows = rows});
    }
    LATENTKV_TRY(plan.count_pages(options));
    return plan;
  }

  /// The bytes of one page of a group, in all its arrays. Saturates at 2^62.
  std::int64_t page_bytes(std::size_t group) const {
    constexpr std::int64_t kMaxBytes = std::int64_t{1} << 62;
    std::int64_t bytes = 0;
    for (const CacheTensorSpec& array : arrays) {
      if (array.group != group) continue;
      const auto own = checked_product({rows_per_page(array), array.layout.row_bytes()});
      bytes += std::min(own.value_or(kMaxBytes), kMaxBytes - bytes);
    }
    return bytes;
  }

  int rows_per_page(const CacheTensorSpec& array) const {
    return groups[array.group].page_size / array.tokens_per_row;
  }

 private:
  /// A token's state is large, and few tokens have one.
  static constexpr int kStatePageSize = 4;

  static Status check_options(const CacheOptions& options) {
    LATENTKV_TRY(check_fp8_scale("fp8_scale", options.fp8_scale));
    LATENTKV_TRY(check_range("page_size", options.page_size, 1, kMaxKvLength));
    LATENTKV_TRY(check_range("max_sequences", options.max_sequences, 1, kMaxKvLength));
    LATENTKV_TRY(check_range("max_step_tokens", options.max_step_tokens, 1, kMaxKvLength));
    LATENTKV_TRY(check_range("max_rollback", options.max_rollback, 0, kMaxKvLength));
    if (std::min(options.budget_bytes, options.max_tokens) >= 0 &&
        std::max(options.budget_bytes, options.max_tokens) > 0) {
      return {};
    }
    return invalid("budget_bytes is ", options.budget_bytes, " and max_tokens is ",
                   options.max_tokens, ", expected one or both to be positive");
  }

  std::size_t add_array(const char* kind, const RowLayout& layout, std::size_t group,
                        int tokens_per_row, std::optional<RopeLayout> rope_layout) {
    arrays.push_back(
        {concat(modules.size(), ".", kind), layout, group, tokens_per_row, rope_layout});
    return arrays.size() - 1;
  }

  /// Modules with the same lookback share a group.
  std::size_t group_for(const PageGroupSpec& spec) {
    for (std::size_t group = 1; group < groups.size(); ++group) {
      if (groups[group].lookback == spec.lookback &&
          groups[group].snapshot_interval == spec.snapshot_interval) {
        return group;
      }
    }
    groups.push_back(spec);
    return groups.size() - 1;
  }

  Status add_module(const AttentionConfig& module, const CacheOptions& options) {
    const AttentionFields& fields = module.fields();
    const std::size_t distance = fields.cache_source_distance;
    if ((fields.shares_cache && distance == 0) || fields.compressor.source_distance > 0) {
      return unsupported("attention module ", modules.size(), " has a shared cache or shared ",
                         "entries (DeepSeek-V4.1), which a paged cache does not hold");
    }
    const CacheFormats formats{options.cache_format, options.entry_format, options.index_format};
    // An indexer's keys lie on the pages of the rows that it selects.
    const bool trims = fields.sliding_window > 0 &&
                       (fields.dims.shared_row || (options.trim_windows && !fields.indexer));
    ModuleArrays own;
    if (distance > 0) {
      own.rows = modules[modules.size() - distance].rows;
    } else {
      LATENTKV_ASSIGN(const RowLayout layout, RowLayout::create(module.shape(), formats.rows));
      const std::size_t group =
          trims ? group_for({0, options.page_size, Lookback::of_window(fields.sliding_window)}) : 0;
      own.rows =
          add_array("rows", layout, group, 1, options.rope_layout.value_or(fields.rope.layout));
    }
    if (fields.compress_ratio > 0) {
      LATENTKV_TRY(add_compressed(module, formats, own));
    } else if (fields.indexer && !fields.indexer->shared) {
      LATENTKV_ASSIGN(const RowLayout layout,
                      index_layout(*fields.indexer, formats.of_index_keys()));
      own.index_keys = add_array("index_keys", layout, 0, 1, fields.indexer->rope_layout);
    }
    modules.push_back(own);
    return {};
  }

  Status add_compressed(const AttentionConfig& module, const CacheFormats& formats,
                        ModuleArrays& own) {
    const AttentionFields& fields = module.fields();
    LATENTKV_ASSIGN(const CompressedLayouts layouts, CompressedLayouts::create(module, formats));
    own.entries =
        add_array("entries", *layouts.entries, 0, fields.compress_ratio, fields.rope.layout);
    if (layouts.index_keys) {
      own.index_keys = add_array("index_keys", *layouts.index_keys, 0, fields.compress_ratio,
                                 fields.indexer->rope_layout);
    }
    if (!layouts.state) return {};
    const int period = groups[0].page_size;
    const std::size_t group =
        group_for({0, std::gcd(period, kStatePageSize), Lookback::of_state(fields), period});
    own.state = add_array("state", *layouts.state, group, 1, RopeLayout::none);
    return {};
  }

  /// The most pages that the sequences' windows have at once, during a step.
  std::int64_t window_pages(const PageGroupSpec& group, const CacheOptions& options) const {
    const std::int64_t size = group.page_size;
    const std::int64_t sequences = options.max_sequences;
    const std::int64_t kept_tokens =
        std::int64_t{group.lookback.tokens} + group.lookback.period - 1 + options.max_rollback;
    const std::int64_t kept = sequences * (ceil_div(kept_tokens, size) + 1);
    std::int64_t added = options.max_step_tokens / size + sequences;
    if (group.snapshot_interval > 0) {
      const std::int64_t snapshots = options.max_step_tokens / group.snapshot_interval + sequences;
      added =
          std::min(added, kept + snapshots * ceil_div<std::int64_t>(group.lookback.tokens, size));
    }
    // A short cache needs no more than all its tokens, for each of the sequences that may share
    // them.
    const std::int64_t entry_pages =
        ceil_div<std::int64_t>(options.max_tokens, groups[0].page_size);
    const auto all = checked_product({entry_pages, groups[0].page_size / size, sequences});
    return options.max_tokens > 0 && all ? std::min(kept + added, *all) : kept + added;
  }

  /// The windows come out of the budget first.
  Status count_pages(const CacheOptions& options) {
    std::int64_t window_bytes = 0;
    for (std::size_t group = 1; group < groups.size(); ++group) {
      LATENTKV_TRY(set_pages(group, window_pages(groups[group], options), window_bytes));
    }
    const std::int64_t bytes = page_bytes(0);
    const int page_size = groups[0].page_size;
    std::int64_t pages = ceil_div(options.max_tokens, page_size);
    if (options.budget_bytes > 0) {
      const std::int64_t left = options.budget_bytes - window_bytes;
      if (left < bytes) {
        return invalid("budget_bytes is ", options.budget_bytes,
                       ", expected at least one page: ", page_size, " tokens of ",
                       bytes / page_size, " bytes",
                       window_bytes == 0
                           ? ""
                           : concat(", beside ", window_bytes,
                                    " bytes for the windows of max_sequences and max_step_tokens"));
      }
      const std::int64_t within_budget = bytes == 0 ? kMaxIndex : left / bytes;
      pages = options.max_tokens == 0 ? within_budget : std::min(pages, within_budget);
    }
    return set_pages(0, pages, window_bytes);
  }

  Status set_pages(std::size_t group, std::int64_t pages, std::int64_t& total_bytes) {
    LATENTKV_TRY(
        check_range(group == 0 ? "num_pages" : "the number of window pages", pages, 1, kMaxIndex));
    const std::optional<std::int64_t> bytes = checked_product({pages, page_bytes(group), 2});
    if (!bytes || total_bytes >= std::int64_t{1} << 62) {
      return invalid(pages, " pages of ", page_bytes(group), " bytes exceed 2^62 bytes");
    }
    groups[group].num_pages = static_cast<int>(pages);
    total_bytes += *bytes / 2;
    return {};
  }
};

}  // namespace latentkv::detail
