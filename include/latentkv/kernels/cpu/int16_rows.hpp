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

/// Whether the square of a row with this step is far from the limits of f32.
constexpr bool is_ordinary(float step) {
  constexpr float kLimit = 1e14F;
  return step > 1.0F / kLimit && step < kLimit;
}

/// The slow way to a scale, for rows with outliers and rows whose squares overflow or vanish in
/// f32. `norm_step` is the step that the L2 norm asks for, as far as f32 could tell. A zero row
/// gets step 0, and a row that is not finite NaN.
[[gnu::noinline]] inline RowScale scale_of_uneven_row(const float* values, int width,
                                                      float norm_step) {
  double step = norm_step;
  if (!is_ordinary(norm_step)) {
    double squares = 0.0;
    for (int column = 0; column < width; ++column) {
      squares += static_cast<double>(values[column]) * values[column];
    }
    step = std::sqrt(squares) / kLargestNorm;
  }
  if (step < std::numeric_limits<float>::min()) return {};
  if (!(step < std::numeric_limits<float>::max())) return {kNan, 0.0F};

  F32 largest = splat(0.0F);
  for (int column = 0; column < width; column += kChunk) {
    const Chunk chunk = load_chunk(values + column);
    const F32 magnitudes =
        maximum(maximum(chunk.low, -chunk.low), maximum(chunk.high, -chunk.high));
    largest = maximum(largest, magnitudes);
  }
  float lanes[kLanes];
  store(lanes, largest);
  step = std::max<double>(step, *std::max_element(lanes, lanes + kLanes) / kLargestCode);
  return {static_cast<float>(step), static_cast<float>(1.0 / step)};
}

/// Decodes `row` into whole chunks at `values`. Returns the sums of the squares in each lane.
[[gnu::noinline]] inline F32 decode_and_square(const EncodedRow& row, float* values) {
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
  return (sink.squares.low + sink.squares.high) +
         (sink.other_squares.low + sink.other_squares.high);
}

/// Up to kLanes rows in f32. Their scales are found together, one in each lane, since a square root
/// and a division for each row would leave the CPU waiting.
class DecodedRows {
 public:
  /// `buffer` has room for all rows that will be added, each rounded up to whole chunks.
  explicit DecodedRows(float* buffer) : next_(buffer) {}

  LATENTKV_INLINE void add(const EncodedRow& row) {
    values_[count_] = next_;
    widths_[count_] = row.data == nullptr ? 0 : row.width;
    squares_[count_++] = decode_and_square(row, next_);
    next_ += (row.width + kChunk - 1) & -kChunk;
  }

  /// Call once, after the last `add`.
  [[gnu::noinline]] void find_scales() {
    for (int row = count_; row < kLanes; ++row) {
      squares_[row] = splat(1.0F);
    }
    transpose(squares_);
    F32 total = squares_[0];
    F32 largest = squares_[0];
    LATENTKV_UNROLL
    for (int lane = 1; lane < kLanes; ++lane) {
      total = total + squares_[lane];
      largest = maximum(largest, squares_[lane]);
    }
    const F32 steps = square_root(total) * splat(1.0F / kLargestNorm);
    store(steps_, steps);
    store(inverses_, splat(1.0F) / steps);

    // No element's square exceeds its lane's sum. So unless one lane has this share of the total,
    // all codes fit, and the largest element need not be looked for.
    constexpr float kSafeShare = (kLargestCode / kLargestNorm) * (kLargestCode / kLargestNorm);
    float excess[kLanes];
    store(excess, largest - total * splat(kSafeShare));
    for (int row = 0; row < count_; ++row) {
      if (excess[row] < 0 && is_ordinary(steps_[row])) continue;
      const RowScale scale = scale_of_uneven_row(values_[row], widths_[row], steps_[row]);
      steps_[row] = scale.step;
      inverses_[row] = scale.inverse;
    }
  }

  const float* values(int row) const { return values_[row]; }
  float step(int row) const { return steps_[row]; }
  float inverse(int row) const { return inverses_[row]; }

 private:
  F32 squares_[kLanes];
  float steps_[kLanes];
  float inverses_[kLanes];
  const float* values_[kLanes];
  int widths_[kLanes];
  float* next_;
  int count_ = 0;
};

/// Floats whose low 16 bits are the codes of `values`.
LATENTKV_INLINE Chunk quantise(const float* values, F32 inverse) {
  const F32 offset = splat(kRoundingOffset);
  return multiply_add(load_chunk(values), inverse, Chunk{offset, offset});
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
