// Checks of every offset, length, page and slot. They read host memory, and do not allocate unless
// they fail.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "latentkv/attention/problem.hpp"
#include "latentkv/config/attention_shape.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/attention/check_arguments.hpp"
#include "latentkv/detail/attention/drafts.hpp"
#include "latentkv/detail/attention/sparse_indices.hpp"

namespace latentkv::detail {

template <class Index>
Status check_entry(std::string_view name, std::span<const Index> array, std::int64_t index,
                   std::int64_t low, std::int64_t high) {
  if (array[index] >= low && array[index] <= high) return {};
  return check_range(concat(name, "[", index, "]"), array[index], low, high);
}

/// Checks that entries [begin, end) of `array` lie in [low, high].
template <class Index>
Status check_entries(std::string_view name, std::span<const Index> array, std::int64_t begin,
                     std::int64_t end, std::int64_t low, std::int64_t high) {
  for (std::int64_t index = begin; index < end; ++index) {
    if (array[index] < low || array[index] > high)
      return check_entry(name, array, index, low, high);
  }
  return {};
}

inline Status check_slots(std::string_view name, std::span<const std::int64_t> slots,
                          const CacheView& cache) {
  return check_entries(name, slots, 0, std::ssize(slots), -1, cache.num_slots() - 1);
}

inline int count_queries(const Batch& batch, int sequence) {
  return batch.query_offsets[sequence + 1] - batch.query_offsets[sequence];
}

/// One past the last key that query `token` of `sequence` sees under the causal mask. 0 or less if
/// the query sees no key.
inline int causal_end(const Batch& batch, int sequence, int token) {
  const int later_queries = batch.query_offsets[sequence + 1] - 1 - token;
  return batch.kv_lengths[sequence] - later_queries;
}

/// The smallest range that covers all of `ranges`, each clamped to [0, length). {0, 0} if all are
/// empty.
inline KeyRange covering_range(std::span<const KeyRange> ranges, int length) {
  KeyRange bounds{length, 0};
  for (const KeyRange range : ranges) {
    const KeyRange visible{std::max(range.begin, 0), std::min(range.end, length)};
    if (visible.begin >= visible.end) continue;
    bounds = {std::min(bounds.begin, visible.begin), std::max(bounds.end, visible.end)};
  }
  return bounds.begin < bounds.end ? bounds : KeyRange{};
}

/// Checks that positions `keys` of a sequence have slots in the cache.
inline Status check_pages(const PageTableView& table, int sequence, KeyRange keys,
                          const CacheView& cache) {
  if (keys.begin >= keys.end) return {};
  if (table.kind() == PageTableView::Kind::contiguous) {
    if (keys.end > cache.num_slots()) {
      return invalid("sequence ", sequence, " has ", keys.end,
                     " keys, expected at most the cache's ", cache.num_slots(), " slots");
    }
    return check_entry("page_table.first_slots", table.offsets(), sequence, 0,
                       cache.num_slots() - keys.end);
  }
  if (table.kind() != PageTableView::Kind::padded) {
    const int offsets = table.kind() == PageTableView::Kind::compressed ? 2 : 1;
    LATENTKV_TRY(check_entries("page_table.offsets", table.offsets(), sequence, sequence + offsets,
                               0, std::ssize(table.pages())));
  }
  const std::int64_t entries = end_entry(table, sequence) - first_entry(table, sequence);
  const int needed = ceil_div(keys.end, cache.page_size);
  if (entries < needed) {
    return invalid("the page table gives sequence ", sequence, " ", entries, " pages, expected ",
                   needed, " for ", keys.end, " keys at page size ", cache.page_size);
  }
  const std::int64_t first = first_entry(table, sequence);
  const Status status =
      check_entries("page_table.pages", table.pages(), first + keys.begin / cache.page_size,
                    first + needed, 0, cache.num_pages - 1);
  return status.ok() ? Status() : status.with_context(concat("sequence ", sequence));
}

inline Status check_query_offsets(const Batch& batch, int max_query_tokens) {
  const std::span<const std::int32_t> offsets = batch.query_offsets;
  for (int index = 0; index <= batch.num_sequences(); ++index) {
    LATENTKV_TRY(check_entry("query_offsets", offsets, index, index == 0 ? 0 : offsets[index - 1],
                             kMaxCount));
  }
  return check_range("the query token count (the plan's max_query_tokens bounds it)",
                     offsets.back() - offsets.front(), 0, max_query_tokens);
}

inline Status check_query_views(const AttentionShape& shape, const AttentionArgs& args,
                                int tokens) {
  LATENTKV_TRY(check_view("query", args.query));
  if (shape.rope_dim() > 0) LATENTKV_TRY(check_view("query_rope", args.query_rope));
  LATENTKV_TRY(check_output("output", args.output, tokens, shape.num_heads(), shape.value_dim()));
  LATENTKV_TRY(check_optional_lse(args.lse, tokens, shape.num_heads()));
  return check_optional("sinks", args.sinks.size(), shape.num_heads());
}

inline Status check_sequence(const PlanOptions& options, const CacheView& cache,
                             const AttentionArgs& args, int sequence) {
  const Batch& batch = args.batch;
  LATENTKV_TRY(check_entry("kv_lengths", batch.kv_lengths, sequence, 0, options.max_kv_length));
  const int length = batch.kv_lengths[sequence];
  const int first_token = batch.query_offsets[sequence];
  const int queries = batch.query_offsets[sequence + 1] - first_token;
  if (queries == 0) return {};
  if (options.mask == MaskKind::tree && queries > std::min(kMaxDraftTokens, length)) {
    return invalid("sequence ", sequence, " has ", queries, " draft tokens, expected at most ",
                   kMaxDraftTokens, " and at most its kv_length of ", length);
  }
  // An engine may have freed the pages that lie before a sliding window.
  const KeyRange read = options.mask == MaskKind::ranges
                            ? covering_range(args.mask.ranges.subspan(first_token, queries), length)
                            : KeyRange{0, length};
  return check_pages(batch.page_table, sequence, read, cache);
}

/// Checks the lists of tokens [begin, end).
inline Status check_slot_lists(std::string_view slots_name, std::string_view lengths_name,
                               const SparseIndices& lists, int begin, int end,
                               const CacheView& cache) {
  LATENTKV_TRY(check_size(slots_name, lists.slots.size(), std::int64_t{end} * lists.width));
  if (!lists.lengths.empty()) {
    LATENTKV_TRY(check_size(lengths_name, lists.lengths.size(), end));
    LATENTKV_TRY(check_entries(lengths_name, lists.lengths, begin, end, 0, lists.width));
  }
  for (int token = begin; token < end; ++token) {
    const std::int64_t first = std::int64_t{token} * lists.width;
    LATENTKV_TRY(check_entries(slots_name, lists.slots, first, first + lists.length(token), -1,
                               cache.num_slots() - 1));
  }
  return {};
}

/// The query offsets have been checked.
inline Status check_mask_and_pages(const PlanOptions& options, const CacheView& cache,
                                   const AttentionArgs& args) {
  const Batch& batch = args.batch;
  const int begin = batch.query_offsets.front();
  const int end = batch.query_offsets.back();
  const MaskData& mask = args.mask;
  if (options.mask == MaskKind::sparse) {
    LATENTKV_TRY(check_slot_lists("mask.sparse_slots", "mask.sparse_lengths",
                                  SparseIndices::first(args), begin, end, cache));
    if (!args.extra) return {};
    return check_slot_lists("extra.slots", "extra.lengths", SparseIndices::extra(args), begin, end,
                            args.extra->cache);
  }
  if (options.mask == MaskKind::ranges) {
    LATENTKV_TRY(check_size("mask.ranges", mask.ranges.size(), end));
  }
  if (options.mask == MaskKind::tree) LATENTKV_TRY(check_size("mask.tree", mask.tree.size(), end));
  if (accepts_draft_mask(options.mask))
    LATENTKV_TRY(check_optional("mask.drafts", mask.drafts.size(), end));
  for (int sequence = 0; sequence < batch.num_sequences(); ++sequence) {
    LATENTKV_TRY(check_sequence(options, cache, args, sequence));
  }
  return {};
}

/// Makes the checks that remain after `check_cache` and `check_batch_sizes`, which must have
/// passed.
inline Status check_indices(const AttentionShape& shape, const PlanOptions& options,
                            const CacheView& cache, const AttentionArgs& args) {
  const Batch& batch = args.batch;
  if (batch.num_sequences() == 0) return {};
  LATENTKV_TRY(check_query_offsets(batch, options.max_query_tokens));
  const int begin = batch.query_offsets.front();
  const int end = batch.query_offsets.back();
  if (begin == end) return {};
  LATENTKV_TRY(check_query_views(shape, args, end - begin));
  return check_mask_and_pages(options, cache, args);
}

}  // namespace latentkv::detail
