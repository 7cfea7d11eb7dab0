// Which heads and which positions one of several ranks holds. Index arithmetic only: the engine
// does all communication.
#pragma once

#include <algorithm>
#include <cstdint>

#include "latentkv/attention/problem.hpp"
#include "latentkv/config/attention_shape.hpp"
#include "latentkv/core/status.hpp"

namespace latentkv {
namespace detail {

inline Status check_rank(int rank, int ranks) {
  constexpr int kMaxRanks = 1 << 20;
  LATENTKV_TRY(check_range("ranks", ranks, 1, kMaxRanks));
  return check_range("rank", rank, 0, ranks - 1);
}

/// The first index of `rank`'s shard when `count` elements are split among `ranks`. The longer
/// shards come first.
constexpr int shard_start(int count, int rank, int ranks) {
  return count / ranks * rank + std::min(rank, count % ranks);
}

}  // namespace detail

/// Tensor parallelism: the query heads [first, first + count) of one rank. A rank with no heads
/// skips attention, and adds zeros to the sum of the ranks' outputs.
struct HeadShard {
  int first = 0;
  int count = 0;

  /// Counts differ by at most one, the larger ones first. Where `ranks` divides `num_heads`, these
  /// are the heads that `WeightOptions` loads for the rank.
  static Result<HeadShard> create(int rank, int ranks, int num_heads) {
    LATENTKV_TRY(detail::check_rank(rank, ranks));
    LATENTKV_TRY(detail::check_range("num_heads", num_heads, 1, kMaxHeads));
    const int start = detail::shard_start(num_heads, rank, ranks);
    return HeadShard{start, detail::shard_start(num_heads, rank + 1, ranks) - start};
  }
};

/// Context parallelism: the positions of a sequence that one rank caches. The rank keeps them in
/// increasing order and without gaps, as a shorter sequence of its own, whose positions are
/// *local*. Every position has exactly one rank, however long the sequence grows.
class ContextShard {
 public:
  /// Splits the first `length` positions into one contiguous range for each rank, with sizes that
  /// differ by at most one. The last rank also takes all later positions.
  static Result<ContextShard> contiguous(int rank, int ranks, int length) {
    LATENTKV_TRY(detail::check_rank(rank, ranks));
    LATENTKV_TRY(detail::check_range("length", length, 0, kMaxKvLength));
    const std::int64_t first = detail::shard_start(length, rank, ranks);
    if (rank == ranks - 1) return ContextShard(first, kUnbounded, kUnbounded);
    return ContextShard(first, detail::shard_start(length, rank + 1, ranks) - first, kUnbounded);
  }

  /// Blocks of `block_size` positions go to the ranks round-robin, so the load stays even as the
  /// sequence grows.
  static Result<ContextShard> interleaved(int rank, int ranks, int block_size) {
    LATENTKV_TRY(detail::check_rank(rank, ranks));
    LATENTKV_TRY(detail::check_range("block_size", block_size, 1, kMaxKvLength));
    const std::int64_t block = block_size;
    return ContextShard(block * rank, block, block * ranks);
  }

  constexpr bool holds(int position) const {
    return position >= first_ && (position - first_) % period_ < block_;
  }

  /// How many of the positions [0, length) this rank holds: its entry of `Batch::kv_lengths`. For a
  /// position that it holds, `local_length(position)` is the local position.
  constexpr int local_length(int length) const {
    const std::int64_t from_first = std::max<std::int64_t>(length - first_, 0);
    return static_cast<int>(from_first / period_ * block_ + std::min(from_first % period_, block_));
  }

  /// This rank's part of `range`, in local positions, for `MaskKind::ranges`. A causal query at
  /// position p sees `local_range({0, p + 1})`. `MaskKind::causal` would be wrong on a shard, whose
  /// last keys are not the queries' own.
  constexpr KeyRange local_range(KeyRange range) const {
    return {local_length(range.begin), local_length(range.end)};
  }

 private:
  /// Greater than every position.
  static constexpr std::int64_t kUnbounded = std::int64_t{1} << 32;

  constexpr ContextShard(std::int64_t first, std::int64_t block, std::int64_t period)
      : first_(first), block_(block), period_(period) {}

  // The rank holds `block_` positions from each of first_, first_ + period_, first_ + 2 period_...
  std::int64_t first_;
  std::int64_t block_;
  std::int64_t period_;
};

}  // namespace latentkv
