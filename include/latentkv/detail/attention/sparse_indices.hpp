// The one or two lists of slots that each query of a sparse call has, for host code.
#pragma once

#include <cstdint>
#include <span>

#include "latentkv/attention/problem.hpp"

namespace latentkv::detail {

/// The lists of all tokens in one cache.
struct SparseIndices {
  std::span<const std::int32_t> slots;
  int width = 0;
  std::span<const std::int32_t> lengths;

  static SparseIndices first(const AttentionArgs& args) {
    return {args.mask.sparse_slots, args.mask.sparse_width, args.mask.sparse_lengths};
  }

  /// Of width 0 if the call has no extra cache.
  static SparseIndices extra(const AttentionArgs& args) {
    return args.extra ? SparseIndices{args.extra->slots, args.extra->width, args.extra->lengths}
                      : SparseIndices{};
  }

  int length(int token) const { return lengths.empty() ? width : lengths[token]; }

  std::span<const std::int32_t> of(int token) const {
    return slots.subspan(std::int64_t{token} * width, length(token));
  }

  /// The lists from `token` on.
  SparseIndices from(int token) const {
    return {slots.subspan(std::int64_t{token} * width), width,
            lengths.empty() ? lengths : lengths.subspan(token)};
  }

  MaskData as_mask() const {
    MaskData mask;
    mask.sparse_slots = slots;
    mask.sparse_width = width;
    mask.sparse_lengths = lengths;
    return mask;
  }
};

}  // namespace latentkv::detail
