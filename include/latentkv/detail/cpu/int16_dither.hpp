// Stochastic rounding for the int16 quantisers: a pseudo-random *dither* between -1/2 and 1/2 is
// added to each element before it is rounded.
//
// Rounding to nearest would have half the variance, but its errors follow the data: equal elements
// and repeated rows round alike, and small elements all round to zero. With dither, errors have
// mean zero and are independent, as int16_error.hpp assumes, for any input that is not made from
// the dither itself. Zero stays zero.
//
// The dither is a hash of positions, so results are reproducible.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>

#include "latentkv/detail/core/arena.hpp"
#include "latentkv/detail/cpu/tiles.hpp"
#include "latentkv/detail/simd/simd.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The variance of a rounding error in codes: its mean over all fractions, and its max, at 1/2.
inline constexpr float kRoundingVariance = 1.0F / 6;
inline constexpr float kMaxRoundingVariance = 1.0F / 4;

using U32 = std::uint32_t __attribute__((vector_size(sizeof(F32))));
using S32 = std::int32_t __attribute__((vector_size(sizeof(F32))));

LATENTKV_INLINE F32 lane_indices() {
  static constexpr float kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  static_assert(std::size(kIndices) >= kLanes);
  return load(kIndices);
}

/// Two independent numbers between -1/2 and 1/2, for each of kLanes consecutive positions.
LATENTKV_INLINE VecPair dither_at(std::uint32_t first_position) {
  constexpr int kHalfBits = 16;
  constexpr float kStep = 1.0F / (1 << kHalfBits);

  U32 hash = __builtin_convertvector(lane_indices(), U32);
  hash += first_position + 1;
  // Any large odd multipliers do. Each shift feeds the well-mixed high bits back to the low ones.
  for (const std::uint32_t multiplier : {0x9E37'79B1U, 0x85EB'CA6BU, 0xC2B2'AE35U}) {
    hash *= multiplier;
    hash ^= hash >> kHalfBits;
  }
  const VecPair halves{__builtin_convertvector(S32(hash << kHalfBits >> kHalfBits), F32),
                       __builtin_convertvector(S32(hash >> kHalfBits), F32)};
  const F32 min = splat((kStep - 1) / 2);
  return multiply_add(halves, splat(kStep), VecPair{min, min});
}

/// The dither of the columns of queries, keys and values. Hashing each element would be too slow,
/// so a key reads one of kWindows overlapping windows of a table that stays in L1. Keys that share
/// a window can err alike until the table is filled again. Overlapping windows give the same
/// numbers to different columns.
class DitherTable {
 public:
  static constexpr int kWindows = 1024 / kLanes;

  /// `width` is that of the widest row, in whole vector pairs.
  DitherTable(std::ptrdiff_t width, Arena& arena)
      : width_(width), table_(arena.take<float>(size())) {}

  /// Different seeds give independent tables.
  void fill(std::uint32_t seed) const {
    // Spreads the seeds, which are positions of keys, far apart.
    constexpr std::uint32_t kSeedMultiplier = 0x9E37'79B1U;
    const std::uint32_t first_position = ~seed * kSeedMultiplier;
    for (std::ptrdiff_t index = 0; index < size(); index += kVecPairLanes) {
      store(table_ + index, dither_at(first_position + static_cast<std::uint32_t>(index / 2)));
    }
  }

  const float* of_queries() const { return table_; }
  /// The first window. Each starts kLanes numbers after the last.
  const float* of_keys() const { return table_ + width_; }

 private:
  std::ptrdiff_t size() const { return 2 * width_ + std::ptrdiff_t{kWindows} * kLanes; }

  std::ptrdiff_t width_;
  float* table_;
};

/// What the position of each key of a key tile decides.
struct KeyDither {
  float of_probs[kKeyBitsWidth];
  std::int32_t windows[kKeyBitsWidth];  ///< Where the key's window starts in DitherTable::of_keys.

  void fill(int tile_start) {
    LATENTKV_UNROLL
    for (int key = 0; key < kKeyBitsWidth; key += kLanes) {
      const VecPair dither = dither_at(static_cast<std::uint32_t>(tile_start) + key);
      store(of_probs + key, dither.low);
      const F32 window = (dither.high + splat(0.5F)) * splat(float{DitherTable::kWindows});
      store(windows + key, I32(__builtin_convertvector(window, S32) * kLanes));
    }
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
