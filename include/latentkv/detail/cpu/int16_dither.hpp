// Dither for the int16 quantisers. int16_error.hpp adds rounding errors as if they were
// independent, but equal rows, such as a repeated token's, would round alike. So each key position
// gets a slightly different scale. That does not help codes below kMinDitheredCode, nor equal
// elements of one row. The dither is a hash of the position, so results are reproducible.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>

#include "latentkv/detail/cpu/tiles.hpp"
#include "latentkv/detail/simd/simd.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// A scale grows by up to this share.
inline constexpr float kMaxScaleDither = 1.0F / 16;
/// Dithering the scale moves a code below this by less than 1, too little to change how it rounds.
inline constexpr float kMinDitheredCode = 1 / kMaxScaleDither;
/// The max variance of the error of stochastic rounding, in codes.
inline constexpr float kMaxStochasticVariance = 1.0F / 4;

LATENTKV_INLINE F32 lane_indices() {
  static constexpr float kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  static_assert(std::size(kIndices) >= kLanes);
  return load(kIndices);
}

/// Independent pseudo-random numbers for kLanes consecutive positions.
struct Dither {
  /// Multiplies a row's scale. At least 1, so that codes only shrink.
  F32 scale_factor;
  /// Added to a code before it is rounded, which makes the rounding stochastic: unbiased at any
  /// size, but with twice the variance. Its magnitude is below 1/2, so zero stays zero.
  F32 offset;

  LATENTKV_INLINE static Dither at(std::uint32_t first_position) {
    using U32 = std::uint32_t __attribute__((vector_size(sizeof(F32))));
    using S32 = std::int32_t __attribute__((vector_size(sizeof(F32))));
    constexpr int kHalfBits = 16;
    constexpr float kHalfRange = 1 << kHalfBits;
    constexpr float kOffsetRange = 0.999F;

    U32 hash = __builtin_convertvector(lane_indices(), U32);
    hash += first_position + 1;
    // Any large odd multipliers do. Each shift feeds the well-mixed high bits back to the low ones.
    for (const std::uint32_t multiplier : {0x9E37'79B1U, 0x85EB'CA6BU, 0xC2B2'AE35U}) {
      hash *= multiplier;
      hash ^= hash >> kHalfBits;
    }
    const F32 high = __builtin_convertvector(S32(hash >> kHalfBits), F32);
    const F32 low = __builtin_convertvector(S32(hash << kHalfBits >> kHalfBits), F32);
    return {multiply_add(high, splat(kMaxScaleDither / kHalfRange), splat(1.0F)),
            multiply_add(low, splat(kOffsetRange / kHalfRange), splat(-kOffsetRange / 2))};
  }
};

/// The Dither of each key of a key tile. A vector may be loaded from any key on.
struct KeyDither {
  static constexpr int kSize = kKeyBitsWidth + kLanes;

  float scale_factors[kSize];
  float offsets[kSize];

  void fill(int tile_start) {
    LATENTKV_UNROLL
    for (int key = 0; key < kSize; key += kLanes) {
      const Dither dither = Dither::at(static_cast<std::uint32_t>(tile_start) + key);
      store(scale_factors + key, dither.scale_factor);
      store(offsets + key, dither.offset);
    }
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
