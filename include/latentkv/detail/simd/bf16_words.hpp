// Packs bf16 values into the 32-bit words that AMX multiplies, two values to a word.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "latentkv/detail/simd/simd.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

LATENTKV_INLINE F32 clear_low16(F32 value) {
  return _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(value), splat(~0xFFFF)));
}

/// An f32 value as the sum of two bf16 values, to within 2^-17 of it. Each is in its lane's upper
/// 16 bits, and the lower 16 are arbitrary.
struct Bf16Split {
  F32 high;
  F32 low;
};

LATENTKV_INLINE Bf16Split split_to_bf16(F32 value) {
  const I32 half_ulp = splat(0x8000);
  const I32 rounded = _mm512_add_epi32(_mm512_castps_si512(value), half_ulp);
  const F32 high = clear_low16(_mm512_castsi512_ps(rounded));
  return {high, _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(value - high), half_ulp))};
}

/// For each lane: the pair of a's and b's upper 16 bits.
LATENTKV_INLINE F32 pack_high16(F32 a, F32 b) {
  constexpr __mmask64 kLowerHalves = 0x3333333333333333;
  const I32 upper_half = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  return _mm512_castsi512_ps(_mm512_mask_shuffle_epi8(_mm512_castps_si512(b), kLowerHalves,
                                                      _mm512_castps_si512(a), upper_half));
}

/// The upper 16 bits of all lanes, in order.
LATENTKV_INLINE I32 truncate_to_bf16(const VecPair& values) {
  static constexpr auto kOddIndices = [] {
    std::array<std::int16_t, kVecPairLanes> indices{};
    for (int index = 0; index < kVecPairLanes; ++index) {
      indices[index] = static_cast<std::int16_t>(2 * index + 1);
    }
    return indices;
  }();
  return _mm512_permutex2var_epi16(_mm512_castps_si512(values.low),
                                   _mm512_loadu_si512(kOddIndices.data()),
                                   _mm512_castps_si512(values.high));
}

/// Pairs each of the kVecPairLanes 16-bit values at `even` with the one at `odd`. The first kLanes
/// words go to `first`, and the others to `second`.
LATENTKV_INLINE void interleave_16_bit(const std::byte* even, const std::byte* odd,
                                       std::int32_t* first, std::int32_t* second) {
  // The unpack instructions work within 128-bit lanes, and this order of quadwords makes up for it.
  const I32 order = _mm512_set_epi64(7, 3, 6, 2, 5, 1, 4, 0);
  const I32 a = _mm512_permutexvar_epi64(order, _mm512_loadu_si512(even));
  const I32 b = _mm512_permutexvar_epi64(order, _mm512_loadu_si512(odd));
  store(first, _mm512_unpacklo_epi16(a, b));
  store(second, _mm512_unpackhi_epi16(a, b));
}

/// The kVecPairLanes bf16 values at `data` as f32: the even ones, and then the odd ones.
LATENTKV_INLINE VecPair load_bf16_unordered(const std::byte* data) {
  const I32 words = _mm512_loadu_si512(data);
  return {_mm512_castsi512_ps(_mm512_slli_epi32(words, 16)),
          clear_low16(_mm512_castsi512_ps(words))};
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
