// An indexer's scores in f32. The query's heads lie across the lanes and key elements are
// broadcast, so keys need no transpose, and a score does not depend on its neighbours.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "latentkv/detail/cpu/f32_microkernels.hpp"
#include "latentkv/detail/kernels/indexer_ops.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

static_assert(kHeadGroup % kLanes == 0 && kKeyRowMultiple % kVecPairLanes == 0);

/// Adds Vectors * kLanes heads from `first_head` to the scores of Keys candidates from `first`.
template <int Keys, int Vectors>
LATENTKV_INLINE void score_tile(const ScoreArgs& args, std::ptrdiff_t first_head,
                                std::ptrdiff_t first) {
  const std::ptrdiff_t group_stride = std::ptrdiff_t{args.head_dim} * kHeadGroup;
  const float* queries =
      args.queries + first_head / kHeadGroup * group_stride + first_head % kHeadGroup;
  const float* keys = args.keys + first * args.key_stride;
  const float* const end = keys + args.head_dim;
  RegisterTile<float, Keys, Vectors> tile;
  do {
    F32 vectors[Vectors];
    LATENTKV_UNROLL
    for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
      const std::ptrdiff_t head = vector * kLanes;
      vectors[vector] = load(queries + head / kHeadGroup * group_stride + head % kHeadGroup);
    }
    tile.add(keys, args.key_stride, vectors);
    queries += kHeadGroup;
  } while (++keys != end);

  LATENTKV_UNROLL
  for (int key = 0; key < Keys; ++key) {
    F32 sum = splat(0.0F);
    LATENTKV_UNROLL
    for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
      const F32 weights = load(args.head_weights + first_head + vector * kLanes);
      sum = multiply_add(maximum(splat(0.0F), tile.acc[key][vector]), weights, sum);
    }
    args.scores[first + key] += reduce_add(sum);
  }
}

template <int Vectors>
[[gnu::noinline]] void score_panel(const ScoreArgs args, int first_head) {
  constexpr int kKeys = 2 * Vectors <= kF32NrVectors ? kCandidateMultiple : kF32Mr;
  static_assert(kCandidateMultiple % kKeys == 0);
  const std::size_t per_tile = ceil_div(args.next.size(), ceil_div(args.candidates, kKeys));
  std::span<const PartAddress> next = args.next.first(first_head == 0 ? args.next.size() : 0);
  for (int first = 0; first < args.candidates; first += kKeys) {
    const std::size_t count = std::min(per_tile, next.size());
    for (const PartAddress key : next.first(count)) {
      prefetch_bytes(key.codes, args.next_bytes);
      if (key.scales != nullptr) prefetch_line(key.scales);
    }
    next = next.subspan(count);
    score_tile<kKeys, Vectors>(args, first_head, first);
  }
}

inline void score_candidates(const ScoreArgs& args) {
  constexpr int kPanelHeads = kF32NrVectors * kLanes;
  static_assert(kPanelHeads % kHeadGroup == 0 || kHeadGroup % kPanelHeads == 0);
  std::fill_n(args.scores, round_up(args.candidates, kCandidateMultiple), 0.0F);
  for (int head = 0; head < args.heads; head += kPanelHeads) {
    const int vectors = std::min(ceil_div(args.heads - head, kLanes), kF32NrVectors);
    dispatch_count<kF32NrVectors>(
        vectors, [&](auto count) { score_panel<decltype(count)::kValue>(args, head); });
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
