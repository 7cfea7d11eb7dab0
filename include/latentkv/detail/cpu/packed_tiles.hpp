// The loops that the f32 and the int16 GEMMs share. Both pack a key tile into scratch memory once,
// and multiply it by many rows.
#pragma once

#include <cstddef>
#include <type_traits>

#include "latentkv/detail/cpu/mainloop.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Packs each group of keys, and multiplies it by up to kChunk rows at a time while it is in L1.
template <class Gemms>
LATENTKV_INLINE void packed_qk(const Gemms& gemms, const KeyTileStep& step) {
  const KeyRange keys = bounding_range(step.mask.any(), kGroupKeys);
  for (int key = keys.begin; key < keys.end; key += kGroupKeys) {
    gemms.pack_group(step, key);
    const KeyBits group = keys_between(key, key + kGroupKeys);
    for (int row = 0; row < step.tile.rows; row += kChunk) {
      if ((step.mask.any(row, kChunk) & group) == 0) continue;
      if (step.tile.rows - row <= kLanes) {
        gemms.template qk_tile<kGroupKeys, 1>(key, row, step.prefetcher);
        continue;
      }
      for (int first = key; first < key + kGroupKeys; first += kTileScalars) {
        gemms.template qk_tile<kTileScalars, 2>(first, row, step.prefetcher);
      }
    }
  }
}

/// The operands of PV for one key tile. A `Word` holds one f32 key, or a pair of int16 keys.
template <class Word>
struct PvOperands {
  static constexpr int kKeysPerWord = std::is_same_v<Word, float> ? 1 : 2;

  const Word* probs;         ///< [depth, kRowsStride]: a column for each row.
  const float* prob_scales;  ///< The scale of each column of int16 probabilities. Null for f32.
  const Word* values;        ///< [chunks, depth, kChunk]
  std::ptrdiff_t chunk_stride;
  int chunks;
};

/// acc[row] += probs[:, row] * values, over `depth` > 0 words. The probabilities are broadcast and
/// the value columns lie across the lanes, so no lane is idle whatever the number of rows.
template <int Rows, class Word>
[[gnu::noinline]] void pv_tile(const PvOperands<Word> operands, int depth, float* const* acc,
                               Prefetcher& prefetcher) {
  for (std::ptrdiff_t chunk = 0; chunk < operands.chunks; ++chunk) {
    prefetcher.tick();
    const Word* const values = operands.values + chunk * operands.chunk_stride;
    RegisterTile<Word, Rows, 2> tile;
    std::ptrdiff_t word = 0;
    do {
      tile.add(operands.probs + word * kRowsStride, 1, values + word * kChunk, kLanes);
    } while (++word < depth);
    LATENTKV_UNROLL
    for (std::ptrdiff_t row = 0; row < Rows; ++row) {
      float* const row_acc = acc[row] + chunk * kChunk;
      LATENTKV_UNROLL
      for (std::ptrdiff_t vector = 0; vector < 2; ++vector) {
        float* const target = row_acc + vector * kLanes;
        if constexpr (std::is_same_v<Word, float>) {
          store(target, load(target) + tile.acc[row][vector]);
        } else {
          store(target, multiply_add(to_f32(tile.acc[row][vector]),
                                     splat(operands.prob_scales[row]), load(target)));
        }
      }
    }
  }
}

/// Runs PV for the first `columns` columns of the probabilities. Column c belongs to the tile's row
/// `row_of[c]`, or to row c if `row_of` is null.
template <class Word>
void packed_pv(const PvOperands<Word>& operands, int columns, const int* row_of,
               const KeyTileStep& step, const SoftmaxState& state) {
  constexpr int kKeysPerWord = PvOperands<Word>::kKeysPerWord;
  for (int first = 0, count = 0; first < columns; first += count) {
    count = next_tile_size(columns - first, kTileScalars);
    float* acc[kTileScalars];
    KeyBits visible = 0;
    for (int index = 0; index < count; ++index) {
      const int row = row_of == nullptr ? first + index : row_of[first + index];
      acc[index] = state.acc + row * state.stride;
      visible |= step.mask.of_row(row);
    }
    if (visible == 0) continue;
    const KeyRange keys = bounding_range(visible, kKeysPerWord);
    const std::ptrdiff_t first_word = keys.begin / kKeysPerWord;
    PvOperands<Word> part = operands;
    part.probs += first_word * kRowsStride + first;
    part.values += first_word * kChunk;
    if (part.prob_scales != nullptr) part.prob_scales += first;
    with_count<kTileScalars>(count, [&](auto rows) {
      pv_tile<decltype(rows)::kValue>(part, (keys.end - keys.begin) / kKeysPerWord, acc,
                                      step.prefetcher);
    });
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
