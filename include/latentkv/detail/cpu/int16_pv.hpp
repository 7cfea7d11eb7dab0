// The PV GEMM in int16. A word holds the same column of two neighbouring keys.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/int16_layout.hpp"
#include "latentkv/detail/cpu/mainloop.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The operands of PV for one key tile.
struct Int16PvOperands {
  const std::int32_t* probs;   ///< [kTileKeys / 2, kLogitsStride]: a column for each row.
  const float* prob_scales;    ///< The scale of each column of `probs`.
  const std::int32_t* values;  ///< As in VnniLayout.
  int vec_pairs;
};

/// acc[row] += probs[:, row] * values, over `pairs` > 0 pairs of keys. The probabilities are
/// broadcast and the value columns lie across the lanes, so no lane is idle.
template <int Rows>
[[gnu::noinline]] void int16_pv_tile(const Int16PvOperands operands, int pairs, float* const* acc,
                                     Prefetcher& prefetcher) {
  for (std::ptrdiff_t vec_pair = 0; vec_pair < operands.vec_pairs; ++vec_pair) {
    prefetcher.advance();
    const std::int32_t* const values = operands.values + vec_pair * VnniLayout::kValueVecPairStride;
    RegisterTile<std::int32_t, Rows, 2> tile;
    std::ptrdiff_t pair = 0;
    do {
      tile.add(operands.probs + pair * kLogitsStride, 1, values + pair * kVecPairLanes, kLanes);
    } while (++pair < pairs);
    LATENTKV_UNROLL
    for (std::ptrdiff_t row = 0; row < Rows; ++row) {
      float* const row_acc = acc[row] + vec_pair * kVecPairLanes;
      LATENTKV_UNROLL
      for (std::ptrdiff_t vector = 0; vector < 2; ++vector) {
        float* const target = row_acc + vector * kLanes;
        store(target, multiply_add(to_f32(tile.acc[row][vector]), splat(operands.prob_scales[row]),
                                   load(target)));
      }
    }
  }
}

/// Runs PV for the first `columns` columns of the probabilities. Column c belongs to the tile's row
/// `row_of[c]`.
inline void int16_pv(const Int16PvOperands& operands, int columns, const int* row_of,
                     const KeyTileArgs& step, const SoftmaxState& state) {
  for (int first = 0, count = 0; first < columns; first += count) {
    count = next_tile_size(columns - first, kMr);
    float* acc[kMr];
    KeyBits visible = 0;
    for (int index = 0; index < count; ++index) {
      const int row = row_of[first + index];
      acc[index] = state.acc + row * state.stride;
      visible |= step.mask.of_row(row);
    }
    if (visible == 0) continue;
    const KeyRange keys = bounding_range(visible, 2);
    const std::ptrdiff_t first_pair = keys.begin / 2;
    Int16PvOperands part = operands;
    part.probs += first_pair * kLogitsStride + first;
    part.prob_scales += first;
    part.values += first_pair * kVecPairLanes;
    dispatch_count<kMr>(count, [&](auto rows) {
      int16_pv_tile<decltype(rows)::kValue>(part, (keys.end - keys.begin) / 2, acc,
                                            step.prefetcher);
    });
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
