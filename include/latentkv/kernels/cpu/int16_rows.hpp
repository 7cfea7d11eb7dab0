// Quantising rows to int16 so that no dot product of two of them can overflow 32 bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

#include "latentkv/kernels/cpu/rows.hpp"

#if LATENTKV_HAS_INT16_PRODUCTS

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// By Cauchy-Schwarz, two rows of at most this L2 norm have a product below 2^31, with room for
/// rounding. Scaling by the norm keeps far more bits than a bound on every element would.
inline constexpr float kLargestNorm = 46000.0F;
inline constexpr float kLargestCode = 32700.0F;

/// value = code * step, and code = value * inverse.
struct RowScale {
  float step = 0.0F;
  float inverse = 0.0F;
};

/// For rows whose squares overflow or vanish in f32. A zero row gets step 0, a non-finite one NaN.
[[gnu::noinline]] inline RowScale scale_of_extreme_row(const float* values, int width) {
  double squares = 0.0;
  for (int column = 0; column < width; ++column) {
    squares += static_cast<double>(values[column]) * values[column];
  }
  const double step = std::sqrt(squares) / kLargestCode;
  if (step < std::numeric_limits<float>::min()) return {};
  if (!(step < std::numeric_limits<float>::max())) return {kNan, 0.0F};
  return {static_cast<float>(step), static_cast<float>(1.0 / step)};
}

/// Decodes `row` into whole chunks at `values`, and finds its scale on the way.
inline RowScale decode_and_measure(const EncodedRow& row, float* values) {
  struct Sink {
    float* next;
    /// Two sets of sums take turns, to hide the latency of adding.
    Chunk squares;
    Chunk other_squares;

    LATENTKV_INLINE void take(const Chunk& chunk) {
      store(next, chunk);
      next += kChunk;
      const Chunk added{multiply_add(chunk.low, chunk.low, squares.low),
                        multiply_add(chunk.high, chunk.high, squares.high)};
      squares = other_squares;
      other_squares = added;
    }
  } sink{values, {}, {}};
  read_row(row, sink);
  if (row.data == nullptr) return {};

  const F32 squares =
      (sink.squares.low + sink.squares.high) + (sink.other_squares.low + sink.other_squares.high);
  // No element's square exceeds its lane's sum, which spares a search for the largest element.
  const float step_squared =
      std::max(sum_of_lanes(squares) * (1.0F / (kLargestNorm * kLargestNorm)),
               largest_lane(squares) * (1.0F / (kLargestCode * kLargestCode)));
  constexpr float kOrdinary = 1e28F;
  if (!(step_squared > 1.0F / kOrdinary && step_squared < kOrdinary)) [[unlikely]] {
    return scale_of_extreme_row(values, row.width);
  }
  const float step = square_root(step_squared);
  return {step, 1.0F / step};
}

/// Floats whose low 16 bits are the codes of `values`.
LATENTKV_INLINE Chunk quantise(const float* values, F32 inverse) {
  const F32 offset = splat(kRoundingOffset);
  return multiply_add(load_chunk(values), inverse, Chunk{offset, offset});
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
