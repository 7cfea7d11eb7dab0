// The microkernels of the packed f32 GEMMs. Their vector operand is a panel that stays in L1 for
// many register tiles. Only the broadcast operand, which is much smaller, streams from L2.
#pragma once

#include <cstddef>

#include "latentkv/detail/cpu/kernel_traits.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The widest register tile. Of the shapes that fill three quarters of the registers, it has the
/// fewest loads for each FMA.
inline constexpr int kF32Mr = 6;
inline constexpr int kF32NrVectors = kRegisters / 8;

/// Floats between the vector pairs of packed keys and values, which are [vec_pairs, kTileKeys,
/// kVecPairLanes].
inline constexpr std::ptrdiff_t kPackedVecPairStride =
    std::ptrdiff_t{kTileKeys + 1} * kVecPairLanes;

/// QK accumulates this many columns at a time. A single accumulator over the whole depth would
/// round hundreds of times at the magnitude of the final logit, and its panel would not fit in L1.
inline constexpr int kQkColumns = 96;
inline constexpr int kQkVecPairs = kQkColumns / kVecPairLanes;
/// Floats in one k-block of kLanes queries, which is [kQkColumns, kLanes].
inline constexpr std::ptrdiff_t kQueryKBlockSize = std::ptrdiff_t{kQkColumns} * kLanes;

/// Multiplies at least one vector pair of `Keys` packed keys by one k-block of Vectors * kLanes
/// queries. The first k-block sets the logits, and the others add to them.
template <int Keys, int Vectors>
LATENTKV_INLINE void f32_qk_tile(const float* keys, const float* queries, int vec_pairs,
                                 bool is_first, float* logits) {
  constexpr int kUnroll = 4;
  RegisterTile<float, Keys, Vectors> tile;
  do {
    for (const float* column = keys; column != keys + kVecPairLanes; column += kUnroll) {
      LATENTKV_UNROLL
      for (int step = 0; step < kUnroll; ++step, queries += kLanes) {
        tile.add(column + step, kVecPairLanes, queries, kQueryKBlockSize);
      }
    }
    keys += kPackedVecPairStride;
  } while (--vec_pairs > 0);
  LATENTKV_UNROLL
  for (std::ptrdiff_t key = 0; key < Keys; ++key) {
    LATENTKV_UNROLL
    for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
      float* const logit = logits + key * kLogitsStride + vector * kLanes;
      store(logit, is_first ? tile.acc[key][vector] : load(logit) + tile.acc[key][vector]);
    }
  }
}

/// The operands of QK for one k-block of one panel of rows.
struct QkPanel {
  const float* keys;     ///< [vec_pairs, kTileKeys, kVecPairLanes]
  const float* queries;  ///< [vectors, kQkColumns, kLanes]
  float* logits;         ///< [kTileKeys, kLogitsStride]
  int vec_pairs;
  bool is_first;
};

/// Runs QK for the micro-tiles that hold a `visible` key.
template <int Vectors>
[[gnu::noinline]] void f32_qk_panel(const QkPanel panel, KeyBits visible, Prefetcher& prefetcher) {
  constexpr int kKeys = 2 * Vectors <= kF32NrVectors ? kMicroTileKeys : kF32Mr;
  for (int key = 0; key < kTileKeys; key += kKeys) {
    if ((visible & keys_between(key, key + kKeys)) == 0) continue;
    prefetcher.advance();
    f32_qk_tile<kKeys, Vectors>(panel.keys + std::ptrdiff_t{key} * kVecPairLanes, panel.queries,
                                panel.vec_pairs, panel.is_first,
                                panel.logits + key * kLogitsStride);
  }
}

/// Adds probs [keys, kLogitsStride] times `VecPairs` pairs of vectors of packed values to Rows
/// accumulators. `keys` is even and positive.
template <int Rows, int VecPairs>
[[gnu::noinline]] void f32_pv_tile(const float* probs, const float* values, int keys, float* acc,
                                   std::ptrdiff_t acc_stride) {
  constexpr int kVectors = 2 * VecPairs;
  RegisterTile<float, Rows, kVectors> tile;
  const float* const end = values + std::ptrdiff_t{keys} * kVecPairLanes;
  do {
    LATENTKV_UNROLL
    for (int step = 0; step < 2; ++step, probs += kLogitsStride, values += kVecPairLanes) {
      F32 vectors[kVectors];
      LATENTKV_UNROLL
      for (std::ptrdiff_t vector = 0; vector < kVectors; ++vector) {
        vectors[vector] = load(values + vector / 2 * kPackedVecPairStride + vector % 2 * kLanes);
      }
      tile.add(probs, 1, vectors);
    }
  } while (values != end);
  tile.add_to(acc, acc_stride);
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
