// Includes SIMDe's AVX-512, and emulates the intrinsics that SIMDe 0.7 lacks with two AVX2 halves.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

#include <array>
#include <bit>
#include <cstdint>

namespace simde_gaps {

template <class Half, class Whole>
std::array<Half, 2> halves(const Whole& whole) {
  return std::bit_cast<std::array<Half, 2>>(whole);
}

// The vector types are wrapped because a template argument drops their attributes.
struct Int128 {
  __m128i value;
};
struct Int256 {
  __m256i value;
};
struct Float256 {
  __m256 value;
};

inline simde__m512 cvtph_ps(__m256i codes) {
  const auto [low, high] = halves<Int128>(codes);
  return std::bit_cast<simde__m512>(
      std::array<Float256, 2>{{{_mm256_cvtph_ps(low.value)}, {_mm256_cvtph_ps(high.value)}}});
}

inline __m256i maskz_cvtps_ph(std::uint16_t mask, const simde__m512& values, int /*rounding*/) {
  const auto [low, high] = halves<Float256>(values);
  const __m256i all = _mm256_set_m128i(_mm256_cvtps_ph(high.value, _MM_FROUND_TO_NEAREST_INT),
                                       _mm256_cvtps_ph(low.value, _MM_FROUND_TO_NEAREST_INT));
  return simde_mm256_maskz_mov_epi16(mask, all);
}

inline simde__m512i cvtepu16_epi32(__m256i codes) {
  const auto [low, high] = halves<Int128>(codes);
  return simde_x_mm512_set_m256i(_mm256_cvtepu16_epi32(high.value),
                                 _mm256_cvtepu16_epi32(low.value));
}

inline simde__m512i cvtepi16_epi32(__m256i codes) {
  const auto [low, high] = halves<Int128>(codes);
  return simde_x_mm512_set_m256i(_mm256_cvtepi16_epi32(high.value),
                                 _mm256_cvtepi16_epi32(low.value));
}

inline simde__m512i cvtepi8_epi32(__m128i codes) {
  return simde_x_mm512_set_m256i(_mm256_cvtepi8_epi32(_mm_unpackhi_epi64(codes, codes)),
                                 _mm256_cvtepi8_epi32(codes));
}

inline simde__m512 cvtepi32_ps(const simde__m512i& integers) {
  const auto [low, high] = halves<Int256>(integers);
  return std::bit_cast<simde__m512>(
      std::array<Float256, 2>{{{_mm256_cvtepi32_ps(low.value)}, {_mm256_cvtepi32_ps(high.value)}}});
}

inline simde__m512i cvtps_epi32(const simde__m512& values) {
  const auto [low, high] = halves<Float256>(values);
  return simde_x_mm512_set_m256i(_mm256_cvtps_epi32(high.value), _mm256_cvtps_epi32(low.value));
}

inline std::uint32_t cmpeq_epi16_mask(const simde__m512i& first, const simde__m512i& second) {
  using Lanes = std::array<std::int16_t, 32>;
  std::uint32_t mask = 0;
  for (unsigned lane = 0; lane < 32; ++lane) {
    if (std::bit_cast<Lanes>(first)[lane] == std::bit_cast<Lanes>(second)[lane]) mask |= 1U << lane;
  }
  return mask;
}

inline float reduce_add_ps(const simde__m512& values) {
  float sum = 0;
  for (const float value : std::bit_cast<std::array<float, 16>>(values)) {
    sum += value;
  }
  return sum;
}

}  // namespace simde_gaps

#undef _mm512_cvtph_ps
#undef _mm512_maskz_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cmpeq_epi16_mask
#undef _mm512_reduce_add_ps
#define _mm512_cvtph_ps simde_gaps::cvtph_ps
#define _mm512_maskz_cvtps_ph simde_gaps::maskz_cvtps_ph
#define _mm512_cvtepu16_epi32 simde_gaps::cvtepu16_epi32
#define _mm512_cvtepi16_epi32 simde_gaps::cvtepi16_epi32
#define _mm512_cvtepi8_epi32 simde_gaps::cvtepi8_epi32
#define _mm512_cvtepi32_ps simde_gaps::cvtepi32_ps
#define _mm512_cvtps_epi32 simde_gaps::cvtps_epi32
#define _mm512_cmpeq_epi16_mask simde_gaps::cmpeq_epi16_mask
#define _mm512_reduce_add_ps simde_gaps::reduce_add_ps

// SIMDe 0.7 has _mm512_madd_epi16, but its alias takes the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// It also has _mm512_shuffle_f32x4, but no alias for it.
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4
