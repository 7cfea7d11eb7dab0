// The QK and PV GEMMs in f32, for tiles with many rows. mainloop.hpp describes the interface.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>

#include "latentkv/detail/cpu/f32_tiles.hpp"
#include "latentkv/detail/cpu/mainloop.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// In QK, query rows lie across the lanes and key elements are broadcast. So there is no horizontal
/// reduction, and a row's result does not depend on its neighbours. In PV, the value columns lie
/// across the lanes and the probabilities are broadcast, so no lane is idle.
///
/// Keys and values are packed [vec2s, kTileKeys, kVec2Lanes], so that every stride in the inner
/// loops is a constant. Where values alias keys, QK and PV read the same copy.
template <class Widths>
class F32Gemms {
 public:
  using Scope = NoScope;
  static constexpr std::string_view kName = LATENTKV_STRING(LATENTKV_ISA) "-f32";
  static constexpr bool kApproximate = false;
  static constexpr int kElementBytes = sizeof(float);

  F32Gemms(const AttentionShape& shape, int max_rows, Arena& arena)
      : widths_(shape),
        segment_stride_(std::ptrdiff_t{max_rows} * kQkColumns),
        logits_(arena.take<float>(kTileKeys * kRowsStride)),
        keys_(arena.take<float>(vec2s() * kPackedVec2Stride)),
        values_(shape.values_alias_keys() ? keys_
                                          : arena.take<float>(widths_.value * kPackedVec2Stride)),
        queries_(arena.take<float>(ceil_div(vec2s(), kQkVec2s) * segment_stride_)),
        query_rows_(arena.take<float>(kLanes * depth())) {}

  static int keys_per_tile() { return kTileKeys; }
  float* logits() const { return logits_; }

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const Tile& tile) const {
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        load_f32_query(shape, call.args, tile, first_row + lane, query_rows_ + lane * depth(),
                       kVec2Lanes);
      }
      for (int vec2 = 0; vec2 < vec2s(); vec2 += kQkVec2s) {
        transpose_to_lanes(query_rows_ + vec2 * std::ptrdiff_t{kVec2Lanes}, depth(),
                           segment_vec2s(vec2) * kVec2Lanes, query_segment(first_row, vec2));
      }
    }
  }

  void qk(const KeyTileStep& step) const {
    pack(step);
    for (int row = 0; row < step.tile.rows; row += kPanelRows) {
      const int vectors = std::min(ceil_div(step.tile.rows - row, kLanes), kPanelVectors);
      const KeyBits visible = step.mask.any(row, kPanelRows);
      for (int vec2 = 0; visible != 0 && vec2 < vec2s(); vec2 += kQkVec2s) {
        const QkPanel panel{keys_ + vec2 * kPackedVec2Stride, query_segment(row, vec2),
                            logits_ + row, segment_vec2s(vec2), vec2 == 0};
        with_count<kPanelVectors>(vectors, [&](auto count) {
          f32_qk_panel<decltype(count)::kValue>(panel, visible, step.prefetcher);
        });
      }
    }
  }

  void pv(const KeyTileStep& step, const SoftmaxState& state) const {
    RowBlock blocks[kMaxRowBlocks];
    int count = 0;
    for (int row = 0, rows = 0; row < step.tile.rows; row += rows) {
      rows = next_tile_size(step.tile.rows - row, kPanelScalars);
      const KeyBits visible = step.mask.any(row, rows);
      if (visible != 0) blocks[count++] = {row, rows, bounding_range(visible, 2)};
    }
    int vec2 = 0;
    for (; vec2 + kPanelVec2s <= widths_.value; vec2 += kPanelVec2s) {
      pv_panel<kPanelVec2s>({blocks, blocks + count}, vec2, state, step.prefetcher);
    }
    if (vec2 < widths_.value) pv_panel<1>({blocks, blocks + count}, vec2, state, step.prefetcher);
  }

 private:
  static constexpr int kPanelRows = kPanelVectors * kLanes;
  static constexpr int kPanelVec2s = kPanelVectors / 2;
  static constexpr int kMaxRowBlocks = ceil_div(kMaxTileRows, kPanelScalars);
  static_assert(kPanelVec2s <= 2, "at most one chunk is left after the whole panels");

  /// The rows of one register tile of PV, and the keys that they see.
  struct RowBlock {
    int first;
    int rows;
    KeyRange keys;
  };

  int vec2s() const { return widths_.key + widths_.rope; }
  std::ptrdiff_t depth() const { return std::ptrdiff_t{vec2s()} * kVec2Lanes; }
  int segment_vec2s(int first_vec2) const { return std::min(kQkVec2s, vec2s() - first_vec2); }
  float* query_segment(std::ptrdiff_t first_row, int first_vec2) const {
    return queries_ + first_vec2 / kQkVec2s * segment_stride_ + first_row * kQkColumns;
  }

  void pack(const KeyTileStep& step) const {
    const KeyRange keys = bounding_range(step.mask.any(), kGroupKeys);
    for (std::ptrdiff_t key = keys.begin; key < keys.end; ++key) {
      const RowParts parts = RowParts::of_key(step.cache, step.key_tile.keys[key]);
      float* const packed = keys_ + key * kVec2Lanes;
      dequantise_vec2s(parts.key, packed, kPackedVec2Stride);
      if (widths_.rope > 0) {
        dequantise_vec2s(parts.rope, packed + widths_.key * kPackedVec2Stride, kPackedVec2Stride);
      }
      if (values_ != keys_) {
        dequantise_vec2s(parts.value, values_ + key * kVec2Lanes, kPackedVec2Stride);
      }
    }
  }

  template <int Vec2s>
  void pv_panel(std::span<const RowBlock> blocks, std::ptrdiff_t vec2, const SoftmaxState& state,
                Prefetcher& prefetcher) const {
    for (const RowBlock& block : blocks) {
      prefetcher.tick();
      const std::ptrdiff_t key = block.keys.begin;
      with_count<kPanelScalars>(block.rows, [&](auto rows) {
        f32_pv_tile<decltype(rows)::kValue, Vec2s>(
            logits_ + key * kRowsStride + block.first,
            values_ + vec2 * kPackedVec2Stride + key * kVec2Lanes,
            block.keys.end - block.keys.begin,
            state.acc + block.first * state.stride + vec2 * kVec2Lanes, state.stride);
      });
    }
  }

  Widths widths_;
  std::ptrdiff_t segment_stride_;
  float* logits_;
  float* keys_;
  float* values_;
  float* queries_;     ///< [segments, max_rows / kLanes, kQkColumns, kLanes]
  float* query_rows_;  ///< [kLanes, depth]
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
