// Primitives for AVX-512 F and BW, with or without VNNI. simd.hpp says what each one does.
#pragma once

#include "latentkv/detail/simd/target.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX512 || LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI

// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics (bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#ifndef LATENTKV_EMULATED_INTRINSICS
#include <immintrin.h>
#endif

#include <cstddef>
#include <cstdint>

#include "latentkv/core/dtype.hpp"
#include "latentkv/detail/simd/fp8_to_f16.hpp"

// Without VNNI, an int16 multiply and its add take both FMA ports, and gain nothing over f32.
#define LATENTKV_HAS_INT16_GEMM (LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI)

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;

using F32 = __m512;
using I32 = __m512i;

struct VecPair {
  F32 low;
  F32 high;
};

LATENTKV_INLINE F32 splat(float value) {
  return _mm512_set1_ps(value);
}
LATENTKV_INLINE F32 load(const float* values) {
  return _mm512_loadu_ps(values);
}
LATENTKV_INLINE void store(float* values, F32 vector) {
  _mm512_storeu_ps(values, vector);
}
LATENTKV_INLINE F32 multiply_add(F32 a, F32 b, F32 acc) {
  return _mm512_fmadd_ps(a, b, acc);
}
LATENTKV_INLINE F32 maximum(F32 a, F32 b) {
  return _mm512_max_ps(a, b);
}
LATENTKV_INLINE F32 square_root(F32 a) {
  return _mm512_sqrt_ps(a);
}
LATENTKV_INLINE float reduce_add(F32 a) {
  return _mm512_reduce_add_ps(a);
}

LATENTKV_INLINE void reduce_add4(float* sums, const F32 (&four)[4]) {
  const F32 first = _mm512_unpacklo_ps(four[0], four[1]) + _mm512_unpackhi_ps(four[0], four[1]);
  const F32 second = _mm512_unpacklo_ps(four[2], four[3]) + _mm512_unpackhi_ps(four[2], four[3]);
  // Each 128-bit quarter holds a part of the four sums.
  const F32 quarters = _mm512_shuffle_ps(first, second, _MM_SHUFFLE(1, 0, 1, 0)) +
                       _mm512_shuffle_ps(first, second, _MM_SHUFFLE(3, 2, 3, 2));
  const F32 halves = quarters + _mm512_shuffle_f32x4(quarters, quarters, _MM_SHUFFLE(1, 0, 3, 2));
  _mm_storeu_ps(sums, _mm512_castps512_ps128(halves) + _mm512_extractf32x4_ps(halves, 1));
}

LATENTKV_INLINE F32 keep_in_register(F32 a) {
#ifndef LATENTKV_EMULATED_INTRINSICS
  asm("" : "+v"(a));
#endif
  return a;
}

LATENTKV_INLINE F32 shift_to_exponent(F32 a) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), kF32MantissaBits));
}

/// Interleaving row i with row i + 8, four times over, transposes a 16 x 16 matrix.
LATENTKV_INLINE void transpose(F32 (&rows)[kLanes]) {
  const I32 low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const I32 high = _mm512_set_epi32(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8);
  LATENTKV_UNROLL
  for (int span = 1; span < kLanes; span *= 2) {
    F32 mixed[kLanes];
    LATENTKV_UNROLL
    for (std::ptrdiff_t row = 0; row < kLanes / 2; ++row) {
      mixed[2 * row] = _mm512_permutex2var_ps(rows[row], low, rows[row + kLanes / 2]);
      mixed[2 * row + 1] = _mm512_permutex2var_ps(rows[row], high, rows[row + kLanes / 2]);
    }
    LATENTKV_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      rows[row] = mixed[row];
    }
  }
}

LATENTKV_INLINE __m256i load_32_bytes(const std::byte* bytes) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(bytes));
}

LATENTKV_INLINE VecPair convert_f16(I32 data) {
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(data)),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(data, 1))};
}

LATENTKV_INLINE F32 splat_f16(std::uint16_t bits) {
  return _mm512_cvtph_ps(_mm256_set1_epi16(static_cast<std::int16_t>(bits)));
}

LATENTKV_INLINE VecPair load_f32(const std::byte* data) {
  return {_mm512_castsi512_ps(_mm512_loadu_si512(data)),
          _mm512_castsi512_ps(_mm512_loadu_si512(data + 64))};
}

LATENTKV_INLINE VecPair load_f16(const std::byte* data) {
  return {_mm512_cvtph_ps(load_32_bytes(data)), _mm512_cvtph_ps(load_32_bytes(data + 32))};
}

LATENTKV_INLINE F32 load_16_bf16(const std::byte* data) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_32_bytes(data)), 16));
}

LATENTKV_INLINE VecPair load_bf16(const std::byte* data) {
  return {load_16_bf16(data), load_16_bf16(data + 32)};
}

LATENTKV_INLINE F32 load_16_i8(const std::byte* data) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(data));
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
}

LATENTKV_INLINE VecPair load_i8(const std::byte* data) {
  return {load_16_i8(data), load_16_i8(data + 16)};
}

LATENTKV_INLINE I32 sign_extend_i16(const std::byte* data) {
  return _mm512_cvtepi16_epi32(load_32_bytes(data));
}

LATENTKV_INLINE VecPair load_i16(const std::byte* data) {
  return {_mm512_cvtepi32_ps(sign_extend_i16(data)),
          _mm512_cvtepi32_ps(sign_extend_i16(data + 32))};
}

