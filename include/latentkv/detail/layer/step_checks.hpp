// Every check of a layer's step. All are made before the step's first write.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/cache/compressed_layouts.hpp"
#include "latentkv/cache/index_layout.hpp"
#include "latentkv/detail/cache/lookback.hpp"
#include "latentkv/detail/layer/attention_checks.hpp"

namespace latentkv::detail {

/// The entries of `LayerArgs::selection` for each token; 0 without an indexer.
inline int selection_width(const AttentionFields& fields, const PlanOptions& options) {
  if (!fields.indexer) return 0;
  return fields.compress_ratio > 0 ? TopKShape::over_entries(*fields.indexer, options).width
                                   : TopKShape::of(*fields.indexer, options).width;
}

/// Holds references to its constructor's arguments. Both kinds of check return the token count.
class StepChecks {
 public:
  /// `options` are the layer's, and `layout` is what `cache` must have.
  StepChecks(const AttentionConfig& config, const PlanOptions& options, const RowLayout& layout,
             const CacheView& cache, const LayerArgs& args)
      : config_(config),
        fields_(config.fields()),
        options_(options),
        layout_(layout),
        cache_(cache),
        args_(args) {}

  /// Checks every size and index of a step whose index arrays are in host memory. `sorted_slots`
  /// [tokens] is scratch.
  Result<int> on_host(std::int64_t* sorted_slots) const {
    LATENTKV_TRY(check_batch());
    const Batch& batch = args_.batch;
    if (batch.num_sequences() == 0) return 0;
    LATENTKV_TRY(check_range("query_offsets[0]", batch.query_offsets[0], 0, 0));
    LATENTKV_TRY(check_query_offsets(batch, options_.max_query_tokens));
    LATENTKV_TRY(check_entries("kv_lengths", batch.kv_lengths, 0, std::ssize(batch.kv_lengths), 0,
                               options_.max_kv_length));
    const int tokens = batch.query_offsets.back();
    LATENTKV_TRY(check_sizes(tokens));
    if (tokens > 0) LATENTKV_TRY(check_indices(tokens, sorted_slots));
    return tokens;
  }

  /// Checks every size and address of a step on `device`, and reads no array.
  Result<int> on_device(const DeviceLayerBackend& device, std::span<std::byte> workspace) const {
    LATENTKV_TRY(check_batch());
    if (args_.batch.num_sequences() == 0) return 0;
    LATENTKV_TRY(check_range("the size of positions (the plan's max_query_tokens bounds it)",
                             std::ssize(args_.positions), 0, options_.max_query_tokens));
    const int tokens = static_cast<int>(args_.positions.size());
    LATENTKV_TRY(check_sizes(tokens));
    if (tokens > 0) LATENTKV_TRY(check_on_device(device, workspace, tokens));
    return tokens;
  }

 private:
  bool has_own_indexer() const { return fields_.indexer && !fields_.indexer->shared; }
  bool has_compressed_kv() const { return fields_.compress_ratio > 0; }

  Status check_batch() const {
    LATENTKV_TRY(check_ticket(args_.ticket));
    return check_batch_sizes(options_, {.batch = args_.batch, .mask = args_.mask});
  }

  Status check_sizes(int tokens) const {
    LATENTKV_TRY(check_size("positions", args_.positions.size(), tokens));
    LATENTKV_TRY(
        check_optional("prompt_lengths", args_.prompt_lengths.size(), args_.batch.num_sequences()));
    LATENTKV_TRY(check_size("slots", args_.slots.size(), tokens));
    LATENTKV_TRY(check_cache(cache_));
    LATENTKV_TRY(check_drafts(tokens));
    if (tokens == 0) return {};
    LATENTKV_TRY(check_view("input", args_.input));
    LATENTKV_TRY(check_output("output", args_.output, tokens, 1, fields_.dims.hidden_size));
    LATENTKV_TRY(check_layout("cache.layout", cache_.layout, layout_));
    if (has_own_indexer() || fields_.dims.shared_row) LATENTKV_TRY(check_listed_slots(cache_));
    if (has_compressed_kv()) LATENTKV_TRY(check_compressed_sizes());
    return fields_.indexer ? check_indexer_sizes(tokens) : Status();
  }

  Status check_drafts(int tokens) const {
    if (args_.mask.drafts.empty()) return {};
    if (!accepts_draft_mask(options_.mask)) {
      return invalid("mask.drafts is given, but the layer's mask is ", to_string(options_.mask));
    }
    if (fields_.dims.shared_row || (fields_.indexer && fields_.indexer->pool_size > 0)) {
      return unsupported("mask.drafts is given, but DeepSeek-V4's layers and indexers that pool ",
                         "their keys take only chains of draft tokens, which need no mask");
    }
    return check_size("mask.drafts", args_.mask.drafts.size(), tokens);
  }

  /// The lists of slots that a layer makes are 32-bit.
  static Status check_listed_slots(const CacheView& cache) {
    return check_range("the slot count of a sparse cache", cache.num_slots(), 1, kMaxCount);
  }

  Status check_paged_rows(const CacheView& cache, const PageTableView& table) const {
    LATENTKV_TRY(check_cache(cache));
    LATENTKV_TRY(check_listed_slots(cache));
    return check_page_table_size(table, args_.batch.num_sequences());
  }

