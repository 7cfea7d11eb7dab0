// The layout of a key tile for AMX, which multiplies bytes. int16_layout.hpp describes the
// interface.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/amx_tile.hpp"
#include "latentkv/detail/cpu/int16_layout.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Each operand is a pair of AMX tiles: the codes' low bytes, and kPlaneStride words later their
/// high bytes. A word of a query or key holds four columns, so a *block* of two vector pairs fills
/// a row of a tile. A word of values holds the same column of four neighbouring keys.
///
/// Keys are [key and rope blocks, 2, kMicroTileKeys, kLanes]; values are
/// [columns / kLanes, 2, kKeys / 4, kLanes].
struct AmxLayout : Int16Buffers {
  static constexpr int kVnniKeys = 4;
  static constexpr int kKeys = kVnniKeys * kAmxRows;
  static constexpr int kMicroTileKeys = kAmxRows;
  static constexpr int kQuantBatchKeys = 16;
  /// One more cache line than a tile, so that a key's stores do not map to only a few cache sets.
  static constexpr std::ptrdiff_t kPlaneStride = kAmxWords + kLanes;
  static constexpr std::ptrdiff_t kBlockStride = 2 * kPlaneStride;
  static constexpr std::ptrdiff_t kKeyVecPairStride = kBlockStride / 2;
  static constexpr std::ptrdiff_t kValueVecPairStride = 2 * kBlockStride;
  static_assert(kKeys <= kKeyBitsWidth);

  static constexpr int padded_vec_pairs(int vec_pairs) { return round_up(vec_pairs, 2); }

  static void keep_awake() { AmxMma::keep_awake(); }

  static void arrange_query(std::int32_t* words, int vec_pairs) {
    for (int vec_pair = 0; vec_pair < vec_pairs; vec_pair += 2, words += kVecPairLanes) {
      const I32 second = vec_pair + 1 < vec_pairs ? load(words + kLanes) : splat(0);
      const BytePlanes planes = split_bytes(load(words), second);
      store(words, planes.low);
      store(words + kLanes, planes.high);
    }
  }

  std::int32_t* key_words(std::ptrdiff_t key, std::ptrdiff_t vec_pair) const {
    return keys + ceil_div(vec_pair, 2) * kBlockStride + key % kMicroTileKeys * kLanes;
  }
  std::int32_t* value_words(std::ptrdiff_t key) const { return values + key / kVnniKeys * kLanes; }

  template <bool AsKeys, bool AsValues, class Reader>
  LATENTKV_INLINE static void pack(const Reader* readers, const float* const* dithers,
                                   std::ptrdiff_t vec_pairs, std::int32_t* keys,
                                   std::int32_t* values, PrefetchKeys next) {
    // Local copies, since the compiler must assume that the stores below could alias them.
    const Reader rows[kVnniKeys] = {readers[0], readers[1], readers[2], readers[3]};
    for (std::ptrdiff_t vec_pair = 0; vec_pair < vec_pairs; vec_pair += 2, keys += kBlockStride) {
      I32 first[kVnniKeys];
      I32 second[kVnniKeys] = {};
      quantise_vec_pair<AsValues>(rows, dithers, vec_pair, first, values, next);
      if (vec_pair + 1 < vec_pairs)
        quantise_vec_pair<AsValues>(rows, dithers, vec_pair + 1, second, values, next);
      if constexpr (AsKeys) {
        LATENTKV_UNROLL
        for (std::ptrdiff_t row = 0; row < kVnniKeys; ++row) {
          store_planes(keys + row * kLanes, split_bytes(first[row], second[row]));
        }
      }
    }
  }

  static TilePair tiles_at(const std::int32_t* words) { return {words, words + kPlaneStride}; }

  LATENTKV_INLINE static void store_planes(std::int32_t* words, const BytePlanes& planes) {
    store(words, planes.low);
    store(words + kPlaneStride, planes.high);
  }

 private:
  /// Gives each row's pairs of columns in `pairs`, and writes the vector pair's values.
  template <bool AsValues, class Reader>
  LATENTKV_INLINE static void quantise_vec_pair(const Reader (&rows)[kVnniKeys],
                                                const float* const* dithers,
                                                std::ptrdiff_t vec_pair, I32 (&pairs)[kVnniKeys],
                                                std::int32_t* values, PrefetchKeys next) {
    LATENTKV_UNROLL
    for (int row = 0; row < kVnniKeys; ++row) {
      if (!AsValues && next.vec_pair_bytes > 0) {
        prefetch_ahead(next.keys[row].key, vec_pair * next.vec_pair_bytes);
      }
      pairs[row] = rows[row].words(vec_pair, dithers[row]);
    }
    if constexpr (AsValues) {
      std::int32_t* const words = values + vec_pair * kValueVecPairStride;
      store_planes(words, split_bytes(interleave_low(pairs[0], pairs[1]),
                                      interleave_low(pairs[2], pairs[3])));
      store_planes(words + kBlockStride, split_bytes(interleave_high(pairs[0], pairs[1]),
                                                     interleave_high(pairs[2], pairs[3])));
    }
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
