// The microkernels of QK in int16. A *pass* multiplies some words of kMr keys by one vector of
// query rows (narrow) or by two (wide). Both give the same bits, which batch invariance depends on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/int16_layout.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

inline constexpr int kHalfWords = kLanes / 2;
inline constexpr std::ptrdiff_t kQueryVecPairStride = std::ptrdiff_t{kLanes} * kLanes;

/// Which dot products a pass computes. The key part comes first, whole or in the quarters of
/// int16_scales.hpp. The logits hold the quarters' sum until the last one scales it.
enum class QkEpilogue { whole_key, first_quarter, next_quarter, last_quarter, rope };

/// One part, key or rope, of kMr keys and of a block of rows.
struct QkPart {
  const std::int32_t* keys;     ///< As in VnniLayout.
  const std::int32_t* queries;  ///< [vec_pairs * kLanes words, kLanes rows]
  int vec_pairs;
  const float* key_scales;
  const float* query_scales;
  float* logits;  ///< [kMr, kLogitsStride]

  /// Takes one key's dot products with the kLanes rows from `row` on.
  template <QkEpilogue Epilogue>
  LATENTKV_INLINE void write(std::ptrdiff_t key, std::ptrdiff_t row, I32 products) const {
    float* const logit = logits + key * kLogitsStride + row;
    const F32 scale = splat(key_scales[key]) * load(query_scales + row);
    const F32 dots = to_f32(products);
    switch (Epilogue) {
      case QkEpilogue::whole_key: return store(logit, dots * scale);
      case QkEpilogue::first_quarter: return store(logit, dots);
      case QkEpilogue::next_quarter: return store(logit, load(logit) + dots);
      case QkEpilogue::last_quarter: return store(logit, (load(logit) + dots) * scale);
      case QkEpilogue::rope: return store(logit, multiply_add(dots, scale, load(logit)));
    }
  }
};

/// Takes every Step-th of the words [FirstWord, EndWord) of each vector pair. The second vector of
/// rows is `vector_stride` words after the first.
template <QkEpilogue Epilogue, int FirstWord = 0, int EndWord = kLanes, int Step = 1>
LATENTKV_INLINE void qk_wide_pass(const QkPart& part, std::ptrdiff_t vector_stride) {
  const std::int32_t* keys = part.keys;
  const std::int32_t* queries = part.queries;
  RegisterTile<std::int32_t, kMr, 2> tile;
  for (int vec_pair = 0; vec_pair < part.vec_pairs; ++vec_pair) {
    LATENTKV_UNROLL
    for (std::ptrdiff_t word = FirstWord; word < EndWord; word += Step) {
      tile.add(keys + word, kLanes, queries + word * kLanes, vector_stride);
    }
    keys += VnniLayout::kKeyVecPairStride;
    queries += kQueryVecPairStride;
  }
  LATENTKV_UNROLL
  for (int key = 0; key < kMr; ++key) {
    part.write<Epilogue>(key, 0, tile.acc[key][0]);
    part.write<Epilogue>(key, kLanes, tile.acc[key][1]);
  }
}

/// Prepares one vector of rows for the narrow passes: each row gets an even word and the next odd
/// one in neighbouring lanes.
inline void zip_queries(std::int32_t* queries, std::ptrdiff_t words) {
  for (std::ptrdiff_t word = 0; word < words; word += 2, queries += kVecPairLanes) {
    const I32Pair zipped = zip(load(queries), load(queries + kLanes));
    store(queries, zipped.first);
    store(queries + kLanes, zipped.second);
  }
}

/// One part of kMr later keys, which a narrow pass prefetches.
struct QkPrefetch {
  const KeyPointers* keys;  ///< Null turns the prefetch off.
  const std::byte* KeyPointers::*part;
  std::ptrdiff_t vec_pair_bytes;
};

/// Takes the words [FirstWord, EndWord) of each vector pair. It broadcasts two words of a key at
/// once, since a load for each multiplication would limit its speed. So the even and the odd words
/// have separate accumulators, and each has an epilogue unless the pass takes all words.
template <QkEpilogue Even, QkEpilogue Odd = Even, int FirstWord = 0, int EndWord = kLanes>
LATENTKV_INLINE void qk_narrow_pass(const QkPart& part, const QkPrefetch next) {
  const std::int32_t* keys = part.keys;
  const std::int32_t* queries = part.queries;
  RegisterTile<std::int32_t, kMr, 2> tile;
  for (int vec_pair = 0; vec_pair < part.vec_pairs; ++vec_pair) {
    if (kLanes == 16 && next.keys != nullptr) {
      // Each half of the words prefetches half of the keys.
      LATENTKV_UNROLL
      for (int key = kMr * FirstWord / kLanes; key < kMr * EndWord / kLanes; ++key) {
        prefetch_line(next.keys[key].*next.part + vec_pair * next.vec_pair_bytes);
      }
    }
    LATENTKV_UNROLL
    for (std::ptrdiff_t word = FirstWord; word < EndWord; word += 2) {
      const I32Pair rows{load(queries + word * kLanes), load(queries + (word + 1) * kLanes)};
      LATENTKV_UNROLL
      for (std::ptrdiff_t key = 0; key < kMr; ++key) {
        const I32 two_words = splat_two(keys + key * kLanes + word);
        tile.acc[key][0] = multiply_add(two_words, rows.first, tile.acc[key][0]);
        tile.acc[key][1] = multiply_add(two_words, rows.second, tile.acc[key][1]);
      }
    }
    keys += VnniLayout::kKeyVecPairStride;
    queries += kQueryVecPairStride;
  }
  LATENTKV_UNROLL
  for (int key = 0; key < kMr; ++key) {
    const I32Pair sums = unzip(tile.acc[key][0], tile.acc[key][1]);
    if constexpr (EndWord - FirstWord == kLanes) {
      part.write<Even>(key, 0, I32(U32(sums.first) + U32(sums.second)));
    } else {
      part.write<Even>(key, 0, sums.first);
      part.write<Odd>(key, 0, sums.second);
    }
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
