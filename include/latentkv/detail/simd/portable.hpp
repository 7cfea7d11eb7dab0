// Primitives for any CPU, on the compiler's generic vectors. simd.hpp says what each one does.
#pragma once

#include "latentkv/detail/simd/target.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_PORTABLE

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "latentkv/core/dtype.hpp"

#define LATENTKV_HAS_INT16_GEMM 0

namespace latentkv::detail {
inline namespace LATENTKV_ISA {

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 16;

using F32 = float __attribute__((vector_size(16)));

struct VecPair {
  F32 low;
  F32 high;
};

LATENTKV_INLINE F32 splat(float value) {
  return F32{value, value, value, value};
}
LATENTKV_INLINE F32 load(const float* values) {
  return read_unaligned<F32>(values);
}
LATENTKV_INLINE void store(float* values, F32 vector) {
  write_unaligned(values, 0, vector);
}
LATENTKV_INLINE F32 multiply_add(F32 a, F32 b, F32 acc) {
  return a * b + acc;
}
LATENTKV_INLINE F32 maximum(F32 a, F32 b) {
  return a > b ? a : b;
}
LATENTKV_INLINE F32 square_root(F32 a) {
  return F32{std::sqrt(a[0]), std::sqrt(a[1]), std::sqrt(a[2]), std::sqrt(a[3])};
}
LATENTKV_INLINE float reduce_add(F32 a) {
  return (a[0] + a[2]) + (a[1] + a[3]);
}

LATENTKV_INLINE void reduce_add4(float* sums, const F32 (&four)[4]) {
  for (int index = 0; index < 4; ++index) {
    sums[index] = reduce_add(four[index]);
  }
}

LATENTKV_INLINE F32 keep_in_register(F32 a) {
  return a;
}

LATENTKV_INLINE F32 shift_to_exponent(F32 a) {
  using U32 = std::uint32_t __attribute__((vector_size(16)));
  return std::bit_cast<F32>(std::bit_cast<U32>(a) << kF32MantissaBits);
}

LATENTKV_INLINE void transpose(F32 (&rows)[kLanes]) {
  const F32 a = rows[0];
  const F32 b = rows[1];
  const F32 c = rows[2];
  const F32 d = rows[3];
  for (int lane = 0; lane < kLanes; ++lane) {
    rows[lane] = F32{a[lane], b[lane], c[lane], d[lane]};
  }
}

/// Value i of the result is convert(element i of `data`).
template <class Element, class Convert>
VecPair convert_vec_pair(const std::byte* data, const Convert& convert) {
  VecPair vec_pair{};
  for (int lane = 0; lane < kLanes; ++lane) {
    vec_pair.low[lane] = convert(read_unaligned<Element>(data, lane));
    vec_pair.high[lane] = convert(read_unaligned<Element>(data, kLanes + lane));
  }
  return vec_pair;
}

LATENTKV_INLINE F32 splat_f16(std::uint16_t bits) {
  return splat(f16_to_float(bits));
}

LATENTKV_INLINE VecPair load_f32(const std::byte* data) {
  return {read_unaligned<F32>(data, 0), read_unaligned<F32>(data, 1)};
}

LATENTKV_INLINE VecPair load_f16(const std::byte* data) {
  return convert_vec_pair<std::uint16_t>(data, f16_to_float);
}

LATENTKV_INLINE VecPair load_bf16(const std::byte* data) {
  return convert_vec_pair<std::uint16_t>(data, bf16_to_float);
}

LATENTKV_INLINE VecPair load_i8(const std::byte* data) {
  return convert_vec_pair<std::int8_t>(data,
                                       [](std::int8_t bits) { return static_cast<float>(bits); });
}

LATENTKV_INLINE VecPair load_i16(const std::byte* data) {
  return convert_vec_pair<std::int16_t>(data,
                                        [](std::int16_t bits) { return static_cast<float>(bits); });
}

inline VecPair load_e4m3_over_256(const std::byte* data) {
  return convert_vec_pair<std::uint8_t>(
      data, [](std::uint8_t bits) { return e4m3_to_float(bits) / 256; });
}

inline VecPair load_e4m3fnuz_over_128(const std::byte* data) {
  return convert_vec_pair<std::uint8_t>(
      data, [](std::uint8_t bits) { return e4m3fnuz_to_float(bits) / 128; });
}

inline void store_f16(std::byte* data, F32 vector) {
  for (int lane = 0; lane < kLanes; ++lane) {
    write_unaligned(data, lane, float_to_f16(vector[lane]));
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail

#endif
