// `fast` leaves a key tile out of a row's PV while the error stays within a strict bound. With
// probabilities p and values v, the output moves by at most the sum of p * |v| over the skipped
// keys, which RowErrors::skipped holds.
#pragma once

#include <algorithm>
#include <cmath>

#include "latentkv/detail/cpu/softmax.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The max relative error that skipping may add to a row.
inline constexpr float kMaxSkipError = 1e-3F;
/// The output's norm is not known while keys are skipped, so the largest contribution so far
/// stands in for it. This smaller budget leaves room for values that partly cancel.
inline constexpr float kSkipBudget = 4e-4F;

inline float accumulator_norm(const SoftmaxState& state, int row, int value_dim) {
  const float* const acc = state.acc + row * state.stride;
  VecPair squares{splat(0.0F), splat(0.0F)};
  for (int column = 0; column < value_dim; column += kVecPairLanes) {
    squares = add_squares(load_vec_pair(acc + column), squares);
  }
  return std::sqrt(reduce_add(squares.low + squares.high));
}

/// Whether a row's skipped keys are negligible beside `norm`, its accumulator_norm. False too where
/// that is so extreme that the squares in an error estimate may have underflowed or overflowed.
inline bool is_skipping_within_bound(const RowErrors& errors, int row, float norm) {
  constexpr float kMinNorm = 1e-8F;
  constexpr float kMaxNorm = 1e18F;
  return norm > kMinNorm && norm < kMaxNorm && errors.skipped[row] <= kMaxSkipError * norm;
}

/// Decides for whole blocks of kLanes rows, in GEMMs that need the values' norms for nothing else.
/// Lives in a worker's scratch memory. `start_range` comes first. Use it under FlushToZero.
class BlockSkipper {
 public:
  /// The range may spend `share` of each row's budget.
  void start_range(float share, int rows) {
    budget_ = share * kSkipBudget;
    rows_ = rows;
    key_tiles_ = 0;
    std::fill_n(max_pv_norm_, round_up(rows, kLanes), 0.0F);
  }

  void start_key_tile() { ++key_tiles_; }

  /// Whether the block's budget covers this key tile. If so, its rows are charged for it. `probs`
  /// is the block's [keys, kLogitsStride]. `value_norms()` gives an L2 norm for each key, which
  /// `value_scale` multiplies.
  template <class ValueNorms>
  bool try_to_skip(const float* probs, int first_row, KeyRange keys, const SoftmaxUpdate& update,
                   const RowErrors& errors, float value_scale, const ValueNorms& value_norms) {
    if (budget_ == 0.0F) return false;
    const F32 max_before = load(max_pv_norm_ + first_row) * update.rescale;
    const F32 skipped_before = load(errors.skipped + first_row) * update.rescale;
    store(max_pv_norm_ + first_row, max_before);
    store(errors.skipped + first_row, skipped_before);
    if (!is_worth_norms(update, first_row)) return false;

    const float* const norms = value_norms();
    F32 sum = splat(0.0F);
    F32 squares = splat(0.0F);
    for (int key = keys.begin; key < keys.end; ++key) {
      const F32 weight = load(probs + key * kLogitsStride) * splat(norms[key]);
      sum = sum + weight;
      squares = multiply_add(weight, weight, squares);
    }
    const F32 scale = splat(std::abs(value_scale));
    const F32 max_after = maximum(max_before, square_root(squares) * scale);
    const F32 skipped_after = multiply_add(sum, scale, skipped_before);
    store(max_pv_norm_ + first_row, max_after);
    if (!is_below(skipped_after, max_after * splat(budget_), first_row)) return false;
    store(errors.skipped + first_row, skipped_after);
    return true;
  }

 private:
  /// The values' norms cost a pass over them, so they are computed only where a skip is likely, or
  /// where the largest p * |v| is: at the sink, the latest keys and the first key tile, and at a
  /// new row max.
  bool is_worth_norms(const SoftmaxUpdate& update, int first_row) const {
    constexpr int kLeadingKeyTiles = 3;
    constexpr float kNewMaxRescale = 0.25F;
    const bool is_negligible = is_below(update.tile_sum, splat(budget_), first_row);
    const bool has_new_max = !is_below(splat(kNewMaxRescale), update.rescale, first_row);
    return is_negligible || has_new_max || key_tiles_ <= kLeadingKeyTiles;
  }

  /// Whether a < b in every lane that holds one of the tile's rows.
  LATENTKV_INLINE bool is_below(F32 a, F32 b, int first_row) const {
    for (int lane = 0; lane < std::min(rows_ - first_row, kLanes); ++lane) {
      if (!(a[lane] < b[lane])) return false;
    }
    return true;
  }

  /// The largest L2 norm of a key tile's p * |v| so far, of those that were computed.
  float max_pv_norm_[kMaxTileRows];
  float budget_;
  int rows_;
  int key_tiles_;  ///< Started in this range.
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
