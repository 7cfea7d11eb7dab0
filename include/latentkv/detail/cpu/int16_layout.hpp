// Where the int16 GEMMs keep a key tile. A layout derives from Int16Buffers, and provides:
//
//   kKeys                     the keys in a key tile
//   kMicroTileKeys            the keys that are loaded for one pass of QK
//   kQuantBatchKeys           the keys whose scales are computed together
//   kVnniKeys                 the keys that share a word of values
//   padded_vec_pairs(count)   the vector pairs that a part of a query or key takes up
//   arrange_query             reorders a query part's pairs of columns in place, to match the keys
//   keep_awake()              called every 200 ns or so while the multipliers are idle
//   key_words(key, vec_pair)  where a key's part that starts at `vec_pair` goes
//   value_words(key)          where a key's values go
//   pack<AsKeys, AsValues>    dithers and quantises kVnniKeys readers' rows into those places
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/int16_scales.hpp"
#include "latentkv/detail/cpu/kernel_traits.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

struct KeyScales {
  PartScales key;
  PartScales rope;
  PartScales value;  ///< Unused where values alias keys.
  KeyDither dither;
};

struct Int16Buffers {
  std::int32_t* keys;    ///< The current micro-tile only.
  std::int32_t* values;  ///< The whole key tile.
  KeyScales* scales;
  float* buffer;  ///< The readers' scratch: room for a batch of queries, keys or values, in f32.
  DitherTable dither;
};

/// The keys that follow those being packed, to prefetch into L1 a vector pair at a time.
struct PrefetchKeys {
  const KeyPointers* keys;
  std::ptrdiff_t vec_pair_bytes;  ///< 0 turns the prefetch off.
};

/// For the vector instructions, which multiply pairs of int16 (words). QK reduces over columns, so
/// a word of a query or key pairs two neighbouring columns, in word order. PV reduces
/// over keys, so a word of values pairs the same column of two neighbouring keys.
///
/// Keys are [key and rope vec_pairs, kMicroTileKeys, kLanes]; values are [vec_pairs, kKeys / 2,
/// kVecPairLanes].
struct VnniLayout : Int16Buffers {
  static constexpr int kKeys = kTileKeys;
  static constexpr int kMicroTileKeys = LATENTKV_ISA::kMicroTileKeys;
  static constexpr int kQuantBatchKeys = kLanes == 16 ? 12 : 6;
  static constexpr int kVnniKeys = 2;
  static constexpr std::ptrdiff_t kKeyVecPairStride = std::ptrdiff_t{kMicroTileKeys} * kLanes;
  static constexpr std::ptrdiff_t kValueVecPairStride =
      std::ptrdiff_t{kKeys / 2 + 1} * kVecPairLanes;

  static constexpr int padded_vec_pairs(int vec_pairs) { return vec_pairs; }
  static void keep_awake() {}
  static void arrange_query(std::int32_t* /*words*/, int /*vec_pairs*/) {}

  std::int32_t* key_words(std::ptrdiff_t key, std::ptrdiff_t vec_pair) const {
    return keys + vec_pair * kKeyVecPairStride + key % kMicroTileKeys * kLanes;
  }
  std::int32_t* value_words(std::ptrdiff_t key) const { return values + key / 2 * kVecPairLanes; }

  template <bool AsKeys, bool AsValues, class Reader>
  LATENTKV_INLINE static void pack(const Reader* rows, const float* const* dithers,
                                   std::ptrdiff_t vec_pairs, std::int32_t* keys,
                                   std::int32_t* values, PrefetchKeys next) {
    // Local copies, since the compiler must assume that the stores below could alias them.
    const Reader even_row = rows[0];
    const Reader odd_row = rows[1];
    const float* const even_dither = dithers[0];
    const float* const odd_dither = dithers[1];
    const std::byte* const next_rows[] = {next.keys[0].key, next.keys[1].key};
    for (std::ptrdiff_t vec_pair = 0; vec_pair < vec_pairs; ++vec_pair) {
      if (!AsValues && next.vec_pair_bytes > 0) {
        prefetch_ahead(next_rows[0], vec_pair * next.vec_pair_bytes);
        prefetch_ahead(next_rows[1], vec_pair * next.vec_pair_bytes);
      }
      const I32 even = even_row.words(vec_pair, even_dither);
      const I32 odd = odd_row.words(vec_pair, odd_dither);
      if constexpr (AsKeys) {
        std::int32_t* const words = keys + vec_pair * kKeyVecPairStride;
        store(words, even);
        store(words + kLanes, odd);
      }
      if constexpr (AsValues) {
        std::int32_t* const words = values + vec_pair * kValueVecPairStride;
        // The hardware would not prefetch the next pair.
        __builtin_prefetch(words + kVecPairLanes);
        store(words, interleave_low(even, odd));
        store(words + kLanes, interleave_high(even, odd));
      }
    }
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
