// Primitives for AVX2 with FMA and F16C. simd.hpp says what each one does.
#pragma once

#include "latentkv/detail/simd/target.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX2

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "latentkv/core/dtype.hpp"
#include "latentkv/detail/simd/fp8_to_f16.hpp"

#define LATENTKV_HAS_INT16_GEMM 1

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;

using F32 = __m256;
// Not __m256i, whose lanes are 64 bits: GCC keeps two copies of an accumulator that is read as two
// types.
using I32 = std::int32_t __attribute__((vector_size(32)));

struct VecPair {
  F32 low;
  F32 high;
};

LATENTKV_INLINE F32 splat(float value) {
  return _mm256_set1_ps(value);
}
LATENTKV_INLINE F32 load(const float* values) {
  return _mm256_loadu_ps(values);
}
LATENTKV_INLINE void store(float* values, F32 vector) {
  _mm256_storeu_ps(values, vector);
}
LATENTKV_INLINE F32 multiply_add(F32 a, F32 b, F32 acc) {
  return _mm256_fmadd_ps(a, b, acc);
}
LATENTKV_INLINE F32 maximum(F32 a, F32 b) {
  return _mm256_max_ps(a, b);
}
LATENTKV_INLINE F32 square_root(F32 a) {
  return _mm256_sqrt_ps(a);
}

LATENTKV_INLINE float reduce_add(F32 a) {
  const __m128 four = _mm256_castps256_ps128(a) + _mm256_extractf128_ps(a, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return _mm_cvtss_f32(two + _mm_movehdup_ps(two));
}

LATENTKV_INLINE void reduce_add4(float* sums, const F32 (&four)[4]) {
  const F32 halves =
      _mm256_hadd_ps(_mm256_hadd_ps(four[0], four[1]), _mm256_hadd_ps(four[2], four[3]));
  _mm_storeu_ps(sums, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

LATENTKV_INLINE F32 keep_in_register(F32 a) {
  asm("" : "+x"(a));
  return a;
}

LATENTKV_INLINE F32 shift_to_exponent(F32 a) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), kF32MantissaBits));
}

LATENTKV_INLINE void transpose(F32 (&rows)[kLanes]) {
  F32 pairs[kLanes];
  F32 quads[kLanes];
  LATENTKV_UNROLL
  for (int row = 0; row < kLanes; row += 2) {
    pairs[row] = _mm256_unpacklo_ps(rows[row], rows[row + 1]);
    pairs[row + 1] = _mm256_unpackhi_ps(rows[row], rows[row + 1]);
  }
  LATENTKV_UNROLL
  for (int row = 0; row < kLanes; row += 4) {
    quads[row] = _mm256_shuffle_ps(pairs[row], pairs[row + 2], _MM_SHUFFLE(1, 0, 1, 0));
    quads[row + 1] = _mm256_shuffle_ps(pairs[row], pairs[row + 2], _MM_SHUFFLE(3, 2, 3, 2));
    quads[row + 2] = _mm256_shuffle_ps(pairs[row + 1], pairs[row + 3], _MM_SHUFFLE(1, 0, 1, 0));
    quads[row + 3] = _mm256_shuffle_ps(pairs[row + 1], pairs[row + 3], _MM_SHUFFLE(3, 2, 3, 2));
  }
  constexpr int kLowHalves = 0x20;
  constexpr int kHighHalves = 0x31;
  LATENTKV_UNROLL
  for (int row = 0; row < 4; ++row) {
    rows[row] = _mm256_permute2f128_ps(quads[row], quads[row + 4], kLowHalves);
    rows[row + 4] = _mm256_permute2f128_ps(quads[row], quads[row + 4], kHighHalves);
  }
}

LATENTKV_INLINE __m128i load_16_bytes(const std::byte* bytes) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(bytes));
}

LATENTKV_INLINE VecPair convert_f16(__m256i data) {
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(data)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(data, 1))};
}

LATENTKV_INLINE F32 splat_f16(std::uint16_t bits) {
  return _mm256_cvtph_ps(_mm_set1_epi16(static_cast<std::int16_t>(bits)));
}

LATENTKV_INLINE VecPair load_f32(const std::byte* data) {
  const auto* const vectors = reinterpret_cast<const __m256i_u*>(data);
  return {_mm256_castsi256_ps(_mm256_loadu_si256(vectors)),
          _mm256_castsi256_ps(_mm256_loadu_si256(vectors + 1))};
}

LATENTKV_INLINE VecPair load_f16(const std::byte* data) {
  return {_mm256_cvtph_ps(load_16_bytes(data)), _mm256_cvtph_ps(load_16_bytes(data + 16))};
}

/// A broadcast load and one byte shuffle put each bf16 in the high half of its lane.
LATENTKV_INLINE F32 load_8_bf16(const std::byte* data) {
  constexpr char kZero = -1;
  const __m256i spread = _mm256_setr_epi8(                                             // Lanes:
      kZero, kZero, 0, 1, kZero, kZero, 2, 3, kZero, kZero, 4, 5, kZero, kZero, 6, 7,  // 0-3
      kZero, kZero, 8, 9, kZero, kZero, 10, 11, kZero, kZero, 12, 13, kZero, kZero, 14, 15);  // 4-7
  const __m256i twice = _mm256_broadcastsi128_si256(load_16_bytes(data));
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, spread));
}

LATENTKV_INLINE VecPair load_bf16(const std::byte* data) {
  return {load_8_bf16(data), load_8_bf16(data + 16)};
}

LATENTKV_INLINE F32 load_8_i8(const std::byte* data) {
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i_u*>(data));
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}

