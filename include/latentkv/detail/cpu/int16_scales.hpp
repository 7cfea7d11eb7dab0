// Per-row int16 scales, chosen so that no dot product of two rows can overflow int32. The scale is
// max(L2 norm / kMaxInt16Norm, absmax / kMaxInt16Code), times a dither factor just above 1.
//
// The quantisation error grows with the square root of the width. So the dot product of a wide part
// is accumulated in two halves, the columns in the lower lanes and those in the upper lanes, and
// the limit on the norm applies to each half.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

#include "latentkv/detail/cpu/int16_dither.hpp"
#include "latentkv/detail/cpu/int16_readers.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The variance of the error of rounding to an integer.
inline constexpr float kRoundingVariance = 1.0F / 12;

constexpr bool uses_split_accumulator(std::ptrdiff_t vec_pairs) {
  constexpr int kMinWidth = 256;
  return vec_pairs * kVecPairLanes >= kMinWidth;
}

/// value = quantised * scale, and quantised = round(value * inv_scale).
struct RowScale {
  float scale;
  float inv_scale;
};

/// Whether the squared norm of a row with this scale is far from the limits of f32.
constexpr bool is_in_safe_range(float scale) {
  constexpr float kLimit = 1e14F;
  return scale > 1.0F / kLimit && scale < kLimit;
}

/// The slow path, for rows with outliers and rows whose squares overflow or underflow in f32.
/// `norm_scale` is `dither_factor` * L2 norm / kMaxInt16Norm as computed in f32. A zero row gets
/// scale 0, and a row that is not finite gets NaN.
template <class Reader>
[[gnu::noinline]] RowScale outlier_row_scale(const Reader& row, float norm_scale,
                                             float dither_factor) {
  float lanes[kVecPairLanes];
  double scale = norm_scale;
  if (!is_in_safe_range(norm_scale)) {
    double squares = 0.0;
    for (int vec_pair = 0; vec_pair < row.vec_pairs; ++vec_pair) {
      store(lanes, row[vec_pair]);
      for (const double value : lanes) {
        squares += value * value;
      }
    }
    scale = dither_factor * std::sqrt(squares) / kMaxInt16Norm;
  }
  if (scale < std::numeric_limits<float>::min()) return {0.0F, 0.0F};
  if (!(scale < std::numeric_limits<float>::max())) return {kNan, 0.0F};

  F32 absmax = splat(0.0F);
  for (int vec_pair = 0; vec_pair < row.vec_pairs; ++vec_pair) {
    const VecPair values = row[vec_pair];
    absmax = maximum(absmax,
                     maximum(maximum(values.low, -values.low), maximum(values.high, -values.high)));
  }
  store(lanes, absmax);
  const float absmax_scale = *std::max_element(lanes, lanes + kLanes) / kMaxInt16Code;
  scale = std::max<double>(scale, dither_factor * absmax_scale);
  return {static_cast<float>(scale), static_cast<float>(1.0 / scale)};
}

/// Computes the scales of up to kLanes rows at once, one in each lane. A scalar square root and
/// division for each row would stall the CPU.
class Int16RowScales {
 public:
  /// Rows with `split_acc` set must be added before the others.
  template <class Reader>
  LATENTKV_INLINE void add(const Reader& row, bool split_acc) {
    if constexpr (!Reader::kPrequantised) {
      squares_[count_++] = row.sum_squares();
      // Squares that mix lanes do not give the halves' norms. The whole norm bounds both halves.
      if (split_acc && Reader::kSquaresPerLane) split_acc_rows_ = count_;
    }
  }

  /// Call once, after the last `add`, with a Dither::scale_factor for each row.
  [[gnu::noinline]] void compute(F32 dither_factors) {
    if (count_ == 0) return;
    for (int row = count_; row < kLanes; ++row) {
      squares_[row] = splat(1.0F);
    }
    transpose(squares_);
    F32 halves[2] = {splat(0.0F), splat(0.0F)};
    F32 max_lane = splat(0.0F);
    F32 min_lane = squares_[0];
    LATENTKV_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      halves[lane / (kLanes / 2)] += squares_[lane];
      max_lane = maximum(max_lane, squares_[lane]);
      min_lane = min_lane < squares_[lane] ? min_lane : squares_[lane];
    }
    const F32 whole_row = halves[0] + halves[1];
    // The second term propagates NaN.
    const F32 max_half = maximum(halves[0], halves[1]) + whole_row * splat(0.0F);
    const F32 norm_squared =
        lane_indices() < splat(static_cast<float>(split_acc_rows_)) ? max_half : whole_row;
    const F32 scales = square_root(norm_squared) * (dither_factors * splat(1.0F / kMaxInt16Norm));
    store(dither_factors_, dither_factors);
    store(scales_, scales);
    store(inv_scales_, splat(1.0F) / scales);
    // No element's square exceeds its lane's sum. So unless one lane holds this fraction of the
    // squared norm, all quantised values fit, and the absmax is not needed.
    constexpr float kSafeFraction =
        (kMaxInt16Code / kMaxInt16Norm) * (kMaxInt16Code / kMaxInt16Norm);
    store(outlier_margins_, max_lane - norm_squared * splat(kSafeFraction));
    constexpr float kMinQuantLevels = 32;
    const F32 min_codes_squared = scales * scales * splat(kMinQuantLevels * kMinQuantLevels);
    store(small_lane_squares_, min_lane < min_codes_squared ? min_lane : splat(0.0F));
  }

  /// Whether outliers make the scale so large that the other columns get only a few quantisation
  /// levels, which can bias their errors. It is judged from the lane with the smallest norm, so a
  /// row of one vector pair is exempt.
  template <class Reader>
  LATENTKV_INLINE bool is_outlier_dominated(int index, const Reader& row) const {
    if constexpr (Reader::kPrequantised) {
      return false;
    } else {
      return small_lane_squares_[index] > 0 && row.vec_pairs > 1;
    }
  }

  /// The scale of `row`, which was added as number `index`.
  template <class Reader>
  LATENTKV_INLINE RowScale of(int index, const Reader& row) const {
    if constexpr (Reader::kPrequantised) {
      return {row.scale, 0.0F};
    } else {
      if (outlier_margins_[index] < 0 && is_in_safe_range(scales_[index]))
        return {scales_[index], inv_scales_[index]};
      return outlier_row_scale(row, scales_[index], dither_factors_[index]);
    }
  }

 private:
  F32 squares_[kLanes];
  float dither_factors_[kLanes];
  float scales_[kLanes];
  float inv_scales_[kLanes];
  float outlier_margins_[kLanes];
  float small_lane_squares_[kLanes];
  int count_ = 0;
  int split_acc_rows_ = 0;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
