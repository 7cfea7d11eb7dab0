// The QK and PV GEMMs in f32, for tiles with many rows. mainloop.hpp describes the interface.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>

#include "latentkv/detail/cpu/f32_microkernels.hpp"
#include "latentkv/detail/cpu/mainloop.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// In QK, query rows lie across the lanes and key elements are broadcast. So there is no horizontal
/// reduction, and a row's result does not depend on its neighbours. In PV, the value columns lie
/// across the lanes and the probabilities are broadcast, so no lane is idle.
///
/// Keys and values are packed [vec_pairs, kTileKeys, kVecPairLanes], so that every stride in the
/// inner loops is a constant. Where values alias keys, QK and PV read the same copy.
template <class Widths>
class F32Gemms {
 public:
  using Scope = NoScope;
  static constexpr std::string_view kName = LATENTKV_STRING(LATENTKV_ISA) "-f32";
  static constexpr bool kApproximate = false;
  static constexpr bool kComputesInF32 = true;
  static constexpr bool kQuantises = false;
  static constexpr int kElementBytes = sizeof(float);

  F32Gemms(const AttentionShape& shape, int max_rows, Arena& arena)
      : widths_(shape),
        k_block_stride_(std::ptrdiff_t{max_rows} * kQkColumns),
        logits_(arena.take<float>(kTileKeys * kLogitsStride)),
        keys_(arena.take<float>(vec_pairs() * kPackedVecPairStride)),
        values_(shape.values_alias_keys()
                    ? keys_
                    : arena.take<float>(widths_.value * kPackedVecPairStride)),
        queries_(arena.take<float>(ceil_div(vec_pairs(), kQkVecPairs) * k_block_stride_)),
        query_rows_(arena.take<float>(kLanes * depth())) {}

  static int keys_per_tile() { return kTileKeys; }
  float* logits() const { return logits_; }

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const QTile& tile) const {
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        load_f32_query(shape, call.args, tile, first_row + lane, query_rows_ + lane * depth(),
                       kVecPairLanes);
      }
      for (int vec_pair = 0; vec_pair < vec_pairs(); vec_pair += kQkVecPairs) {
        transpose_to_lanes(query_rows_ + vec_pair * std::ptrdiff_t{kVecPairLanes}, depth(),
                           k_block_vec_pairs(vec_pair) * kVecPairLanes,
                           query_k_block(first_row, vec_pair));
      }
    }
  }

  void qk(const KeyTileArgs& step) const {
    pack(step);
    for (int row = 0; row < step.tile.rows; row += kPanelRows) {
      const int vectors = std::min(ceil_div(step.tile.rows - row, kLanes), kF32NrVectors);
      const KeyBits visible = step.mask.any(row, kPanelRows);
      for (int vec_pair = 0; visible != 0 && vec_pair < vec_pairs(); vec_pair += kQkVecPairs) {
        const QkPanel panel{keys_ + vec_pair * kPackedVecPairStride, query_k_block(row, vec_pair),
                            logits_ + row, k_block_vec_pairs(vec_pair), vec_pair == 0};
        dispatch_count<kF32NrVectors>(vectors, [&](auto count) {
          f32_qk_panel<decltype(count)::kValue>(panel, visible, step.prefetcher);
        });
      }
    }
  }

  void pv(const KeyTileArgs& step, const SoftmaxState& state) const {
    pv_rows(step, state, 0, step.tile.rows);
  }

 protected:
  int value_vec_pairs() const { return widths_.value; }
  const float* packed_values(std::ptrdiff_t key, std::ptrdiff_t vec_pair) const {
    return values_ + vec_pair * kPackedVecPairStride + key * kVecPairLanes;
  }

  void pv_rows(const KeyTileArgs& step, const SoftmaxState& state, int first_row,
               int end_row) const {
    RowBlock blocks[kMaxRowBlocks];
    int count = 0;
    for (int row = first_row, rows = 0; row < end_row; row += rows) {
      rows = next_tile_size(end_row - row, kF32Mr);
      const KeyBits visible = step.mask.any(row, rows);
      if (visible != 0) blocks[count++] = {row, rows, bounding_range(visible, 2)};
    }
    int vec_pair = 0;
    for (; vec_pair + kPanelVecPairs <= widths_.value; vec_pair += kPanelVecPairs) {
      pv_panel<kPanelVecPairs>({blocks, blocks + count}, vec_pair, state, step.prefetcher);
    }
    if (vec_pair < widths_.value)
      pv_panel<1>({blocks, blocks + count}, vec_pair, state, step.prefetcher);
  }

 private:
  static constexpr int kPanelRows = kF32NrVectors * kLanes;
  static constexpr int kPanelVecPairs = kF32NrVectors / 2;
  static constexpr int kMaxRowBlocks = ceil_div(kMaxTileRows, kF32Mr);
  static_assert(kPanelVecPairs <= 2, "at most one vector pair is left after the whole panels");

  /// The rows of one register tile of PV, and the keys that they see.
  struct RowBlock {
    int first;
    int rows;
    KeyRange keys;
  };

  int vec_pairs() const { return widths_.key + widths_.rope; }
  std::ptrdiff_t depth() const { return std::ptrdiff_t{vec_pairs()} * kVecPairLanes; }
  int k_block_vec_pairs(int first_vec_pair) const {
    return std::min(kQkVecPairs, vec_pairs() - first_vec_pair);
  }
  float* query_k_block(std::ptrdiff_t first_row, int first_vec_pair) const {
    return queries_ + first_vec_pair / kQkVecPairs * k_block_stride_ + first_row * kQkColumns;
  }

  void pack(const KeyTileArgs& step) const {
    const KeyRange keys = bounding_range(step.mask.any(), kMicroTileKeys);
    for (std::ptrdiff_t key = keys.begin; key < keys.end; ++key) {
      const RowViews parts = RowViews::of_key(step.cache, step.key_tile.keys[key]);
      float* const packed = keys_ + key * kVecPairLanes;
      dequantise_vec_pairs(parts.key, packed, kPackedVecPairStride);
      if (widths_.rope > 0) {
        dequantise_vec_pairs(parts.rope, packed + widths_.key * kPackedVecPairStride,
                             kPackedVecPairStride);
      }
      if (values_ != keys_) {
        dequantise_vec_pairs(parts.value, values_ + key * kVecPairLanes, kPackedVecPairStride);
      }
    }
  }

  template <int VecPairs>
  void pv_panel(std::span<const RowBlock> blocks, std::ptrdiff_t vec_pair,
                const SoftmaxState& state, Prefetcher& prefetcher) const {
    for (const RowBlock& block : blocks) {
      prefetcher.advance();
      const std::ptrdiff_t key = block.keys.begin;
      dispatch_count<kF32Mr>(block.rows, [&](auto rows) {
        f32_pv_tile<decltype(rows)::kValue, VecPairs>(
            logits_ + key * kLogitsStride + block.first, packed_values(key, vec_pair),
            block.keys.end - block.keys.begin,
            state.acc + block.first * state.stride + vec_pair * kVecPairLanes, state.stride);
      });
    }
  }

  Widths widths_;
  std::ptrdiff_t k_block_stride_;
  float* logits_;
  float* keys_;
  float* values_;
  float* queries_;     ///< [k-blocks, max_rows / kLanes, kQkColumns, kLanes]
  float* query_rows_;  ///< [kLanes, depth]
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
