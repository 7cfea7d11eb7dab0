// The step between the softmax and PV of AmxBf16Gemms: splits the probabilities into bf16 tiles,
// picks the blocks of rows whose PV is worth computing, and checks each row's result.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/amx_bf16_keys.hpp"
#include "latentkv/detail/cpu/int16_error.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Lives in a worker's scratch memory. `reset` comes first, and `set_skip_budget` before each
/// range.
///
/// Of RowErrors it keeps `skipped`, and in `logit` the sum of the probabilities that came from bf16
/// products. That is infinite for a row whose query the products cannot take.
class AmxBf16Probs {
 public:
  /// One block's tiles are [kSteps, high and low, kAmxWords].
  static constexpr std::ptrdiff_t kBlockWords = 2 * kAmxWords * AmxBf16Keys::kSteps;

  void reset(int rows, float value_scale) {
    rows_ = rows;
    value_scale_ = value_scale;
  }

  void add_query(int row, bool is_in_range) { query_flags_[row] = is_in_range ? 1 : kInfinity; }

  /// The range that follows may spend `share` of each row's budget for skipping.
  void set_skip_budget(float share) {
    skip_budget_ = share * kSkipBudget;
    key_tiles_ = 0;
    std::fill_n(max_pv_norm_, round_up(rows_, kLanes), 0.0F);
  }

  void start_key_tile(KeyBits visible) {
    ++key_tiles_;
    tile_keys_ = bounding_range(visible, AmxBf16Keys::kStepKeys);
    pv_blocks_ = 0;
  }

  /// A bit for each block of kAmxRows rows that needs PV.
  std::uint32_t pv_blocks() const { return pv_blocks_; }

  /// Takes the probabilities [keys, kLogitsStride] of one block of rows, and writes its `tiles`.
  [[gnu::noinline]] void prepare(const float* probs, int first_row, KeyRange keys,
                                 const SoftmaxUpdate& update, AmxBf16Keys& key_tile,
                                 const RowErrors& errors, std::int32_t* tiles) {
    float* const bf16_sum = errors.logit + first_row;
    store(bf16_sum, multiply_add(update.tile_sum, load(query_flags_ + first_row),
                                 load(bf16_sum) * update.rescale));
    if (skip_budget_ > 0 && try_to_skip(probs, first_row, keys, update, key_tile, errors)) return;
    pv_blocks_ |= 1U << (first_row / kAmxRows);
    const int first_step = keys.begin / AmxBf16Keys::kStepKeys;
    for (int step = first_step; step * AmxBf16Keys::kStepKeys < keys.end; ++step) {
      pack_step(probs, step * AmxBf16Keys::kStepKeys, keys, tiles + 2 * kAmxWords * step);
    }
  }

  static bool is_query_in_range(const SoftmaxState& state, int row) {
    return state.errors.logit[row] < kInfinity;
  }

  static bool is_accurate(const AttentionShape& shape, const SoftmaxState& state, int row) {
    // Between these norms, neither the products nor the squares of the values leave f32's range.
    constexpr float kMinNorm = 1e-8F;
    constexpr float kMaxNorm = 1e18F;
    // Without a sum, the logits may have overflowed.
    if (state.errors.logit[row] == 0.0F) return state.row_sum[row] != 0.0F;
    const float norm = accumulator_norm(state, row, shape.value_dim());
    return norm > kMinNorm && norm < kMaxNorm && is_query_in_range(state, row) &&
           state.errors.skipped[row] <= kMaxSkipError * norm;
  }

 private:
  /// Whether the block's budget covers this key tile. If so, its rows are charged for it.
  bool try_to_skip(const float* probs, int first_row, KeyRange keys, const SoftmaxUpdate& update,
                   AmxBf16Keys& key_tile, const RowErrors& errors) {
    // The values' norms cost a pass over them, so they are computed only where a skip is likely, or
    // where the largest p * |v| is: at the sink, the latest keys and the first key tile, and at a
    // new row max.
    constexpr int kLeadingKeyTiles = 3;
    constexpr float kNewMaxRescale = 0.25F;
    const F32 max_before = load(max_pv_norm_ + first_row) * update.rescale;
    const F32 skipped_before = load(errors.skipped + first_row) * update.rescale;
    store(max_pv_norm_ + first_row, max_before);
    store(errors.skipped + first_row, skipped_before);
    const bool is_negligible = is_below(update.tile_sum, splat(skip_budget_), first_row);
    const bool has_new_max = !is_below(splat(kNewMaxRescale), update.rescale, first_row);
    if (!is_negligible && !has_new_max && key_tiles_ > kLeadingKeyTiles) return false;

    const float* const norms = key_tile.value_norms(tile_keys_);
    F32 sum = splat(0.0F);
    F32 largest = splat(0.0F);
    for (int key = keys.begin; key < keys.end; key += 2) {
      const F32 even = load(probs + key * kLogitsStride) * splat(norms[key]);
      const F32 odd = load(probs + (key + 1) * kLogitsStride) * splat(norms[key + 1]);
      sum = sum + (even + odd);
      largest = maximum(largest, maximum(even, odd));
    }
    const F32 scale = splat(std::abs(value_scale_));
    const F32 max_after = maximum(max_before, largest * scale);
    const F32 skipped_after = multiply_add(sum, scale, skipped_before);
    store(max_pv_norm_ + first_row, max_after);
    if (!is_below(skipped_after, max_after * splat(skip_budget_), first_row)) return false;
    store(errors.skipped + first_row, skipped_after);
    return true;
  }

  /// Whether a < b in every lane that holds one of the tile's rows.
  LATENTKV_INLINE bool is_below(F32 a, F32 b, int first_row) const {
    const unsigned lanes = (1U << std::min(rows_ - first_row, kLanes)) - 1;
    return (_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ) & lanes) == lanes;
  }

  /// Turns kStepKeys keys' probabilities, with a row in each lane, into the rows of two tiles.
  LATENTKV_INLINE void pack_step(const float* probs, int first_key, KeyRange keys,
                                 std::int32_t* tiles) const {
    const F32 scale = splat(value_scale_);
    F32 high[kLanes];
    F32 low[kLanes];
    LATENTKV_UNROLL
    for (int word = 0; word < kLanes; ++word) {
      const int key = first_key + 2 * word;
      high[word] = low[word] = splat(0.0F);
      if (key < keys.begin || key >= keys.end) continue;
      const Bf16Split even = split_to_bf16(load(probs + key * kLogitsStride) * scale);
      const Bf16Split odd = split_to_bf16(load(probs + (key + 1) * kLogitsStride) * scale);
      high[word] = pack_high16(even.high, odd.high);
      low[word] = pack_high16(even.low, odd.low);
    }
    transpose_to_lanes(high, kLanes, kLanes, tiles);
    transpose_to_lanes(low, kLanes, kLanes, tiles + kAmxWords);
  }

  float query_flags_[kMaxTileRows];
  float max_pv_norm_[kMaxTileRows];  ///< The largest p * |v| so far, of those that were computed.
  float value_scale_;
  float skip_budget_;
  int rows_;
  int key_tiles_;  ///< Started in this range.
  KeyRange tile_keys_;
  std::uint32_t pv_blocks_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
