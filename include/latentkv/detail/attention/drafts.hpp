// What a query sees under a causal mask with draft bits, for the host and for GPUs.
#pragma once

#include <cstdint>

#include "latentkv/attention/problem.hpp"

namespace latentkv::detail {

/// Bits [0, count) for any count.
constexpr std::uint64_t low_bits_mask(std::int64_t count) {
  if (count <= 0) return 0;
  return count >= kMaxDraftTokens ? ~std::uint64_t{0} : (std::uint64_t{1} << count) - 1;
}

/// Device code has no std::popcount.
constexpr int popcount64(std::uint64_t bits) {
  int count = 0;
  for (; bits != 0; bits &= bits - 1) {
    ++count;
  }
  return count;
}

constexpr bool accepts_draft_mask(MaskKind mask) {
  return mask == MaskKind::causal || mask == MaskKind::ranges;
}

/// Whether `data.drafts` applies to the sequence.
constexpr bool has_drafts(MaskKind mask, const MaskData& data, const Batch& batch, int sequence) {
  return accepts_draft_mask(mask) && !data.drafts.empty() &&
         batch.query_offsets[sequence + 1] - batch.query_offsets[sequence] <= kMaxDraftTokens;
}

/// Keys [0, prefix), and key prefix + j for each bit j of `drafts`. A key's position id counts the
/// visible keys before it, which in a tree is the position that it would have if accepted.
struct VisibleKeys {
  int prefix = 0;
  std::uint64_t drafts = 0;

  constexpr int count() const { return prefix + popcount64(drafts); }
  /// One past the last key.
  constexpr int end() const { return count() == 0 ? 0 : key(count() - 1) + 1; }

  constexpr bool contains(int key) const {
    return key < prefix ||
           (drafts & ~low_bits_mask(key - prefix) & low_bits_mask(key - prefix + 1)) != 0;
  }

  constexpr int position_id(int key) const {
    return key < prefix ? key : prefix + popcount64(drafts & low_bits_mask(key - prefix));
  }

  /// `position_id` is below `count()`, unless there are no drafts.
  constexpr int key(int position_id) const {
    if (position_id < prefix || drafts == 0) return position_id;
    std::uint64_t later = drafts;
    for (int skipped = prefix; skipped < position_id; ++skipped) {
      later &= later - 1;
    }
    return prefix + popcount64(~later & (later - 1));
  }
};

}  // namespace latentkv::detail
