// Estimates how far int16 rounding has moved each query row's output, so that the kernel can
// recompute the doubtful rows in f32.
//
// Rounding adds noise of deviation scale / sqrt(12) to each element of a query and a key. So the
// logit of key j has noise of deviation s_j, which is proportional to the product of their scales.
// With probabilities p and values v, the output o moves by the sum of p_j * noise_j * (v_j - o).
// RowErrors holds the sums that bound this. A masked key adds exactly 0 to each, so a row's
// estimate depends only on its own query and keys.
#pragma once

#include <cmath>
#include <numbers>

#include "latentkv/detail/cpu/int16_loader.hpp"
#include "latentkv/detail/cpu/softmax.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The variance of the error of rounding to an integer.
inline constexpr float kRoundingVariance = 1.0F / 12;

/// The maximum L2 norm of the int16 codes of one part of a row.
constexpr float max_code_norm(bool in_halves) {
  return in_halves ? kMaxInt16Norm * std::numbers::sqrt2_v<float> : kMaxInt16Norm;
}

/// The constants of the estimate for one shape and cache format.
struct NoiseModel {
  /// The deviation of a natural logit's noise is `logit_noise` times the sum, over the key and rope
  /// parts, of the query's weight times the key's scale.
  float logit_noise;
  float rope_weight;     ///< The rope part's noise relative to the key part's, at equal scales.
  float value_norm;      ///< The maximum norm of a value's codes.
  float value_variance;  ///< The expected squared norm of a value's rounding error, in codes.

  NoiseModel(const AttentionShape& shape, const RowLayout& layout) {
    const bool in_halves = accumulates_in_halves(ceil_div(shape.key_dim(), kChunk));
    const float query_norm = max_code_norm(in_halves);
    const float key_norm = max_code_norm(in_halves && scales_halves(layout));
    const float key_noise = std::hypot(query_norm, key_norm);
    logit_noise = key_noise * std::sqrt(kRoundingVariance) * std::numbers::ln2_v<float>;
    rope_weight = std::hypot(kMaxInt16Norm, kMaxInt16Norm) / key_noise;
    value_norm = shape.values_alias_keys() ? key_norm : kMaxInt16Norm;
    value_variance = static_cast<float>(shape.value_dim()) * kRoundingVariance;
  }
};

/// Turns the scale of one part of a query, which includes softmax_scale_log2, into its weight in
/// the estimate.
inline float query_noise_weight(float scale) {
  // A part too small for a normal scale is quantised to zeros. This weight covers that loss.
  constexpr float kMinWeight = 1e-25F;
  // Up to here, a key too small for a normal scale cannot matter, and no weight times a key's scale
  // overflows. A larger query is always recomputed.
  constexpr float kMaxWeight = 1.0F;
  return std::abs(scale) <= kMaxWeight ? std::abs(scale) + kMinWeight : kInfinity;
}

/// One key tile's terms of RowErrors, for kLanes rows.
class TileErrors {
 public:
  LATENTKV_INLINE TileErrors(const float* key_weights, const float* rope_weights)
      : key_weights_(load(key_weights)), rope_weights_(load(rope_weights)) {}

  /// `scaled_prob` is `prob` times the scale of the key's value.
  LATENTKV_INLINE void add_key(F32 prob, F32 scaled_prob, float key_scale, float rope_scale) {
    const F32 noise =
        multiply_add(key_weights_, splat(key_scale), rope_weights_ * splat(rope_scale));
    const F32 output_noise = scaled_prob * noise;
    logit_ = multiply_add(prob, noise, logit_);
    correlated_ = correlated_ + output_noise;
    variance_ = multiply_add(output_noise, output_noise, variance_);
  }

  /// Rescales the rows' errors and adds this tile's. `squared_probs` bounds the sum of the squared
  /// scaled probabilities, and `prob_scale` is the scale that they are quantised with.
  LATENTKV_INLINE void add_to(const RowErrors& errors, int first_row, F32 rescale,
                              const NoiseModel& model, F32 squared_probs, F32 prob_scale) const {
    const F32 output_noise = splat(model.logit_noise * model.value_norm);
    const F32 prob_noise = prob_scale * splat(model.value_norm);
    const F32 variance = variance_ * output_noise * output_noise +
                         squared_probs * splat(model.value_variance) +
                         prob_noise * prob_noise * splat(kTileKeys * kRoundingVariance);
    accumulate(errors.logit + first_row, rescale, logit_ * splat(model.logit_noise));
    accumulate(errors.correlated + first_row, rescale, correlated_ * output_noise);
    accumulate(errors.variance + first_row, rescale * rescale, variance);
  }

 private:
  LATENTKV_INLINE static void accumulate(float* sums, F32 rescale, F32 term) {
    store(sums, multiply_add(load(sums), rescale, term));
  }

  F32 key_weights_;
  F32 rope_weights_;
  F32 logit_ = splat(0.0F);
  F32 correlated_ = splat(0.0F);
  F32 variance_ = splat(0.0F);
};

/// The estimate weights each key by its computed probability, which says nothing once the logit's
/// noise nears 1. A row that sees a key with more noise than this is always recomputed.
inline constexpr float kMaxKeyNoise = 0.25F;

/// Whether a row's estimated error, over all its keys, is within `fast`'s bound of 6e-3.
inline bool is_within_bound(const AttentionShape& shape, const SoftmaxState& state, int row) {
  // Two keys that share the attention give the widest tail. The bound is then four deviations away.
  constexpr float kMaxDeviation = 2e-3F;
  // A query's rounding is the same for all keys, so it does not average out where values are
  // correlated with keys. Latents always are. For separate values the limit is wider, since long
  // contexts of uncorrelated values exceed the narrow one and are accurate.
  const float max_correlated = shape.values_alias_keys() ? 5e-3F : 4e-2F;
  // Between these norms, no square that matters to the estimate underflows or overflows.
  constexpr float kMinNorm = 1e-8F;
  constexpr float kMaxNorm = 1e18F;

  if (state.row_sum[row] == 0.0F && state.errors.variance[row] == 0.0F) return true;
  const float* const acc = state.acc + row * state.stride;
  Chunk squares{splat(0.0F), splat(0.0F)};
  for (int column = 0; column < shape.value_dim(); column += kChunk) {
    squares = add_squares(load_chunk(acc + column), squares);
  }
  const float norm = std::sqrt(reduce_add(squares.low + squares.high));
  return norm > kMinNorm && norm < kMaxNorm &&
         state.errors.logit[row] <= kMaxDeviation * state.row_sum[row] &&
         state.errors.correlated[row] <= max_correlated * norm &&
         std::sqrt(state.errors.variance[row]) <= kMaxDeviation * norm;
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
