// Scaling rows to int16 so that no dot product of two of them can overflow 32 bits. The step is
// max(L2 norm / kLargestNorm, absmax / kLargestCode).
//
// The error grows with the square root of the width. So the products of a wide part are summed in
// two halves, the columns in the lower and in the upper lanes, and only a half's norm is limited.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <type_traits>

#include "latentkv/detail/cpu/int16_readers.hpp"

#if LATENTKV_HAS_INT16_PRODUCTS

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

constexpr bool is_summed_in_halves(std::ptrdiff_t chunks) {
  constexpr int kWide = 256;
  return chunks * kChunk >= kWide;
}

/// value = code * step, and code = value * inverse.
struct RowScale {
  float step;
  float inverse;
};

/// Whether the square of a row with this step is far from the limits of f32.
constexpr bool is_ordinary(float step) {
  constexpr float kLimit = 1e14F;
  return step > 1.0F / kLimit && step < kLimit;
}

/// The slow way to a scale, for rows with outliers and rows whose squares overflow or vanish in
/// f32. `norm_step` is the step that the L2 norm asks for, as far as f32 could tell. A zero row
/// gets step 0, and a row that is not finite NaN.
template <class Reader>
[[gnu::noinline]] RowScale scale_of_uneven_row(const Reader& row, float norm_step) {
  float lanes[kChunk];
  double step = norm_step;
  if (!is_ordinary(norm_step)) {
    double squares = 0.0;
    for (int chunk = 0; chunk < row.chunks; ++chunk) {
      store(lanes, row[chunk]);
      for (const double value : lanes) {
        squares += value * value;
      }
    }
    step = std::sqrt(squares) / kLargestNorm;
  }
  if (step < std::numeric_limits<float>::min()) return {0.0F, 0.0F};
  if (!(step < std::numeric_limits<float>::max())) return {kNan, 0.0F};

  F32 largest = splat(0.0F);
  for (int chunk = 0; chunk < row.chunks; ++chunk) {
    const Chunk values = row[chunk];
    largest = maximum(
        largest, maximum(maximum(values.low, -values.low), maximum(values.high, -values.high)));
  }
  store(lanes, largest);
  step = std::max<double>(step, *std::max_element(lanes, lanes + kLanes) / kLargestCode);
  return {static_cast<float>(step), static_cast<float>(1.0 / step)};
}

LATENTKV_INLINE F32 lane_numbers() {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  static_assert(std::size(kNumbers) >= kLanes);
  return load(kNumbers);
}

/// The scales of up to kLanes rows, one in each lane: a square root and a division for each row
/// would leave the CPU waiting.
class RowScales {
 public:
  /// Rows that are added `in_halves` come first.
  template <class Reader>
  LATENTKV_INLINE void add(const Reader& row, bool in_halves) {
    if constexpr (!std::is_same_v<Reader, Q16Reader>) squares_[count_++] = row.squares();
    // Q8Reader's squares do not keep to their lanes. The whole norm bounds both halves.
    if (in_halves && !std::is_same_v<Reader, Q8Reader>) halved_ = count_;
  }

  /// Call once, after the last `add`.
  [[gnu::noinline]] void find() {
    if (count_ == 0) return;
    for (int row = count_; row < kLanes; ++row) {
      squares_[row] = splat(1.0F);
    }
    transpose(squares_);
    F32 halves[2] = {splat(0.0F), splat(0.0F)};
    F32 largest = splat(0.0F);
    LATENTKV_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      halves[lane / (kLanes / 2)] += squares_[lane];
      largest = maximum(largest, squares_[lane]);
    }
    const F32 both = halves[0] + halves[1];
    const F32 larger = maximum(halves[0], halves[1]) + both * splat(0.0F);  // Keeps a NaN.
    const F32 total = lane_numbers() < splat(static_cast<float>(halved_)) ? larger : both;
    const F32 steps = square_root(total) * splat(1.0F / kLargestNorm);
    store(steps_, steps);
    store(inverses_, splat(1.0F) / steps);
    // No element's square exceeds its lane's sum. So unless one lane has this share of the total,
    // all codes fit, and the largest element need not be looked for.
    constexpr float kSafeShare = (kLargestCode / kLargestNorm) * (kLargestCode / kLargestNorm);
    store(excesses_, largest - total * splat(kSafeShare));
  }

  /// The scale of `row`, which was added as number `index`.
  template <class Reader>
  LATENTKV_INLINE RowScale of(int index, const Reader& row) const {
    if constexpr (std::is_same_v<Reader, Q16Reader>) {
      return {row.step, 0.0F};
    } else {
      if (excesses_[index] < 0 && is_ordinary(steps_[index]))
        return {steps_[index], inverses_[index]};
      return scale_of_uneven_row(row, steps_[index]);
    }
  }

 private:
  F32 squares_[kLanes];
  float steps_[kLanes];
  float inverses_[kLanes];
  float excesses_[kLanes];
  int count_ = 0;
  int halved_ = 0;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
