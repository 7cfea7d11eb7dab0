// Masks and the online softmax, lane by lane, and what is done with finished states.
//
// A hidden key gets a weight of exactly 0, and a block that a row does not see leaves the row's
// bits as they are. Batch invariance rests on both.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "latentkv/detail/cpu/kernel_traits.hpp"
#include "latentkv/detail/cpu/tiled_kernel.hpp"
#include "latentkv/detail/kernels/merge_weights.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

// Finite, so that no difference of two logits is NaN.
inline constexpr float kHiddenLogit = std::numeric_limits<float>::lowest();
inline constexpr float kEmptyLargest = kHiddenLogit / 2;

/// Which keys of one block each row of a tile sees.
class Visibility {
 public:
  Visibility(MaskKind mask, const AttentionArgs& args, const Tile& tile, const KeyBlock& block)
      : rows_(tile.rows) {
    int token = tile.first_token;
    for (int row = 0, end = tile.group_size - tile.first_member; row < tile.rows; ++token) {
      const KeyBits bits =
          block.present & visible_keys(mask, args, tile.sequence, token, block.start);
      for (; row < std::min(end, tile.rows); ++row) {
        bits_[row] = bits;
      }
      end += tile.group_size;
      any_ |= bits;
      all_ &= bits;
    }
  }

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

  /// Overwrites the logits that a vector of rows must not see, whether they were computed or not.
  void hide(float* logits, int first_row, KeyRange keys) const {
    const KeyBits doubtful = keys_between(keys.begin, keys.end) & ~all_;
    if (doubtful == 0) return;
    const KeyBits seen = any(first_row, kLanes);
    for (KeyBits rest = doubtful & ~seen; rest != 0; rest &= rest - 1) {
      store(logits + std::countr_zero(rest) * kRowsStride + first_row, splat(kHiddenLogit));
    }
    for (int row = first_row; row < std::min(first_row + kLanes, rows_); ++row) {
      for (KeyBits rest = seen & ~bits_[row]; rest != 0; rest &= rest - 1) {
        logits[std::countr_zero(rest) * kRowsStride + row] = kHiddenLogit;
      }
    }
  }

 private:
  std::array<KeyBits, kMaxTileRows> bits_;
  KeyBits any_ = 0;
  KeyBits all_ = ~KeyBits{0};
  int rows_;
};

inline void clear_state(const TileState& state, int rows) {
  std::fill_n(state.largest, round_up(rows, kLanes), kEmptyLargest);
  std::fill_n(state.total, round_up(rows, kLanes), 0.0F);
  std::fill_n(state.sums, rows * state.stride, 0.0F);
}

/// Turns the logits of a vector of rows into probabilities in place, and brings `state` to the new
/// largest logits. `keys` begins and ends on even keys.
inline void update_softmax(float* logits, KeyRange keys, const TileState& state, int first_row,
                           int rows, int value_chunks) {
  logits += first_row;
  const F32 earlier = load(state.largest + first_row);
  F32 largest = earlier;
  for (int key = keys.begin; key < keys.end; key += 2) {
    const float* const pair = logits + key * kRowsStride;
    largest = maximum(largest, maximum(load(pair), load(pair + kRowsStride)));
  }
  F32 total = splat(0.0F);
  LATENTKV_UNROLL_SOME
  for (int key = keys.begin; key < keys.end; ++key) {
    const F32 probability = exp2_nonpositive(load(logits + key * kRowsStride) - largest);
    store(logits + key * kRowsStride, probability);
    total = total + probability;
  }
  const F32 decay = exp2_nonpositive(earlier - largest);
  store(state.largest + first_row, largest);
  store(state.total + first_row, multiply_add(load(state.total + first_row), decay, total));

  // After the first few blocks a row's largest logit seldom changes.
  float decays[kLanes];
  store(decays, decay);
  for (int lane = 0; lane < std::min(rows, kLanes); ++lane) {
    if (decays[lane] == 1.0F) continue;
    float* sums = state.sums + (first_row + lane) * state.stride;
    for (int chunk = 0; chunk < value_chunks; ++chunk, sums += kChunk) {
      store(sums, load_chunk(sums) * splat(decays[lane]));
    }
  }
}

inline void fold_row(const TileState& state, const TileState& later, int row, int value_chunks) {
  const float largest = std::max(state.largest[row], later.largest[row]);
  const F32 own_weight = exp2_nonpositive(splat(state.largest[row] - largest));
  const F32 later_weight = exp2_nonpositive(splat(later.largest[row] - largest));
  state.largest[row] = largest;
  state.total[row] =
      multiply_add(splat(later.total[row]), later_weight, splat(state.total[row]) * own_weight)[0];
  float* sums = state.sums + row * state.stride;
  const float* later_sums = later.sums + row * later.stride;
  for (int chunk = 0; chunk < value_chunks; ++chunk, sums += kChunk, later_sums += kChunk) {
    store(sums, multiply_add(load_chunk(later_sums), later_weight, load_chunk(sums) * own_weight));
  }
}

inline void store_output_row(const AttentionArgs& args, const Tile& tile, const TileState& state,
                             int row, int value_dim) {
  const int token = tile.token(row);
  const int head = tile.head(row);
  const double total = state.total[row];
  double factor = 1.0 / total;
  if (args.lse.data != nullptr || !args.sinks.empty()) {
    const double lse = state.largest[row] * std::numbers::ln2 + std::log(total);
    if (args.lse.data != nullptr)
      write_unaligned(args.lse.at(token, head), 0, static_cast<float>(lse));
    if (!args.sinks.empty()) factor *= share_beside_sink(lse, args.sinks[head]);
  }

  RowWriter writer(args.output.at(token, head), args.output.dtype, value_dim);
  const float* const sums = state.sums + row * state.stride;
  const Chunk zeros{splat(0.0F), splat(0.0F)};
  for (int column = 0; column < value_dim; column += kChunk) {
    // Adding zero turns -0 into 0: the sign of a zero sum depends on which hidden keys were met.
    const Chunk scaled =
        multiply_add(load_chunk(sums + column), splat(static_cast<float>(factor)), zeros);
    writer.take(total == 0.0 ? zeros : scaled);
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
