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
/// high bytes. A word of a query or key holds four columns, so a *block* of two Vec2s fills a row
/// of a tile. A word of values holds the same column of four neighbouring keys.
///
/// Keys are [key and rope blocks, 2, kGroupKeys, kLanes]; values are
/// [columns / kLanes, 2, kKeys / 4, kLanes].
struct AmxLayout : Int16Buffers {
  static constexpr int kPackKeys = 4;
  static constexpr int kKeys = kPackKeys * kAmxRows;
  static constexpr int kGroupKeys = kAmxRows;
  static constexpr int kBatchKeys = 8;
  /// One more cache line than a tile, so that a key's stores do not map to only a few cache sets.
  static constexpr std::ptrdiff_t kPlaneStride = kAmxWords + kLanes;
  static constexpr std::ptrdiff_t kBlockStride = 2 * kPlaneStride;
  static constexpr std::ptrdiff_t kKeyVec2Stride = kBlockStride / 2;
  static constexpr std::ptrdiff_t kValueVec2Stride = 2 * kBlockStride;
  static_assert(kKeys <= kKeyBitsWidth);

  static constexpr int padded_vec2s(int vec2s) { return round_up(vec2s, 2); }

  static void keep_awake() { AmxTile::keep_awake(); }

  static void arrange_query(std::int32_t* words, int vec2s) {
    for (int vec2 = 0; vec2 < vec2s; vec2 += 2, words += kVec2Lanes) {
      const I32 second = vec2 + 1 < vec2s ? load(words + kLanes) : splat(0);
      const BytePlanes planes = split_bytes(load(words), second);
      store(words, planes.low);
      store(words + kLanes, planes.high);
    }
  }

  std::int32_t* key_words(std::ptrdiff_t key, std::ptrdiff_t vec2) const {
    return keys + ceil_div(vec2, 2) * kBlockStride + key % kGroupKeys * kLanes;
  }
  std::int32_t* value_words(std::ptrdiff_t key) const { return values + key / kPackKeys * kLanes; }

  template <bool AsKeys, bool AsValues, class Reader>
  LATENTKV_INLINE static void pack(const Reader* readers, std::ptrdiff_t vec2s, std::int32_t* keys,
                                   std::int32_t* values, NextBatch next) {
    // Local copies, since the compiler must assume that the stores below could alias them.
    const Reader rows[kPackKeys] = {readers[0], readers[1], readers[2], readers[3]};
    for (std::ptrdiff_t vec2 = 0; vec2 < vec2s; vec2 += 2, keys += kBlockStride) {
      I32 first[kPackKeys];
      I32 second[kPackKeys] = {};
      quantise_vec2<AsValues>(rows, vec2, first, values, next);
      if (vec2 + 1 < vec2s) quantise_vec2<AsValues>(rows, vec2 + 1, second, values, next);
      if constexpr (AsKeys) {
        LATENTKV_UNROLL
        for (std::ptrdiff_t row = 0; row < kPackKeys; ++row) {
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
  /// Gives each row's pairs of columns in `pairs`, and writes the Vec2's values.
  template <bool AsValues, class Reader>
  LATENTKV_INLINE static void quantise_vec2(const Reader (&rows)[kPackKeys], std::ptrdiff_t vec2,
                                            I32 (&pairs)[kPackKeys], std::int32_t* values,
                                            NextBatch next) {
    Vec2 codes[kPackKeys];
    LATENTKV_UNROLL
    for (int row = 0; row < kPackKeys; ++row) {
      if (!AsValues && next.vec2_bytes > 0) {
        prefetch_ahead(next.keys[row].key, vec2 * next.vec2_bytes);
      }
      codes[row] = rows[row].quants(vec2);
      pairs[row] = pair_codes(codes[row].low, codes[row].high);
    }
    if constexpr (AsValues) {
      std::int32_t* const words = values + vec2 * kValueVec2Stride;
      store_planes(words, split_bytes(pair_codes(codes[0].low, codes[1].low),
                                      pair_codes(codes[2].low, codes[3].low)));
      store_planes(words + kBlockStride, split_bytes(pair_codes(codes[0].high, codes[1].high),
                                                     pair_codes(codes[2].high, codes[3].high)));
    }
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
