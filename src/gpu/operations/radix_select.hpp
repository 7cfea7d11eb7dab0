// The exact top k of a list of scored candidates, by one block.
#pragma once

#include <bit>
#include <cstdint>

#include "gpu/operations/collectives.hpp"

namespace latentkv::detail::gpu {

struct RadixEntry {
  std::uint32_t radix_key;  ///< The score as an integer that sorts the same way.
  std::int32_t index;
};

/// NaN sorts with -infinity. A score is a sum that starts at +0, so it is never -0. No score
/// has the key 0, which pads lists.
constexpr std::uint32_t radix_key_of(float score) {
  constexpr std::uint32_t kSign = 0x80000000;
  const auto bits = std::bit_cast<std::uint32_t>(is_nan(score) ? -kInfinity : score);
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

template <class Gpu, int Threads>
class RadixSelect {
 public:
  struct Shared {
    int warp_sums[Threads / Gpu::kLanes];
    int above[Threads];  ///< For each thread's part of the list: keys above the threshold.
    int tied[Threads];   ///< Keys equal to the threshold.
  };

  /// Copies the top `top_k` <= `length` entries to `best`, in their order. Ties go to the earlier
  /// entry. Ends with a barrier.
  static LATENTKV_DEVICE void select_top_k(const RadixEntry* list, int length, int top_k,
                                           RadixEntry* best, Shared& shared) {
    gather_top_k(list, length, threshold(list, length, top_k, shared), top_k, best, shared);
  }

 private:
  /// Radix select: finds a key that at least `top_k` entries reach and at most
  /// `top_k` exceed.
  static LATENTKV_DEVICE std::uint32_t threshold(const RadixEntry* list, int length, int top_k,
                                                 Shared& shared) {
    std::uint32_t found = 0;
    for (std::uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      int not_below = 0;
      for (int entry = Gpu::thread(); entry < length; entry += Threads) {
        if (list[entry].radix_key >= (found | bit)) ++not_below;
      }
      not_below = block_reduce_sum<Gpu, Threads>(not_below, shared.warp_sums);
      if (not_below >= top_k) found |= bit;
      if (not_below == top_k) break;
    }
    return found;
  }

  /// Copies to `best`, in order, the entries above `cutoff` and then enough of the earliest ties.
  static LATENTKV_DEVICE void gather_top_k(const RadixEntry* list, int length, std::uint32_t cutoff,
                                           int top_k, RadixEntry* best, Shared& shared) {
    const int own = Gpu::reload(Gpu::thread());
    const int per_thread = ceil_div(length, Threads);
    const int begin = min(own * per_thread, length);
    const int end = min(begin + per_thread, length);
    int above = 0;
    int tied = 0;
    for (int entry = begin; entry < end; ++entry) {
      if (list[entry].radix_key > cutoff) ++above;
      if (list[entry].radix_key == cutoff) ++tied;
    }
    shared.above[own] = above;
    shared.tied[own] = tied;
    Gpu::barrier();

    int tie_slots = top_k;
    int above_before = 0;
    int tied_before = 0;
    for (int other = 0; begin < end && other * per_thread < length; ++other) {
      tie_slots -= shared.above[other];
      if (other < own) above_before += shared.above[other];
      if (other < own) tied_before += shared.tied[other];
    }
    int next = above_before + min(tied_before, tie_slots);
    for (int entry = begin; entry < end; ++entry) {
      const RadixEntry candidate = list[entry];
      const bool wins_tie = candidate.radix_key == cutoff && tied_before++ < tie_slots;
      if (candidate.radix_key > cutoff || wins_tie) best[next++] = candidate;
    }
    Gpu::barrier();
  }
};

}  // namespace latentkv::detail::gpu
