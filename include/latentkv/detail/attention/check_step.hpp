// Checks that a layer's index arrays agree with each other. They read host memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>

#include "latentkv/attention/layer_args.hpp"
#include "latentkv/detail/attention/check_indices.hpp"
#include "latentkv/detail/cache/checked_slot.hpp"

namespace latentkv::detail {

inline Status check_ticket(const StepTicket& ticket) {
  if (ticket.open_step == nullptr || *ticket.open_step == ticket.step) return {};
  return invalid("these are the arguments of a step that has ended: a later step began, it was ",
                 "abandoned, or pages that it uses were given to another sequence");
}

inline Status check_total_kv_length(const Batch& batch) {
  if (batch.max_total_kv_length == 0) return {};
  const std::int64_t total =
      std::accumulate(batch.kv_lengths.begin(), batch.kv_lengths.end(), std::int64_t{0});
  return check_range("the sum of kv_lengths (max_total_kv_length bounds it)", total, 0,
                     batch.max_total_kv_length);
}

/// Under a causal or tree mask, a sequence's queries are its last keys, so they must be cached
/// where its pages have those keys. A sequence that caches nothing may be padding.
inline Status check_slots_match_pages(const CacheView& cache, const LayerArgs& args, int sequence) {
  const Batch& batch = args.batch;
  const int queries = count_queries(batch, sequence);
  const int length = batch.kv_lengths[sequence];
  const std::span<const std::int64_t> slots =
      args.slots.subspan(batch.query_offsets[sequence], queries);
  if (std::count(slots.begin(), slots.end(), -1) == queries) return {};
  if (length < queries) {
    return invalid("kv_lengths[", sequence, "] is ", length, ", expected at least the sequence's ",
                   queries, " new tokens; was the batch taken before the append?");
  }
  for (int query = 0; query < queries; ++query) {
    const int token = batch.query_offsets[sequence] + query;
    const int position = length - queries + query;
    const std::int64_t slot = checked_slot(batch.page_table, cache, sequence, position);
    if (args.slots[token] == -1 || args.slots[token] == slot) continue;
    return invalid("slots[", token, "] is ", args.slots[token], ", but the page table has key ",
                   position, " of sequence ", sequence, " at slot ", slot);
  }
  return {};
}

/// `scratch` has room for the slots.
inline Status check_distinct_slots(std::span<const std::int64_t> slots, std::int64_t* scratch) {
  std::int64_t* const end = std::remove_copy(slots.begin(), slots.end(), scratch, -1);
  std::sort(scratch, end);
  const std::int64_t* const repeated = std::adjacent_find(scratch, end);
  return repeated == end ? Status() : invalid("slots has ", *repeated, " more than once");
}

/// A token must see itself, and no token beyond its sequence.
/// It is number `token` of the step, and number `index` of its sequence's `count` new tokens.
inline Status check_draft_bits(std::uint64_t bits, std::size_t token, int index, int count) {
  if (((bits >> index) & 1U) != 0 && (bits & ~low_bits_mask(count)) == 0) return {};
  return invalid("drafts[", token, "] is ", bits, ", expected its own bit, ", index,
                 ", and none from ", count, " on");
}

/// The sizes of all arrays have been checked. `scratch` has room for the step's slots.
inline Status check_step_consistency(MaskKind mask, const CacheView& cache, const LayerArgs& args,
                                     std::int64_t* scratch) {
  const Batch& batch = args.batch;
  for (int sequence = 0; sequence < batch.num_sequences(); ++sequence) {
    if (mask == MaskKind::causal || mask == MaskKind::tree) {
      LATENTKV_TRY(check_slots_match_pages(cache, args, sequence));
    }
    if (mask != MaskKind::causal || !has_drafts(mask, args.mask, batch, sequence)) continue;
    const int count = count_queries(batch, sequence);
    for (int index = 0; index < count; ++index) {
      const std::size_t token = batch.query_offsets[sequence] + index;
      LATENTKV_TRY(check_draft_bits(args.mask.drafts[token], token, index, count));
    }
  }
  return check_distinct_slots(args.slots.first(batch.query_offsets.back()), scratch);
}

}  // namespace latentkv::detail
