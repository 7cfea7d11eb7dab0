// Masking, the online softmax with one query row per lane, the merge of two states, and the
// epilogue.
//
// A masked key gets a probability of exactly 0, and a key tile that is fully masked for a row
// leaves that row's state bitwise unchanged. Batch invariance depends on both.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "latentkv/detail/cpu/kernel_traits.hpp"
#include "latentkv/detail/cpu/tiled_kernel.hpp"
#include "latentkv/detail/kernels/merge_scales.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

// Both are finite, so that no difference of two logits is NaN.
inline constexpr float kMaskedLogit = std::numeric_limits<float>::lowest();
inline constexpr float kInitialRowMax = kMaskedLogit / 2;

/// Which keys of one key tile each row of a tile sees.
class KeyTileMask {
 public:
  KeyTileMask(MaskKind mask, const AttentionArgs& args, const QTile& tile, const KeyTile& key_tile)
      : rows_(tile.rows) {
    // In a causal prefill, most key tiles lie before the first token, and so before all of them.
    if (mask == MaskKind::causal && args.mask.drafts.empty() &&
        visible_keys(mask, args, tile.sequence, tile.first_token, key_tile.start) == ~KeyBits{0}) {
      any_ = all_ = key_tile.present;
      return;
    }
    const int head_rows = tile.rows_per_kv_head();
    int token = tile.first_token;
    for (int row = 0, end = tile.group_size - tile.first_head_in_group; row < head_rows; ++token) {
      const KeyBits bits =
          key_tile.present & visible_keys(mask, args, tile.sequence, token, key_tile.start);
      for (; row < std::min(end, head_rows); ++row) {
        bits_[row] = bits;
      }
      end += tile.group_size;
      any_ |= bits;
      all_ &= bits;
    }
    for (int row = head_rows; any_ != all_ && row < tile.rows; ++row) {
      bits_[row] = bits_[row - head_rows];
    }
  }

  KeyBits of_row(int row) const { return any_ == all_ ? any_ : bits_[row]; }

  /// The keys that at least one row sees.
  KeyBits any() const { return any_; }

  KeyBits any(int first_row, int rows) const {
    if (any_ == all_) return any_;
    KeyBits bits = 0;
    for (int row = first_row; row < std::min(first_row + rows, rows_); ++row) {
      bits |= bits_[row];
    }
    return bits;
  }

  /// Sets the masked logits of kLanes rows to kMaskedLogit, whether QK computed them or not.
  void apply(float* logits, int first_row, KeyRange keys) const {
    const KeyBits maybe_masked = keys_between(keys.begin, keys.end) & ~all_;
    if (maybe_masked == 0) return;
    const KeyBits visible = any(first_row, kLanes);
    for (KeyBits rest = maybe_masked & ~visible; rest != 0; rest &= rest - 1) {
      store(logits + std::countr_zero(rest) * kLogitsStride + first_row, splat(kMaskedLogit));
    }
    for (int row = first_row; row < std::min(first_row + kLanes, rows_); ++row) {
      for (KeyBits rest = visible & ~of_row(row); rest != 0; rest &= rest - 1) {
        logits[std::countr_zero(rest) * kLogitsStride + row] = kMaskedLogit;
      }
    }
  }

 private:
  std::array<KeyBits, kMaxTileRows> bits_;
  KeyBits any_ = 0;
  KeyBits all_ = ~KeyBits{0};
  int rows_;
};

inline void clear_sums(const SoftmaxState& state, int rows) {
  const RowErrors& errors = state.errors;
  for (float* const sums :
       {state.row_sum, errors.logit, errors.correlated, errors.variance, errors.skipped}) {
    std::fill_n(sums, round_up(rows, kLanes), 0.0F);
  }
}

inline void clear_state(const SoftmaxState& state, int rows) {
  std::fill_n(state.row_max, round_up(rows, kLanes), kInitialRowMax);
  clear_sums(state, rows);
  std::fill_n(state.acc, rows * state.stride, 0.0F);
}

struct SoftmaxUpdate {
  F32 rescale;   ///< The factor that the state was multiplied by.
  F32 tile_sum;  ///< The sum of the key tile's probabilities.
};

