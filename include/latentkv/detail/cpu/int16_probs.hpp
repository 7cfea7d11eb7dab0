// The step between the softmax and PV in int16: quantises the probabilities, accounts for each
// row's error, and picks the rows whose PV is worth computing.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numbers>
#include <utility>

#include "latentkv/detail/cpu/int16_error.hpp"
#include "latentkv/detail/cpu/mainloop.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The probabilities of the rows that need PV, one column for each.
struct CompactedProbs {
  const std::int32_t* words;  ///< [keys / 2, kLogitsStride]; stale outside the keys that rows see.
  const float* scales;
  const int* rows;  ///< The tile's row for each column.
  int count;
};

/// Lives in a worker's scratch memory. `reset` comes before each quantisation of the queries, and
/// `set_skip_budget` before each range.
template <class Layout>
class Int16Probs {
 public:
  void reset(const AttentionShape& shape) {
    model_ = NoiseModel(shape);
    aliased_ = shape.values_alias_keys();
    max_query_noise_ = 0.0F;
    max_key_part_ = 0.0F;
    max_rope_part_ = 0.0F;
  }

  void add_query(int row, float key_scale, float rope_scale) {
    key_noise_[row] = query_noise(key_scale, model_.key_noise);
    rope_noise_[row] = query_noise(rope_scale, model_.rope_noise);
    max_query_noise_ = std::max({max_query_noise_, key_noise_[row], rope_noise_[row]});
  }

  void add_micro_tile(const KeyScales& scales, int first_key) {
    for (int key = first_key; key < first_key + Layout::kMicroTileKeys; ++key) {
      max_key_part_ = std::max(max_key_part_, scales.key.noise[key]);
      max_rope_part_ = std::max(max_rope_part_, scales.rope.noise[key]);
    }
  }

  /// Starts a range, which may spend `share` of each row's budget for skipping.
  void set_skip_budget(float share, int rows) {
    skip_budget_ = share * kSkipBudget;
    skipped_tiles_ = 0;
    std::fill_n(max_pv_norm_, round_up(rows, kLanes), 0.0F);
    std::fill_n(correlated_, round_up(rows, kLanes), 0.0F);
  }

  /// Multiplies the probabilities of kLanes rows by the values' scales, and quantises the result.
  /// Quantised values are below 2^15, so a row's quantised probabilities may sum to nearly 2^16
  /// before PV can overflow int32. A row that needs no PV gets scale 0.
  [[gnu::noinline]] void quantise_rows(float* logits, const KeyScales& key_scales, int first_row,
                                       KeyRange keys, F32 rescale, const RowErrors& errors) {
    constexpr float kMaxProbSum = 65000.0F;
    float* const probs = logits + first_row;
    F32 prob_sum = splat(0.0F);
    F32 max_prob = splat(0.0F);
    F32 weight_sum = splat(0.0F);
    F32 weight_squares = splat(0.0F);
    const PartScales& values = aliased_ ? key_scales.key : key_scales.value;
    TileErrors tile_errors(key_noise_ + first_row, rope_noise_ + first_row);
    for (int key = keys.begin; key < keys.end; ++key) {
      const F32 prob = load(probs + key * kLogitsStride);
      const F32 scaled_prob = prob * splat(values.scale[key]);
      store(probs + key * kLogitsStride, scaled_prob);
      prob_sum += scaled_prob;
      max_prob = maximum(max_prob, scaled_prob);
      const F32 weight = prob * splat(values.norm[key]);
      weight_sum += weight;
      weight_squares = multiply_add(weight, weight, weight_squares);
      tile_errors.add_key(prob, weight, key_scales.key.noise[key], key_scales.rope.noise[key]);
    }
    const F32 scale =
        maximum(max_prob * splat(1.0F / kMaxInt16Code), prob_sum * splat(1.0F / kMaxProbSum));
    tile_errors.add_to(errors, correlated_, first_row, rescale, model_,
                       {prob_sum, max_prob, scale, Layout::kKeys});
    const F32 needed_scale = skip_negligible_rows(first_row, rescale, weight_sum,
                                                  square_root(weight_squares), scale, errors);
    store(scales_ + first_row, needed_scale);
    if (reduce_add(needed_scale) == 0.0F) return;

    const F32 inv_scale = splat(1.0F) / maximum(scale, splat(std::numeric_limits<float>::min()));
    const F32 magic = splat(kF32RoundingMagic);
    const float* const offsets = key_scales.dither.of_probs;
    for (int key = keys.begin; key < keys.end; key += 2) {
      const float* const pair = probs + key * kLogitsStride;
      const F32 even = multiply_add(load(pair), inv_scale, splat(offsets[key]));
      const F32 odd = multiply_add(load(pair + kLogitsStride), inv_scale, splat(offsets[key + 1]));
      store(words_ + key / 2 * kLogitsStride + first_row, pack_low16(even + magic, odd + magic));
    }
  }

  /// Gives an infinite error to each row that sees a key with more than kMaxKeyNoise.
  void flag_noisy_keys(const KeyScales& scales, const KeyTileMask& tile_mask, int rows,
                       const RowErrors& errors) const {
    if (max_query_noise_ * (max_key_part_ + max_rope_part_) < kMaxKeyNoise / 2) return;
    for (int row = 0; row < rows; ++row) {
      if (!is_noisy(row, max_key_part_, max_rope_part_)) continue;
      for (KeyBits rest = tile_mask.of_row(row); rest != 0; rest &= rest - 1) {
        const int key = std::countr_zero(rest);
        if (is_noisy(row, scales.key.noise[key], scales.rope.noise[key])) {
          errors.variance[row] = kInfinity;
          break;
        }
      }
    }
  }

