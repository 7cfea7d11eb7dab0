// The vector primitives that the CPU kernels are written over. Each instruction set supplies:
//
//   kLanes, kRegisters       f32 values in a vector; vector registers
//   F32                      a vector, with the operators + - * /
//   VecPair                  two vectors of consecutive values; rows are processed in these
//   splat, load, store       at any address aligned to one element
//   multiply_add(a, b, acc)  a * b + acc
//   maximum(a, b)            NaN if b is NaN
//   square_root(a)
//   reduce_add(a)            the horizontal sum
//   reduce_add4(sums, four)  stores the horizontal sums of four vectors
//   keep_in_register(a)      a, which the compiler may not reload from memory for each use
//   shift_to_exponent(a)     each lane's bits, shifted left by 23
//   transpose(rows)          transposes kLanes vectors in place
//   load_f32, load_f16, load_bf16, load_i8, load_i16, load_e4m3_over_256, load_e4m3fnuz_over_128
//                            kVecPairLanes elements at any alignment, converted to a VecPair
//   splat_f16, store_f16
//
// Where LATENTKV_HAS_INT16_GEMM is 1, also:
//
//   I32                      kLanes int32, or kLanes pairs of int16; splat, load and store
//   multiply_add(a, b, acc)  for each lane: the dot product of the two int16 pairs, plus acc
//   I32Pair                  two I32
//   splat_two(words)         two words in memory, repeated
//   zip(a, b), unzip(a, b)   interleaves the lanes of two vectors within each 128 bits, and back
//   pack_low16(a, b)         for each lane: the pair of a's and b's low 16 bits
//   round_to_words(vec_pair) the nearest int16 codes, in *word order*: each 128 bits take four
//                            lanes of `low`, and then the same four of `high`
//   load_i16_words(data)     kVecPairLanes int16, in word order
//   interleave_low(a, b)     of two vectors in word order, the pairs of their codes from `low`;
//   interleave_high(a, b)    the same from `high`
//   sum_squares_32_i8(data)  the squares of 32 int8: lane i has columns 2i and 2i + 1 of each
//                            vector pair
//   zip_halves(a)            interleaves the lanes of the two halves of a vector
//   lanes_less(a, b)         a bit for each lane in which a < b
//   e4m3_over_256_as_f16, e4m3fnuz_over_128_as_f16
//                            one vector of f16 values, which convert_f16 makes a VecPair
//   to_f32(a)
#pragma once

#include <iterator>

#include "latentkv/detail/simd/avx2.hpp"
#include "latentkv/detail/simd/avx512.hpp"
#include "latentkv/detail/simd/neon.hpp"
#include "latentkv/detail/simd/portable.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

inline constexpr int kVecPairLanes = 2 * kLanes;

/// 1.5 * 2^23. Adding this to a small number rounds the number to an integer, and leaves that
/// integer in the sum's low bits, in two's complement.
inline constexpr float kF32RoundingMagic = 12582912.0F;

LATENTKV_INLINE VecPair load_vec_pair(const float* values) {
  return {load(values), load(values + kLanes)};
}

LATENTKV_INLINE void store(float* values, const VecPair& vec_pair) {
  store(values, vec_pair.low);
  store(values + kLanes, vec_pair.high);
}

LATENTKV_INLINE VecPair operator*(const VecPair& vec_pair, F32 factor) {
  return {vec_pair.low * factor, vec_pair.high * factor};
}

LATENTKV_INLINE VecPair multiply_add(const VecPair& vec_pair, F32 factor, const VecPair& acc) {
  return {multiply_add(vec_pair.low, factor, acc.low),
          multiply_add(vec_pair.high, factor, acc.high)};
}

LATENTKV_INLINE VecPair add_squares(const VecPair& values, const VecPair& acc) {
  return {multiply_add(values.low, values.low, acc.low),
          multiply_add(values.high, values.high, acc.high)};
}

/// 2^x for x <= 0, within 2e-7. Exactly 1 at 0, and exactly 0 from -95.5 down. That cut-off keeps
/// the product with any value above 1e-9 normal; subnormal products are very slow on Intel CPUs.
LATENTKV_INLINE F32 exp2_nonpositive(F32 x) {
  // A minimax fit of (2^f - 1) / f on [-1/2, 1/2], highest power first.
  constexpr float kCoefficients[] = {0.00132647352F, 0.00967151753F, 0.0555073377F, 0.24022242F,
                                     0.693146978F};
  // The exponent has a bias of kCutOff instead of 127, so that x = -kCutOff gives exactly 0. The
  // polynomial is scaled by 2^(127 - kCutOff) to compensate.
  constexpr int kCutOff = 96;
  constexpr float kBiasedOffset = kF32RoundingMagic + kCutOff;
  constexpr float kOne = 1U << (kF32Bias - kCutOff);

  x = maximum(splat(-float{kCutOff}), x);
  const F32 biased = x + splat(kBiasedOffset);
  const F32 fraction = x - (biased - splat(kBiasedOffset));
  F32 series = splat(kCoefficients[0] * kOne);
  LATENTKV_UNROLL
  for (int power = 1; power < std::ssize(kCoefficients); ++power) {
    series = multiply_add(series, fraction, splat(kCoefficients[power] * kOne));
  }
  return multiply_add(series, fraction, splat(kOne)) * shift_to_exponent(biased);
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
