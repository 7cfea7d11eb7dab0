// Per-row int16 scales, chosen so that no dot product of two rows can overflow int32. The scale is
// max(L2 norm / kMaxInt16Norm, absmax / kMaxInt16Code).
//
// The quantisation error grows with the square root of the width. So the dot product of a wide part
// is accumulated in four *quarters*, and the limit on the norm applies to each. A quarter is the
// even or the odd words, in the lower or the upper half of every vector of words.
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

inline constexpr int kQuarters = 4;

constexpr bool uses_split_accumulator(std::ptrdiff_t vec_pairs) {
  constexpr int kMinWidth = 256;
  return vec_pairs * kVecPairLanes >= kMinWidth;
}

/// The max L2 norm of the codes of one part of a row, before they are rounded.
constexpr float max_code_norm(bool split_acc) {
  return split_acc ? 2 * kMaxInt16Norm : kMaxInt16Norm;
}

/// The scales of one part of several rows. A whole vector may be stored from any row on.
struct PartScales {
  static constexpr int kSize = kKeyBitsWidth + kLanes;

  float scale[kSize];  ///< value = code * scale
  float norm[kSize];   ///< The L2 norm over max_code_norm, which is at most `scale`.
  /// The root mean square of `scale` and `norm`. In a dot product, the query's rounding error meets
  /// the key's norm, and the key's error the query's norm. This stands for both terms.
  float noise[kSize];
};

/// Between these scales, a row's squared norm is far from the limits of f32.
inline constexpr float kMinSafeScale = 1e-14F;
inline constexpr float kMaxSafeScale = 1e14F;

/// The slow path, for rows with outliers and rows whose squares overflow or underflow in f32.
/// Corrects entry `index` of `scales`, and returns the inverse scale. A zero row gets scale 0, and
/// a row that is not finite gets NaN.
template <class Reader>
[[gnu::noinline]] float correct_row_scale(const Reader& row, bool split_acc, PartScales& scales,
                                          int index) {
  float lanes[kVecPairLanes];
  double scale = scales.scale[index];
  double norm = scales.norm[index];
  if (!(scale > kMinSafeScale && scale < kMaxSafeScale)) {
    double squares = 0.0;
    for (int vec_pair = 0; vec_pair < row.vec_pairs; ++vec_pair) {
      store(lanes, row[vec_pair]);
      for (const double value : lanes) {
        squares += value * value;
      }
    }
    scale = std::sqrt(squares) / kMaxInt16Norm;
    norm = std::sqrt(squares) / max_code_norm(split_acc);
  }
  const bool is_zero = scale < std::numeric_limits<float>::min();
  if (is_zero || !(scale < std::numeric_limits<float>::max())) {
    scales.scale[index] = scales.norm[index] = scales.noise[index] = is_zero ? 0.0F : kNan;
    return 0.0F;
  }

  F32 absmax = splat(0.0F);
  for (int vec_pair = 0; vec_pair < row.vec_pairs; ++vec_pair) {
    const VecPair values = row[vec_pair];
    absmax = maximum(absmax,
                     maximum(maximum(values.low, -values.low), maximum(values.high, -values.high)));
  }
  store(lanes, absmax);
  scale = std::max<double>(scale, *std::max_element(lanes, lanes + kLanes) / kMaxInt16Code);
  scales.scale[index] = static_cast<float>(scale);
  scales.norm[index] = static_cast<float>(norm);
  scales.noise[index] = static_cast<float>(std::sqrt((scale * scale + norm * norm) / 2));
  return static_cast<float>(1.0 / scale);
}

/// Computes the scales of one part of `Rows` rows at once, one in each lane. A scalar square root
/// and division for each row would stall the CPU.
template <int Rows>
class Int16RowScales {
 public:
  static_assert(Rows <= kLanes);

  /// The results go to `scales`, from entry `first` on. The next kLanes - Rows are overwritten.
  Int16RowScales(bool split_acc, PartScales& scales, int first)
      : scales_(scales), first_(first), split_acc_(split_acc) {}

  template <class Reader>
  LATENTKV_INLINE void add(int index, const Reader& row) {
    if constexpr (Reader::kPrequantised) {
      // The format limits the norm of the whole row, which has no rounding error.
      const float norm = row.scale * (kMaxInt16Norm / max_code_norm(split_acc_));
      scales_.scale[first_ + index] = row.scale;
      scales_.norm[first_ + index] = scales_.noise[first_ + index] = norm;
    } else {
      const RowSquares squares = row.sum_squares();
      squares_[index] = squares.sums;
      max_squares_[index] = squares.max;
    }
  }

  /// Call after the last `add`, unless the rows are prequantised.
  [[gnu::noinline]] void compute() {
    F32 squares[kLanes];
    LATENTKV_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      squares[row] = squares_[std::min(row, Rows - 1)];
    }
    transpose(squares);
    // In word order, lanes 0 and 1 of each four go to even words, and lanes 2 and 3 to odd ones.
    F32 quarters[kQuarters];
    LATENTKV_UNROLL
    for (int lane = 0; lane < kLanes; lane += 2) {
      F32& quarter = quarters[lane / (kLanes / 2) * 2 + lane % 4 / 2];
      const F32 word = squares[lane] + squares[lane + 1];
      quarter = lane % (kLanes / 2) < 4 ? word : quarter + word;
    }
    const F32 whole_row = (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
    const F32 max_quarter =
        maximum(maximum(quarters[0], quarters[1]), maximum(quarters[2], quarters[3]));
    const F32 mean = whole_row * splat(split_acc_ ? 1.0F / kQuarters : 1.0F);
    // `maximum` propagates NaN from its second operand.
    const F32 max = maximum(max_quarter, mean);

    const F32 unit = splat(1.0F / kMaxInt16Norm);
    const F32 scales = square_root(max) * unit;
    store(inv_scales_, splat(1.0F) / maximum(scales, splat(kMinSafeScale)));
    store(scales_.scale + first_, scales);
    store(scales_.norm + first_, square_root(mean) * unit);
    store(scales_.noise + first_, square_root((max + mean) * splat(0.5F)) * unit);
    constexpr float kCodeShare = kMaxInt16Code / kMaxInt16Norm;
    store(square_limits_, max * splat(kCodeShare * kCodeShare));
    safe_rows_ =
        lanes_less(splat(kMinSafeScale), scales) & lanes_less(scales, splat(kMaxSafeScale));
  }

  /// Call after `compute`. Completes the scales, and makes the row ready for `words`.
  template <class Reader>
  LATENTKV_INLINE void finish(int index, Reader& row) const {
    if constexpr (!Reader::kPrequantised) {
      const bool may_clip = lanes_less(splat(square_limits_[index]), max_squares_[index]) != 0;
      if (!may_clip && (safe_rows_ >> index & 1) != 0) [[likely]] {
        return row.set_inv_scale(inv_scales_[index]);
      }
      row.set_inv_scale(correct_row_scale(row, split_acc_, scales_, first_ + index));
    }
  }

 private:
  F32 squares_[Rows];
  F32 max_squares_[Rows];
  float inv_scales_[kLanes];
  float square_limits_[kLanes];  ///< The largest square whose code fits.
  unsigned safe_rows_ = 0;       ///< A bit for each row with a safe scale.
  PartScales& scales_;
  int first_;
  bool split_acc_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
