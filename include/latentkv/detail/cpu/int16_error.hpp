// Accounts for the error of `fast` in each query row, so that the kernel can recompute in f32 the
// rows that may exceed the bound. There are two sources: int16 rounding, and key tiles whose PV was
// skipped (pv_skipping.hpp).
//
// Rounding adds independent noise to each element of a query and a key (int16_dither.hpp). So the
// logit of key j has noise of standard deviation s_j, which is proportional to the query's scale
// and the key's PartScales::noise. With probabilities p and values v, the output o moves by the sum
// of p_j * noise_j * (v_j - o).
//
// The errors of different keys, values and probabilities add in quadrature. But all keys share the
// query's error and the DitherTable, and what follows from those adds linearly until the table is
// filled again and the query is quantised with it.
//
// RowErrors holds these sums. A masked key adds exactly 0 to each, so a row's estimate depends only
// on its own query and keys.
#pragma once

#include <cmath>
#include <numbers>

#include "latentkv/detail/cpu/int16_loader.hpp"
#include "latentkv/detail/cpu/pv_skipping.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The max standard deviation of a row's relative rounding error. Two keys that share the attention
/// give the widest tail, and the bound of 6e-3 is then four sigma away.
inline constexpr float kMaxRelativeStddev = 2e-3F;
/// The max of RowErrors::correlated, relative to the output. Where values follow their keys
/// exactly, the error's standard deviation is 0.71 of it, or 0.87 if every code of the query lies
/// halfway between two integers. 6e-3 is then 3.5 or 2.9 sigma away. Otherwise the error is far
/// smaller.
inline constexpr float kMaxCorrelatedError = 2.4e-3F;
/// The estimate weights each key by its computed probability, which says nothing once the logit's
/// noise nears 1. A row that sees a key with more noise than this is always recomputed.
inline constexpr float kMaxKeyNoise = 0.25F;

/// The constants of the estimate for one shape.
struct NoiseModel {
  /// A part adds this times the query's scale and the key's PartScales::noise to the standard
  /// deviation of a natural logit.
  float key_noise;
  float rope_noise;
  float value_norm;      ///< The max norm of a value's codes.
  float value_variance;  ///< The expected squared norm of a value's rounding error, in codes.

  explicit NoiseModel(const AttentionShape& shape) {
    const float key_norm =
        max_code_norm(uses_split_accumulator(ceil_div(shape.key_dim(), kVecPairLanes)));
    // Both the query and the key are rounded.
    const float natural_stddev = std::sqrt(2 * kRoundingVariance) * std::numbers::ln2_v<float>;
    key_noise = key_norm * natural_stddev;
    rope_noise = max_code_norm(false) * natural_stddev;
    value_norm = shape.values_alias_keys() ? key_norm : max_code_norm(false);
    value_variance = static_cast<float>(shape.value_dim()) * kRoundingVariance;
  }
};

/// The noise that one part of a query adds to a logit, for each unit of the key's
/// PartScales::noise. `scale` is the query's, times softmax_scale_log2.
inline float query_noise(float scale, float part_noise) {
  // A part too small for a normal scale is quantised to zeros. This much covers that loss.
  constexpr float kMinNoise = 1e-25F;
  // Below this limit, noise times a key's scale stays finite, and keys quantised to zero are
  // negligible. Above it the row is recomputed in f32.
  constexpr float kMaxNoise = 1e3F;
  const float noise = std::abs(scale) * part_noise;
  return noise <= kMaxNoise ? noise + kMinNoise : kInfinity;
}

/// One key tile's probabilities times their values' scales, for kLanes rows.
struct ScaledProbs {
  F32 sum;
  F32 max;
  F32 scale;    ///< What they are quantised with.
  float count;  ///< At least their number.
};

/// One key tile's terms of RowErrors, for kLanes rows.
class TileErrors {
 public:
  /// Takes each row's query_noise for the two parts.
  LATENTKV_INLINE TileErrors(const float* key_noise, const float* rope_noise)
      : key_noise_(load(key_noise)), rope_noise_(load(rope_noise)) {}

  /// `weight` is `prob` times the PartScales::norm of the key's value. The last two arguments are
  /// the PartScales::noise of its parts.
  LATENTKV_INLINE void add_key(F32 prob, F32 weight, float key_part, float rope_part) {
    // Keeps RowErrors::logit above 0, which tells a row in int16 from one in f32.
    const F32 min_noise = splat(1e-9F);
    const F32 noise = multiply_add(key_noise_, splat(key_part),
                                   multiply_add(rope_noise_, splat(rope_part), min_noise));
    const F32 output_noise = weight * noise;
    logit_ = multiply_add(prob, noise, logit_);
    key_correlated_ = multiply_add(weight, splat(key_part), key_correlated_);
    rope_correlated_ = multiply_add(weight, splat(rope_part), rope_correlated_);
    variance_ = multiply_add(output_noise, output_noise, variance_);
  }

  /// Rescales the rows' errors and adds this tile's. `correlated` [rows] is the sum of the errors
  /// that add linearly, since the queries were last quantised.
  LATENTKV_INLINE void add_to(const RowErrors& errors, float* correlated, int first_row,
                              F32 rescale, const NoiseModel& model,
                              const ScaledProbs& probs) const {
    const F32 value_norm = splat(model.value_norm);
    const F32 value_variance = splat(model.value_variance);
    const F32 prob_variance = probs.scale * probs.scale * splat(probs.count * kMaxRoundingVariance);
    const F32 variance = (variance_ + prob_variance) * value_norm * value_norm +
                         probs.max * probs.sum * value_variance;
    accumulate(errors.logit + first_row, rescale, logit_);
    // The two parts of a query are rounded independently.
    const F32 key_part = key_correlated_ * key_noise_ * value_norm;
    const F32 rope_part = rope_correlated_ * rope_noise_ * value_norm;
    // Two values round alike if they share a window.
    const F32 value_part_squared =
        probs.sum * probs.sum * value_variance * splat(1.0F / DitherTable::kWindows);
    accumulate(correlated + first_row, rescale,
               square_root(key_part * key_part + rope_part * rope_part + value_part_squared));
    store(errors.correlated + first_row, load(errors.correlated + first_row) * rescale);
    accumulate(errors.variance + first_row, rescale * rescale, variance);
  }

 private:
  LATENTKV_INLINE static void accumulate(float* sums, F32 rescale, F32 term) {
    store(sums, multiply_add(load(sums), rescale, term));
  }

  F32 key_noise_;
  F32 rope_noise_;
  F32 logit_ = splat(0.0F);
  F32 key_correlated_ = splat(0.0F);
  F32 rope_correlated_ = splat(0.0F);
  F32 variance_ = splat(0.0F);
};

/// Whether the logits of the keys so far are too noisy, whatever the values.
inline bool has_noisy_logits(const SoftmaxState& state, int row) {
  return !(state.errors.logit[row] <= kMaxRelativeStddev * state.row_sum[row] &&
           state.errors.variance[row] < kInfinity);
}

/// Whether a row's estimated error, over all its keys, is within `fast`'s bound of 6e-3.
inline bool is_within_bound(const AttentionShape& shape, const SoftmaxState& state, int row) {
  const RowErrors& errors = state.errors;
  if (errors.logit[row] == 0.0F && errors.variance[row] == 0.0F) return true;
  const float norm = accumulator_norm(state, row, shape.value_dim());
  return is_skipping_within_bound(errors, row, norm) && !has_noisy_logits(state, row) &&
         errors.correlated[row] <= kMaxCorrelatedError * norm &&
         std::sqrt(errors.variance[row]) <= kMaxRelativeStddev * norm;
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
