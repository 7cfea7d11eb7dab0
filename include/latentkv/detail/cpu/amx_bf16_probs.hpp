// The step between the softmax and PV of AmxBf16Gemms: splits the probabilities into bf16 tiles,
// picks the blocks of rows whose PV is worth computing, and checks each row's result.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/amx_bf16_keys.hpp"
#include "latentkv/detail/cpu/pv_skipping.hpp"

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

  void reset(float value_scale) { value_scale_ = value_scale; }

  void add_query(int row, bool is_in_range) { query_flags_[row] = is_in_range ? 1 : kInfinity; }

  /// The range that follows may spend `share` of each row's budget for skipping.
  void set_skip_budget(float share, int rows) { skipper_.start_range(share, rows); }

  void start_key_tile(KeyBits visible) {
    skipper_.start_key_tile();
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
    const auto norms = [&] { return key_tile.value_norms(tile_keys_); };
    if (skipper_.try_to_skip(probs, first_row, keys, update, errors, value_scale_, norms)) return;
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
    // Without a sum, the logits may have overflowed.
    if (state.errors.logit[row] == 0.0F) return state.row_sum[row] != 0.0F;
    const float norm = accumulator_norm(state, row, shape.value_dim());
    return is_query_in_range(state, row) && is_skipping_within_bound(state.errors, row, norm);
  }

 private:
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
  BlockSkipper skipper_;
  float value_scale_;
  KeyRange tile_keys_;
  std::uint32_t pv_blocks_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