  /// Whether over 1/8 of the rows are likely to fail the error check, so that restarting in f32 is
  /// cheaper.
  bool should_fall_back(const SoftmaxState& state, int rows, int value_dim) const {
    int failing = 0;
    for (int row = 0; row < rows; ++row) {
      const bool cancels = query_error_exceeds(kMaxCorrelatedError, state, row, value_dim);
      failing += cancels || has_noisy_logits(state, row) ? 1 : 0;
    }
    return failing * 8 > rows;
  }

  /// Whether a row has used most of its limit for the query's rounding error.
  bool should_requantise(const SoftmaxState& state, int rows, int value_dim) const {
    // The error can grow by a factor of sqrt(2) before the next check.
    constexpr float kLimit = kMaxCorrelatedError / std::numbers::sqrt2_v<float>;
    for (int row = 0; row < rows; ++row) {
      if (query_error_exceeds(kLimit, state, row, value_dim)) return true;
    }
    return false;
  }

  /// Adds the error of the current quantisation of the queries to `errors`.
  void flush_query_errors(const RowErrors& errors, int rows) {
    for (int row = 0; row < rows; ++row) {
      errors.correlated[row] =
          add_in_quadrature(errors.correlated[row], std::exchange(correlated_[row], 0.0F));
    }
  }

  /// Whether the next key tile is likely to need PV. If not, its values are loaded only on demand.
  bool expects_pv() const { return skipped_tiles_ < 2; }

  /// Compacts the rows that need PV into adjacent columns, by moving the last such row into each
  /// gap. Loads the values if that was deferred.
  CompactedProbs prepare_pv(const Layout& key_tile, const KeyTileArgs& step) {
    int first = 0;
    int end = step.tile.rows;
    while (first < end && scales_[first] == 0.0F)
      ++first;
    for (int column = first; column < end; ++column) {
      while (end > column && scales_[end - 1] == 0.0F)
        --end;
      if (column == end) break;
      rows_[column] = scales_[column] == 0.0F ? move_column(--end, column) : column;
    }
    if (first == end) {
      ++skipped_tiles_;
      return {};
    }
    if (!expects_pv()) load_values(key_tile, step);
    skipped_tiles_ = 0;
    return {words_ + first, scales_ + first, rows_ + first, end - first};
  }

 private:
  /// `limit` is relative to the output's norm. That is estimated as max(|acc|, `max_pv_norm_`),
  /// which counts a dominant key that is not accumulated yet.
  bool query_error_exceeds(float limit, const SoftmaxState& state, int row, int value_dim) const {
    const float min_norm =
        add_in_quadrature(state.errors.correlated[row], correlated_[row]) / limit;
    return min_norm > max_pv_norm_[row] && min_norm > accumulator_norm(state, row, value_dim);
  }

  static void load_values(const Layout& key_tile, const KeyTileArgs& step) {
    if (step.cache.layout.stored_value_dim() > 0) return;
    const KeyRange keys = bounding_range(step.mask.any(), Layout::kMicroTileKeys);
    for (int key = keys.begin; key < keys.end; key += Layout::kMicroTileKeys) {
      load_int16_micro_tile(step.cache, step.key_tile, key, true, key_tile, step.prefetcher);
    }
  }

  /// Returns `scale`, with 0 for each row whose budget still covers this key tile, and charges
  /// those rows. A weight is a probability times its value's PartScales::norm.
  LATENTKV_INLINE F32 skip_negligible_rows(int first_row, F32 rescale, F32 weight_sum,
                                           F32 weight_norm, F32 scale, const RowErrors& errors) {
    const F32 value_norm = splat(model_.value_norm);
    const F32 max_term =
        maximum(load(max_pv_norm_ + first_row) * rescale, weight_norm * value_norm);
    store(max_pv_norm_ + first_row, max_term);
    const F32 before = load(errors.skipped + first_row) * rescale;
    const F32 after = multiply_add(weight_sum, value_norm, before);
    const auto is_negligible = after < max_term * splat(skip_budget_);
    store(errors.skipped + first_row, is_negligible ? after : before);
    return is_negligible ? splat(0.0F) : scale;
  }

  bool is_noisy(int row, float key_part, float rope_part) const {
    return key_noise_[row] * key_part + rope_noise_[row] * rope_part > kMaxKeyNoise;
  }

  /// Returns `from`.
  int move_column(int from, int to) {
    scales_[to] = scales_[from];
    for (std::ptrdiff_t word = 0; word < Layout::kKeys / 2; ++word) {
      words_[word * kLogitsStride + to] = words_[word * kLogitsStride + from];
    }
    return from;
  }

  std::int32_t words_[Layout::kKeys / 2 * kLogitsStride];
  float scales_[kMaxTileRows];
  int rows_[kMaxTileRows];
  float key_noise_[kMaxTileRows];
  float rope_noise_[kMaxTileRows];
  float max_pv_norm_[kMaxTileRows];  ///< The largest L2 norm of a key tile's p * |v| so far.
  /// The errors that add linearly, since the queries were last quantised.
  float correlated_[kMaxTileRows];
  NoiseModel model_;
  bool aliased_;  ///< Whether values alias keys.
  float skip_budget_;
  int skipped_tiles_;  ///< How many of the latest key tiles no row needed.
  // Maxima over the rows and over the keys loaded so far, which spare most key tiles a search.
  float max_query_noise_;
  float max_key_part_;
  float max_rope_part_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
