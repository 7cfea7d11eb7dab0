// Primitives for any CPU, on the compiler's generic vectors. simd.hpp says what each one does.
#pragma once

#include "latentkv/detail/simd/target.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_PORTABLE

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "latentkv/core/dtype.hpp"

#define LATENTKV_HAS_INT16_PRODUCTS 0

namespace latentkv::detail {
inline namespace LATENTKV_ISA {

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 16;

using F32 = float __attribute__((vector_size(16)));

struct Chunk {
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
LATENTKV_INLINE F32 multiply_add(F32 a, F32 b, F32 sum) {
  return a * b + sum;
}
LATENTKV_INLINE F32 maximum(F32 a, F32 b) {
  return a > b ? a : b;
}
LATENTKV_INLINE float sum_of_lanes(F32 a) {
  return (a[0] + a[2]) + (a[1] + a[3]);
}

LATENTKV_INLINE F32 low_bits_to_exponent(F32 a) {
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

/// The chunk whose value i is decode(code i).
template <class Code, class Decode>
Chunk decode_chunk(const std::byte* codes, const Decode& decode) {
  Chunk chunk{};
  for (int lane = 0; lane < kLanes; ++lane) {
    chunk.low[lane] = decode(read_unaligned<Code>(codes, lane));
    chunk.high[lane] = decode(read_unaligned<Code>(codes, kLanes + lane));
  }
  return chunk;
}

LATENTKV_INLINE F32 splat_f16(std::uint16_t code) {
  return splat(f16_to_float(code));
}

LATENTKV_INLINE Chunk load_f32(const std::byte* codes) {
  return {read_unaligned<F32>(codes, 0), read_unaligned<F32>(codes, 1)};
}

LATENTKV_INLINE Chunk load_f16(const std::byte* codes) {
  return decode_chunk<std::uint16_t>(codes, f16_to_float);
}

LATENTKV_INLINE Chunk load_bf16(const std::byte* codes) {
  return decode_chunk<std::uint16_t>(codes, bf16_to_float);
}

LATENTKV_INLINE Chunk load_i8(const std::byte* codes) {
  return decode_chunk<std::int8_t>(codes,
                                   [](std::int8_t code) { return static_cast<float>(code); });
}

LATENTKV_INLINE Chunk load_i16(const std::byte* codes) {
  return decode_chunk<std::int16_t>(codes,
                                    [](std::int16_t code) { return static_cast<float>(code); });
}

inline Chunk load_e4m3_over_256(const std::byte* codes) {
  return decode_chunk<std::uint8_t>(codes,
                                    [](std::uint8_t code) { return e4m3_to_float(code) / 256; });
}

inline Chunk load_e4m3fnuz_over_128(const std::byte* codes) {
  return decode_chunk<std::uint8_t>(
      codes, [](std::uint8_t code) { return e4m3fnuz_to_float(code) / 128; });
}

inline void store_f16(std::byte* codes, F32 vector) {
  for (int lane = 0; lane < kLanes; ++lane) {
    write_unaligned(codes, lane, float_to_f16(vector[lane]));
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail

#endif