/// Turns the logits of kLanes rows into probabilities in place, and rescales `state` to the new row
/// maxima. `keys` begins and ends on even keys.
inline SoftmaxUpdate update_softmax(float* logits, KeyRange keys, const SoftmaxState& state,
                                    int first_row, int rows, int value_vec_pairs) {
  logits += first_row;
  const F32 old_max = load(state.row_max + first_row);
  F32 new_max = old_max;
  for (int key = keys.begin; key < keys.end; key += 2) {
    const float* const pair = logits + key * kLogitsStride;
    new_max = maximum(new_max, maximum(load(pair), load(pair + kLogitsStride)));
  }
  F32 tile_row_sum = splat(0.0F);
  LATENTKV_UNROLL_4
  for (int key = keys.begin; key < keys.end; ++key) {
    const F32 prob = exp2_nonpositive(load(logits + key * kLogitsStride) - new_max);
    store(logits + key * kLogitsStride, prob);
    tile_row_sum = tile_row_sum + prob;
  }
  const F32 rescale = exp2_nonpositive(old_max - new_max);
  store(state.row_max + first_row, new_max);
  store(state.row_sum + first_row,
        multiply_add(load(state.row_sum + first_row), rescale, tile_row_sum));

  // After the first few key tiles a row's maximum seldom changes, so most rows skip the rescale.
  if (reduce_add(splat(1.0F) - rescale) == 0.0F) return {rescale, tile_row_sum};
  float rescales[kLanes];
  store(rescales, rescale);
  for (int lane = 0; lane < std::min(rows, kLanes); ++lane) {
    if (rescales[lane] == 1.0F) continue;
    float* acc = state.acc + (first_row + lane) * state.stride;
    for (int vec_pair = 0; vec_pair < value_vec_pairs; ++vec_pair, acc += kVecPairLanes) {
      store(acc, load_vec_pair(acc) * splat(rescales[lane]));
    }
  }
  return {rescale, tile_row_sum};
}

/// The standard deviation of the sum of two independent errors. Adding 0 changes no bit.
inline float add_in_quadrature(double first, double second) {
  return static_cast<float>(std::sqrt(first * first + second * second));
}

inline void merge_state_row(const SoftmaxState& state, const SoftmaxState& other, int row,
                            int value_vec_pairs) {
  const float new_max = std::max(state.row_max[row], other.row_max[row]);
  const F32 rescale = exp2_nonpositive(splat(state.row_max[row] - new_max));
  const F32 other_rescale = exp2_nonpositive(splat(other.row_max[row] - new_max));
  state.row_max[row] = new_max;
  state.row_sum[row] = multiply_add(splat(other.row_sum[row]), other_rescale,
                                    splat(state.row_sum[row]) * rescale)[0];
  const auto merge_error = [&](float* RowErrors::*sums, float factor, float other_factor) {
    float& sum = (state.errors.*sums)[row];
    sum = sum * factor + (other.errors.*sums)[row] * other_factor;
  };
  merge_error(&RowErrors::logit, rescale[0], other_rescale[0]);
  float& correlated = state.errors.correlated[row];
  correlated =
      add_in_quadrature(correlated * rescale[0], other.errors.correlated[row] * other_rescale[0]);
  merge_error(&RowErrors::skipped, rescale[0], other_rescale[0]);
  merge_error(&RowErrors::variance, rescale[0] * rescale[0], other_rescale[0] * other_rescale[0]);
  float* acc = state.acc + row * state.stride;
  const float* other_acc = other.acc + row * other.stride;
  for (int vec_pair = 0; vec_pair < value_vec_pairs;
       ++vec_pair, acc += kVecPairLanes, other_acc += kVecPairLanes) {
    store(acc, multiply_add(load_vec_pair(other_acc), other_rescale, load_vec_pair(acc) * rescale));
  }
}

/// The epilogue of one row: divides by the row sum, applies the attention sink, and writes the
/// output and the log-sum-exp.
inline void store_output_row(const AttentionArgs& args, const QTile& tile,
                             const SoftmaxState& state, int row, int value_dim) {
  const int token = tile.token(row);
  const int head = tile.head(row);
  const double row_sum = state.row_sum[row];
  double factor = 1.0 / row_sum;
  if (args.lse.data != nullptr || !args.sinks.empty()) {
    const double lse = state.row_max[row] * std::numbers::ln2 + std::log(row_sum);
    if (args.lse.data != nullptr)
      write_unaligned(args.lse.at(token, head), 0, static_cast<float>(lse));
    if (!args.sinks.empty()) factor *= sink_rescale(lse, args.sinks[head]);
  }

  if (const int ahead = row + kPrefetchRows; ahead < tile.rows) {
    prefetch_bytes(
        static_cast<const std::byte*>(args.output.at(tile.token(ahead), tile.head(ahead))),
        value_dim * dtype_bytes(args.output.dtype));
  }
  RowWriter writer(args.output.at(token, head), args.output.dtype, value_dim);
  const float* const acc = state.acc + row * state.stride;
  const VecPair zeros{splat(0.0F), splat(0.0F)};
  for (int column = 0; column < value_dim; column += kVecPairLanes) {
    // Adding zero turns -0 into 0: the sign of a zero accumulator depends on which masked keys were
    // processed.
    const VecPair scaled =
        multiply_add(load_vec_pair(acc + column), splat(static_cast<float>(factor)), zeros);
    writer.write(row_sum == 0.0 ? zeros : scaled);
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