LATENTKV_INLINE VecPair load_i8(const std::byte* data) {
  return {load_8_i8(data), load_8_i8(data + 8)};
}

LATENTKV_INLINE __m256i sign_extend_i16(const std::byte* data) {
  return _mm256_cvtepi16_epi32(load_16_bytes(data));
}

LATENTKV_INLINE VecPair load_i16(const std::byte* data) {
  return {_mm256_cvtepi32_ps(sign_extend_i16(data)),
          _mm256_cvtepi32_ps(sign_extend_i16(data + 16))};
}

LATENTKV_INLINE __m256i load_fp8_as_f16_fields(const std::byte* data) {
  return _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16_bytes(data)), kFp8ToF16Shift);
}

LATENTKV_INLINE __m256i e4m3_over_256_as_f16(const std::byte* data) {
  const __m256i fields = load_fp8_as_f16_fields(data);
  const __m256i carried = _mm256_add_epi16(fields, _mm256_set1_epi16(kFp8MantissaLsb));
  return fields ^ (carried & _mm256_set1_epi16(kF16TopExponentBit));
}

LATENTKV_INLINE VecPair load_e4m3_over_256(const std::byte* data) {
  return convert_f16(e4m3_over_256_as_f16(data));
}

LATENTKV_INLINE __m256i e4m3fnuz_over_128_as_f16(const std::byte* data) {
  const __m256i fields = load_fp8_as_f16_fields(data);
  const __m256i is_nan = _mm256_cmpeq_epi16(fields, _mm256_set1_epi16(kFnuzNanFields));
  return _mm256_andnot_si256(_mm256_set1_epi16(kF16TopExponentBit), fields) | is_nan;
}

LATENTKV_INLINE VecPair load_e4m3fnuz_over_128(const std::byte* data) {
  return convert_f16(e4m3fnuz_over_128_as_f16(data));
}

LATENTKV_INLINE void store_f16(std::byte* data, F32 vector) {
  _mm_storeu_si128(reinterpret_cast<__m128i_u*>(data),
                   _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

LATENTKV_INLINE I32 splat(std::int32_t pair) {
  return I32(_mm256_set1_epi32(pair));
}

LATENTKV_INLINE I32 load(const std::int32_t* pairs) {
  return I32(_mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(pairs)));
}

LATENTKV_INLINE void store(std::int32_t* pairs, I32 vector) {
  _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(pairs), __m256i(vector));
}

LATENTKV_INLINE I32 multiply_add(I32 a, I32 b, I32 acc) {
  // A register tile uses every register. Given these two instructions as intrinsics, compilers
  // reorder them and spill.
  I32 product;
  asm("vpmaddwd %[b], %[a], %[product]\n\tvpaddd %[product], %[acc], %[acc]"
      : [acc] "+x"(acc), [product] "=x"(product)
      : [a] "x"(a), [b] "x"(b));
  return acc;
}

LATENTKV_INLINE I32 splat_two(const std::int32_t* words) {
  return I32(_mm256_set1_epi64x(read_unaligned<std::int64_t>(words)));
}

struct I32Pair {
  I32 first;
  I32 second;
};

LATENTKV_INLINE I32Pair zip(I32 a, I32 b) {
  return {I32(_mm256_unpacklo_epi32(__m256i(a), __m256i(b))),
          I32(_mm256_unpackhi_epi32(__m256i(a), __m256i(b)))};
}

LATENTKV_INLINE I32Pair unzip(I32 a, I32 b) {
  return {I32(_mm256_shuffle_ps(F32(a), F32(b), _MM_SHUFFLE(2, 0, 2, 0))),
          I32(_mm256_shuffle_ps(F32(a), F32(b), _MM_SHUFFLE(3, 1, 3, 1)))};
}

LATENTKV_INLINE I32 round_to_words(const VecPair& vec_pair) {
  return I32(
      _mm256_packs_epi32(_mm256_cvtps_epi32(vec_pair.low), _mm256_cvtps_epi32(vec_pair.high)));
}

LATENTKV_INLINE I32 load_i16_words(const std::byte* data) {
  const __m256i codes = _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(data));
  return I32(_mm256_permute4x64_epi64(codes, _MM_SHUFFLE(3, 1, 2, 0)));
}

LATENTKV_INLINE I32 interleave_low(I32 first, I32 second) {
  return I32(_mm256_unpacklo_epi16(__m256i(first), __m256i(second)));
}

LATENTKV_INLINE I32 interleave_high(I32 first, I32 second) {
  return I32(_mm256_unpackhi_epi16(__m256i(first), __m256i(second)));
}

LATENTKV_INLINE I32 sum_squares_32_i8(const std::byte* data) {
  const I32 low = I32(_mm256_cvtepi8_epi16(load_16_bytes(data)));
  const I32 high = I32(_mm256_cvtepi8_epi16(load_16_bytes(data + 16)));
  return multiply_add(high, high, I32(_mm256_madd_epi16(__m256i(low), __m256i(low))));
}

LATENTKV_INLINE F32 zip_halves(F32 a) {
  return _mm256_permutevar8x32_ps(a, _mm256_set_epi32(7, 3, 6, 2, 5, 1, 4, 0));
}

LATENTKV_INLINE unsigned lanes_less(F32 a, F32 b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

LATENTKV_INLINE I32 pack_low16(F32 first, F32 second) {
  constexpr int kOddHalves = 0xAA;
  const __m256i shifted = _mm256_slli_epi32(_mm256_castps_si256(second), 16);
  return I32(_mm256_blend_epi16(_mm256_castps_si256(first), shifted, kOddHalves));
}

LATENTKV_INLINE F32 to_f32(I32 a) {
  return _mm256_cvtepi32_ps(__m256i(a));
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
