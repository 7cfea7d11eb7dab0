// The vector primitives that the CPU kernels are written over. Each instruction set supplies:
//
//   kLanes, kRegisters       f32 values in a vector; vector registers
//   F32                      a vector, with the operators + - * /
//   Chunk                    two vectors of consecutive values: the unit of every row
//   splat, load, store       at any address aligned to one element
//   multiply_add(a, b, sum)  a * b + sum
//   maximum(a, b)            NaN if b is
//   sum_of_lanes(a)
//   low_bits_to_exponent(a)  each lane's bits, shifted left by 23
//   transpose(rows)          of kLanes vectors
//   load_f32, load_f16, load_bf16, load_i8, load_i16, load_e4m3_over_256, load_e4m3fnuz_over_128
//                            a Chunk from stored codes, at any alignment
//   splat_f16, store_f16
//
// Where LATENTKV_HAS_INT16_PRODUCTS is 1, also:
//
//   I32                      kLanes int32 sums, or kLanes pairs of int16; splat, load and store
//   multiply_add(a, b, sum)  for each lane: both products of the pairs, plus sum
//   pair_low_halves(a, b)    for each lane: the pair of a's and b's low 16 bits
//   load_low_halves(codes)   a Chunk whose lanes have stored int16 codes as their low 16 bits
//   squares_of_32_i8(codes)  their squares, summed into the lanes in any way
//   e4m3_over_256_as_f16, e4m3fnuz_over_128_as_f16
//                            a vector of kChunk f16 codes, which widen_f16 makes a Chunk
//   to_f32(sums), square_root(a)
#pragma once

#include <iterator>

#include "latentkv/detail/simd/avx2.hpp"
#include "latentkv/detail/simd/avx512.hpp"
#include "latentkv/detail/simd/neon.hpp"
#include "latentkv/detail/simd/portable.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

inline constexpr int kChunk = 2 * kLanes;

/// 1.5 * 2^23. Adding it to a small number rounds that to an integer, which is then the sum's low
/// bits in two's complement.
inline constexpr float kRoundingOffset = 12582912.0F;

LATENTKV_INLINE Chunk load_chunk(const float* values) {
  return {load(values), load(values + kLanes)};
}

LATENTKV_INLINE void store(float* values, const Chunk& chunk) {
  store(values, chunk.low);
  store(values + kLanes, chunk.high);
}

LATENTKV_INLINE Chunk operator*(const Chunk& chunk, F32 factor) {
  return {chunk.low * factor, chunk.high * factor};
}

LATENTKV_INLINE Chunk multiply_add(const Chunk& chunk, F32 factor, const Chunk& sum) {
  return {multiply_add(chunk.low, factor, sum.low), multiply_add(chunk.high, factor, sum.high)};
}

/// 2^x for x <= 0, within 2e-7. Exactly 1 at 0, and exactly 0 from -126.5 down.
LATENTKV_INLINE F32 exp2_nonpositive(F32 x) {
  // A minimax fit of (2^f - 1) / f on [-1/2, 1/2], highest power first.
  constexpr float kCoefficients[] = {0.00132647352F, 0.00967151753F, 0.0555073377F, 0.24022242F,
                                     0.693146978F};
  constexpr float kBiasedOffset = kRoundingOffset + kF32Bias;

  x = maximum(splat(-float{kF32Bias}), x);
  const F32 biased = x + splat(kBiasedOffset);
  const F32 fraction = x - (biased - splat(kBiasedOffset));
  F32 series = splat(kCoefficients[0]);
  LATENTKV_UNROLL
  for (int power = 1; power < std::ssize(kCoefficients); ++power) {
    series = multiply_add(series, fraction, splat(kCoefficients[power]));
  }
  return multiply_add(series, fraction, splat(1.0F)) * low_bits_to_exponent(biased);
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
