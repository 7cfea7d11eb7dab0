// Where the int16 GEMMs keep a key tile. A layout derives from Int16Buffers, and provides:
//
//   kKeys                   the keys in a key tile
//   kGroupKeys              the keys that are loaded for one pass of QK
//   kBatchKeys              the keys whose scales are computed together
//   kPackKeys               the keys that share a word of values
//   padded_vec2s(vec2s)     the Vec2s that a part of a query or key takes up
//   arrange_query           reorders a query part's pairs of columns in place, to match the keys
//   keep_awake()            called every 200 ns or so while the multipliers are idle
//   key_words(key, vec2)    where a key's part that starts at `vec2` goes
//   value_words(key)        where a key's values go
//   pack<AsKeys, AsValues>  quantises kPackKeys readers' rows into those places
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/kernel_traits.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The scale of each part of each key of a key tile.
struct KeyScales {
  float key[kKeyBitsWidth];
  float rope[kKeyBitsWidth];
  float value[kKeyBitsWidth];
  KeyBits outlier_dominated;  ///< The keys with a part that is RowScales::is_outlier_dominated.
};

struct Int16Buffers {
  std::int32_t* keys;    ///< The current group only.
  std::int32_t* values;  ///< The whole key tile.
  KeyScales* scales;
  float* buffer;  ///< The readers' scratch: room for kBatchKeys keys, or values, in f32.
};

/// The keys that follow those being packed, to prefetch into L1 a Vec2 at a time.
struct NextBatch {
  const StoredKey* keys;
  std::ptrdiff_t vec2_bytes;  ///< 0 turns the prefetch off.
};

/// For the vector instructions, which multiply pairs of int16 (words). QK reduces over columns, so
/// a word of a query or key pairs two columns: lane i of a Vec2's two vectors. PV reduces over
/// keys, so a word of values pairs the same column of two neighbouring keys.
///
/// Keys are [key and rope vec2s, kGroupKeys, kLanes]; values are [vec2s, kKeys / 2, kVec2Lanes].
struct PairLayout : Int16Buffers {
  static constexpr int kKeys = kTileKeys;
  static constexpr int kGroupKeys = LATENTKV_ISA::kGroupKeys;
  static constexpr int kBatchKeys = kLanes == 16 ? 6 : 4;
  static constexpr int kPackKeys = 2;
  static constexpr std::ptrdiff_t kKeyVec2Stride = std::ptrdiff_t{kGroupKeys} * kLanes;
  static constexpr std::ptrdiff_t kValueVec2Stride = std::ptrdiff_t{kKeys / 2 + 1} * kVec2Lanes;

  static constexpr int padded_vec2s(int vec2s) { return vec2s; }
  static void keep_awake() {}
  static void arrange_query(std::int32_t* /*words*/, int /*Vec2s*/) {}

  std::int32_t* key_words(std::ptrdiff_t key, std::ptrdiff_t vec2) const {
    return keys + vec2 * kKeyVec2Stride + key % kGroupKeys * kLanes;
  }
  std::int32_t* value_words(std::ptrdiff_t key) const { return values + key / 2 * kVec2Lanes; }

  template <bool AsKeys, bool AsValues, class Reader>
  LATENTKV_INLINE static void pack(const Reader* rows, std::ptrdiff_t vec2s, std::int32_t* keys,
                                   std::int32_t* values, NextBatch next) {
    // Local copies, since the compiler must assume that the stores below could alias them.
    const Reader even_row = rows[0];
    const Reader odd_row = rows[1];
    const std::byte* const next_rows[] = {next.keys[0].key, next.keys[1].key};
    for (std::ptrdiff_t vec2 = 0; vec2 < vec2s; ++vec2) {
      if (!AsValues && next.vec2_bytes > 0) {
        prefetch_ahead(next_rows[0], vec2 * next.vec2_bytes);
        prefetch_ahead(next_rows[1], vec2 * next.vec2_bytes);
      }
      const Vec2 even = even_row.quants(vec2);
      const Vec2 odd = odd_row.quants(vec2);
      if constexpr (AsKeys) {
        std::int32_t* const words = keys + vec2 * kKeyVec2Stride;
        store(words, pack_low16(even.low, even.high));
        store(words + kLanes, pack_low16(odd.low, odd.high));
      }
      if constexpr (AsValues) {
        std::int32_t* const words = values + vec2 * kValueVec2Stride;
        __builtin_prefetch(words + kVec2Lanes);  // The hardware would not prefetch the next pair.
        store(words, pack_low16(even.low, odd.low));
        store(words + kLanes, pack_low16(even.high, odd.high));
      }
    }
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
