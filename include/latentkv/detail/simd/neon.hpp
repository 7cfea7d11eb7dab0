// Primitives for AArch64's NEON. simd.hpp says what each one does.
#pragma once

#include "latentkv/detail/simd/target.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_NEON

#include <arm_neon.h>

#include <cstddef>
#include <cstdint>

#include "latentkv/core/dtype.hpp"
#include "latentkv/detail/simd/fp8_to_f16.hpp"

// A widening int16 multiply-add covers four lanes, as an f32 FMA does, so it would gain nothing.
#define LATENTKV_HAS_INT16_GEMM 0

namespace latentkv::detail {
inline namespace LATENTKV_ISA {

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;

using F32 = float32x4_t;

struct VecPair {
  F32 low;
  F32 high;
};

LATENTKV_INLINE F32 splat(float value) {
  return vdupq_n_f32(value);
}
LATENTKV_INLINE F32 load(const float* values) {
  return vld1q_f32(values);
}
LATENTKV_INLINE void store(float* values, F32 vector) {
  vst1q_f32(values, vector);
}
LATENTKV_INLINE F32 multiply_add(F32 a, F32 b, F32 acc) {
  return vfmaq_f32(acc, a, b);
}
LATENTKV_INLINE F32 maximum(F32 a, F32 b) {
  return vmaxq_f32(a, b);
}
LATENTKV_INLINE F32 square_root(F32 a) {
  return vsqrtq_f32(a);
}
LATENTKV_INLINE float reduce_add(F32 a) {
  return vaddvq_f32(a);
}

LATENTKV_INLINE void reduce_add4(float* sums, const F32 (&four)[4]) {
  store(sums, vpaddq_f32(vpaddq_f32(four[0], four[1]), vpaddq_f32(four[2], four[3])));
}

LATENTKV_INLINE F32 keep_in_register(F32 a) {
  return a;
}

LATENTKV_INLINE F32 shift_to_exponent(F32 a) {
  return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), kF32MantissaBits));
}

LATENTKV_INLINE void transpose(F32 (&rows)[kLanes]) {
  const float32x4x2_t even = vzipq_f32(rows[0], rows[2]);
  const float32x4x2_t odd = vzipq_f32(rows[1], rows[3]);
  rows[0] = vzip1q_f32(even.val[0], odd.val[0]);
  rows[1] = vzip2q_f32(even.val[0], odd.val[0]);
  rows[2] = vzip1q_f32(even.val[1], odd.val[1]);
  rows[3] = vzip2q_f32(even.val[1], odd.val[1]);
}

LATENTKV_INLINE uint8x16_t load_16_bytes(const std::byte* bytes) {
  return vld1q_u8(reinterpret_cast<const std::uint8_t*>(bytes));
}

LATENTKV_INLINE int16x8_t load_8_i8(const std::byte* data) {
  return vmovl_s8(vld1_s8(reinterpret_cast<const std::int8_t*>(data)));
}

LATENTKV_INLINE VecPair convert_f16(int16x8_t data) {
  const float16x8_t halves = vreinterpretq_f16_s16(data);
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

LATENTKV_INLINE F32 splat_f16(std::uint16_t bits) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits)));
}

LATENTKV_INLINE VecPair load_f32(const std::byte* data) {
  return {vreinterpretq_f32_u8(load_16_bytes(data)),
          vreinterpretq_f32_u8(load_16_bytes(data + 16))};
}

LATENTKV_INLINE VecPair load_f16(const std::byte* data) {
  return convert_f16(vreinterpretq_s16_u8(load_16_bytes(data)));
}

LATENTKV_INLINE VecPair load_bf16(const std::byte* data) {
  const uint16x8_t halves = vreinterpretq_u16_u8(load_16_bytes(data));
  return {vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(halves), 16)),
          vreinterpretq_f32_u32(vshll_high_n_u16(halves, 16))};
}

LATENTKV_INLINE VecPair convert_i16(int16x8_t values) {
  return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(values))), vcvtq_f32_s32(vmovl_high_s16(values))};
}

LATENTKV_INLINE VecPair load_i8(const std::byte* data) {
  return convert_i16(load_8_i8(data));
}

LATENTKV_INLINE VecPair load_i16(const std::byte* data) {
  return convert_i16(vreinterpretq_s16_u8(load_16_bytes(data)));
}

LATENTKV_INLINE VecPair load_e4m3_over_256(const std::byte* data) {
  const int16x8_t fields = vshlq_n_s16(load_8_i8(data), kFp8ToF16Shift);
  const int16x8_t carried = vaddq_s16(fields, vdupq_n_s16(kFp8MantissaLsb));
  return convert_f16(veorq_s16(fields, vandq_s16(carried, vdupq_n_s16(kF16TopExponentBit))));
}

LATENTKV_INLINE VecPair load_e4m3fnuz_over_128(const std::byte* data) {
  const int16x8_t fields = vshlq_n_s16(load_8_i8(data), kFp8ToF16Shift);
  const int16x8_t is_nan = vreinterpretq_s16_u16(vceqq_s16(fields, vdupq_n_s16(kFnuzNanFields)));
  return convert_f16(vorrq_s16(vbicq_s16(fields, vdupq_n_s16(kF16TopExponentBit)), is_nan));
}

LATENTKV_INLINE void store_f16(std::byte* data, F32 vector) {
  vst1_u8(reinterpret_cast<std::uint8_t*>(data), vreinterpret_u8_f16(vcvt_f16_f32(vector)));
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail

#endif