  Status check_compressed_sizes() const {
    if (!args_.compressed) {
      return invalid("compressed is absent, but the module compresses its KV");
    }
    const CompressedCache& compressed = *args_.compressed;
    CacheFormats formats{.rows = options_.extra_cache_format.value_or(options_.cache_format)};
    LATENTKV_ASSIGN(const RowLayout entries, RowLayout::create(config_.shape(), formats.rows));
    LATENTKV_TRY(check_layout("compressed.entries.layout", compressed.entries.layout, entries));
    if (args_.index_cache) formats.index_keys = args_.index_cache->layout.format();
    LATENTKV_ASSIGN(const CompressedLayouts layouts, CompressedLayouts::create(config_, formats));
    LATENTKV_TRY(check_layout("compressed.state.layout", compressed.state.layout, *layouts.state));
    if (fields_.indexer) LATENTKV_TRY(check_index_cache(*layouts.index_keys, compressed.entries));
    if (compressed.entries.fp8_scale != cache_.fp8_scale) {
      return invalid("compressed.entries.fp8_scale is ", compressed.entries.fp8_scale,
                     ", expected the window's ", cache_.fp8_scale);
    }
    LATENTKV_TRY(
        check_paged_rows(compressed.entries, compressed.entry_table).with_context("entries"));
    return check_paged_rows(compressed.state, compressed.state_table).with_context("state");
  }

  Status check_indexer_sizes(int tokens) const {
    if (!has_own_indexer() || !args_.selection.empty()) {
      LATENTKV_TRY(check_size("selection", args_.selection.size(),
                              std::int64_t{tokens} * selection_width(fields_, options_)));
    }
    if (!has_own_indexer() || has_compressed_kv()) return {};
    const CacheFormat format =
        args_.index_cache ? args_.index_cache->layout.format() : CacheFormat::f32;
    LATENTKV_ASSIGN(const RowLayout layout, index_layout(*fields_.indexer, format));
    return check_index_cache(layout, cache_);
  }

  /// An indexer's keys lie on the same pages as the `rows` that it selects.
  Status check_index_cache(const RowLayout& layout, const CacheView& rows) const {
    if (!args_.index_cache) return invalid("index_cache is absent, but the module has an indexer");
    const CacheView& keys = *args_.index_cache;
    LATENTKV_TRY(check_layout("index_cache.layout", keys.layout, layout));
    LATENTKV_TRY(check_cache(keys).with_context("index_cache"));
    LATENTKV_TRY(
        check_range("index_cache.page_size", keys.page_size, rows.page_size, rows.page_size));
    return check_range("index_cache.num_pages", keys.num_pages, rows.num_pages, kMaxCount);
  }

  Status check_on_device(const DeviceLayerBackend& device, std::span<std::byte> workspace,
                         int tokens) const {
    LATENTKV_TRY(check_addresses(device, {{"workspace", workspace},
                                          {"input", args_.input.data},
                                          {"output", args_.output.data},
                                          {"positions", args_.positions},
                                          {"slots", args_.slots},
                                          {"prompt_lengths", args_.prompt_lengths},
                                          {"selection", args_.selection}}));
    LATENTKV_TRY(
        check_device_batch(device, options_.mask, cache_, args_.batch, args_.mask, tokens));
    if (has_own_indexer()) {
      LATENTKV_TRY(
          check_cache_addresses(device, *args_.index_cache, {}).with_context("index_cache"));
    }
    if (!has_compressed_kv()) return {};
    const CompressedCache& compressed = *args_.compressed;
    LATENTKV_TRY(check_cache_addresses(device, compressed.entries, compressed.entry_table)
                     .with_context("entries"));
    return check_cache_addresses(device, compressed.state, compressed.state_table)
        .with_context("state");
  }

  Status check_indices(int tokens, std::int64_t* sorted_slots) const {
    LATENTKV_TRY(check_entries("positions", args_.positions, 0, tokens, 0, kMaxCount));
    LATENTKV_TRY(check_slots("slots", args_.slots.first(tokens), cache_));
    LATENTKV_TRY(check_total_kv_length(args_.batch));
    if (fields_.sliding_window > 0) {
      LATENTKV_TRY(check_window_and_compressed_pages());
    } else {
      LATENTKV_TRY(
          check_mask_and_pages(options_, cache_, {.batch = args_.batch, .mask = args_.mask}));
    }
    if (fields_.indexer && fields_.indexer->shared) {
      const SparseIndices lists{args_.selection, selection_width(fields_, options_)};
      LATENTKV_TRY(check_slot_lists("selection", "", lists, 0, tokens, cache_));
    }
    return check_step_consistency(options_.mask, cache_, args_, sorted_slots);
  }

  /// Checks only the pages that the step reads, as an engine may have freed the others.
  Status check_window_and_compressed_pages() const {
    const Batch& batch = args_.batch;
    const Lookback window = Lookback::of_window(fields_.sliding_window);
    for (int sequence = 0; sequence < batch.num_sequences(); ++sequence) {
      const int length = batch.kv_lengths[sequence];
      const int cached = std::max(length - count_queries(batch, sequence), 0);
      if (cached == length) continue;
      LATENTKV_TRY(
          check_pages(batch.page_table, sequence, {window.first_read(cached), length}, cache_));
      if (has_compressed_kv()) LATENTKV_TRY(check_compressed_pages(sequence, cached, length));
    }
    return {};
  }

  Status check_compressed_pages(int sequence, int cached, int length) const {
    const CompressedCache& compressed = *args_.compressed;
    LATENTKV_TRY(check_pages(compressed.entry_table, sequence, {0, length / fields_.compress_ratio},
                             compressed.entries)
                     .with_context("entries"));
    const Lookback state = Lookback::of_state(fields_);
    for (const int end : {cached, length}) {
      LATENTKV_TRY(check_pages(compressed.state_table, sequence, {state.first_read(end), end},
                               compressed.state)
                       .with_context("state"));
    }
    return {};
  }

  const AttentionConfig& config_;
  const AttentionFields& fields_;
  const PlanOptions& options_;
  const RowLayout& layout_;
  const CacheView& cache_;
  const LayerArgs& args_;
};

}  // namespace latentkv::detail