LATENTKV_INLINE I32 load_fp8_as_f16_fields(const std::byte* data) {
  return _mm512_slli_epi16(_mm512_cvtepi8_epi16(load_32_bytes(data)), kFp8ToF16Shift);
}

LATENTKV_INLINE I32 e4m3_over_256_as_f16(const std::byte* data) {
  const I32 fields = load_fp8_as_f16_fields(data);
  const I32 carried = _mm512_add_epi16(fields, _mm512_set1_epi16(kFp8MantissaLsb));
  return fields ^ (carried & _mm512_set1_epi16(kF16TopExponentBit));
}

LATENTKV_INLINE VecPair load_e4m3_over_256(const std::byte* data) {
  return convert_f16(e4m3_over_256_as_f16(data));
}

LATENTKV_INLINE I32 e4m3fnuz_over_128_as_f16(const std::byte* data) {
  const I32 fields = load_fp8_as_f16_fields(data);
  const auto is_nan = _mm512_cmpeq_epi16_mask(fields, _mm512_set1_epi16(kFnuzNanFields));
  const I32 numbers = fields & ~_mm512_set1_epi16(kF16TopExponentBit);
  return _mm512_mask_mov_epi16(numbers, is_nan, _mm512_set1_epi16(-1));
}

LATENTKV_INLINE VecPair load_e4m3fnuz_over_128(const std::byte* data) {
  return convert_f16(e4m3fnuz_over_128_as_f16(data));
}

LATENTKV_INLINE void store_f16(std::byte* data, F32 vector) {
  constexpr __mmask16 kAllLanes = 0xFFFF;  // GCC's unmasked macro warns in unoptimised builds.
  _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(data),
                      _mm512_maskz_cvtps_ph(kAllLanes, vector, _MM_FROUND_TO_NEAREST_INT));
}

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_INLINE I32 splat(std::int32_t pair) {
  return _mm512_set1_epi32(pair);
}
LATENTKV_INLINE I32 load(const std::int32_t* pairs) {
  return _mm512_loadu_si512(pairs);
}
LATENTKV_INLINE void store(std::int32_t* pairs, I32 vector) {
  _mm512_storeu_si512(pairs, vector);
}

LATENTKV_INLINE I32 multiply_add(I32 a, I32 b, I32 acc) {
  acc = _mm512_dpwssd_epi32(acc, a, b);
#ifndef LATENTKV_EMULATED_INTRINSICS
  // Compilers may reorder integer additions, and run out of registers when they do. The empty asm
  // pins the order.
  asm("" : "+v"(acc));
#endif
  return acc;
}

LATENTKV_INLINE I32 splat_two(const std::int32_t* words) {
  return _mm512_set1_epi64(read_unaligned<std::int64_t>(words));
}

struct I32Pair {
  I32 first;
  I32 second;
};

LATENTKV_INLINE I32Pair zip(I32 a, I32 b) {
  return {_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b)};
}

LATENTKV_INLINE I32Pair unzip(I32 a, I32 b) {
  const F32 first = _mm512_castsi512_ps(a);
  const F32 second = _mm512_castsi512_ps(b);
  return {_mm512_castps_si512(_mm512_shuffle_ps(first, second, _MM_SHUFFLE(2, 0, 2, 0))),
          _mm512_castps_si512(_mm512_shuffle_ps(first, second, _MM_SHUFFLE(3, 1, 3, 1)))};
}

LATENTKV_INLINE I32 round_to_words(const VecPair& vec_pair) {
  return _mm512_packs_epi32(_mm512_cvtps_epi32(vec_pair.low), _mm512_cvtps_epi32(vec_pair.high));
}

LATENTKV_INLINE I32 load_i16_words(const std::byte* data) {
  const I32 order = _mm512_set_epi64(7, 3, 6, 2, 5, 1, 4, 0);
  return _mm512_permutexvar_epi64(order, _mm512_loadu_si512(data));
}

LATENTKV_INLINE I32 interleave_low(I32 first, I32 second) {
  return _mm512_unpacklo_epi16(first, second);
}

LATENTKV_INLINE I32 interleave_high(I32 first, I32 second) {
  return _mm512_unpackhi_epi16(first, second);
}

LATENTKV_INLINE I32 sum_squares_32_i8(const std::byte* data) {
  const I32 values = _mm512_cvtepi8_epi16(load_32_bytes(data));
  return _mm512_madd_epi16(values, values);
}

LATENTKV_INLINE F32 zip_halves(F32 a) {
  const I32 order = _mm512_set_epi32(15, 7, 14, 6, 13, 5, 12, 4, 11, 3, 10, 2, 9, 1, 8, 0);
  return _mm512_permutexvar_ps(order, a);
}

LATENTKV_INLINE unsigned lanes_less(F32 a, F32 b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
}

LATENTKV_INLINE I32 pack_low16(F32 first, F32 second) {
  constexpr __mmask32 kOddHalves = 0xAAAAAAAA;
  const I32 shifted = _mm512_slli_epi32(_mm512_castps_si512(second), 16);
  return _mm512_mask_mov_epi16(_mm512_castps_si512(first), kOddHalves, shifted);
}

LATENTKV_INLINE F32 to_f32(I32 a) {
  return _mm512_cvtepi32_ps(a);
}

#endif

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#pragma GCC diagnostic pop

#endif
