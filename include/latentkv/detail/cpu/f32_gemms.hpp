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
/// Keys and values are packed [chunks, kTileKeys, kChunk], so that every stride in the inner loops
/// is a constant. Where values alias keys, QK and PV read the same copy.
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
        keys_(arena.take<float>(chunks() * kPackedChunkStride)),
        values_(shape.values_alias_keys() ? keys_
                                          : arena.take<float>(widths_.value * kPackedChunkStride)),
        queries_(arena.take<float>(ceil_div(chunks(), kQkChunks) * segment_stride_)),
        query_rows_(arena.take<float>(kLanes * depth())) {}

  static int keys_per_tile() { return kTileKeys; }
  float* logits() const { return logits_; }

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const Tile& tile) const {
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        load_f32_query(shape, call.args, tile, first_row + lane, query_rows_ + lane * depth(),
                       kChunk);
      }
      for (int chunk = 0; chunk < chunks(); chunk += kQkChunks) {
        transpose_to_lanes(query_rows_ + chunk * std::ptrdiff_t{kChunk}, depth(),
                           segment_chunks(chunk) * kChunk, query_segment(first_row, chunk));
      }
    }
  }

  void qk(const KeyTileStep& step) const {
    pack(step);
    for (int row = 0; row < step.tile.rows; row += kPanelRows) {
      const int vectors = std::min(ceil_div(step.tile.rows - row, kLanes), kPanelVectors);
      const KeyBits visible = step.mask.any(row, kPanelRows);
      for (int chunk = 0; visible != 0 && chunk < chunks(); chunk += kQkChunks) {
        const QkPanel panel{keys_ + chunk * kPackedChunkStride, query_segment(row, chunk),
                            logits_ + row, segment_chunks(chunk), chunk == 0};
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
    int chunk = 0;
    for (; chunk + kPanelChunks <= widths_.value; chunk += kPanelChunks) {
      pv_panel<kPanelChunks>({blocks, blocks + count}, chunk, state, step.prefetcher);
    }
    if (chunk < widths_.value) pv_panel<1>({blocks, blocks + count}, chunk, state, step.prefetcher);
  }

 private:
  static constexpr int kPanelRows = kPanelVectors * kLanes;
  static constexpr int kPanelChunks = kPanelVectors / 2;
  static constexpr int kMaxRowBlocks = ceil_div(kMaxTileRows, kPanelScalars);
  static_assert(kPanelChunks <= 2, "at most one chunk is left after the whole panels");

  /// The rows of one register tile of PV, and the keys that they see.
  struct RowBlock {
    int first;
    int rows;
    KeyRange keys;
  };

  int chunks() const { return widths_.key + widths_.rope; }
  std::ptrdiff_t depth() const { return std::ptrdiff_t{chunks()} * kChunk; }
  int segment_chunks(int first_chunk) const { return std::min(kQkChunks, chunks() - first_chunk); }
  float* query_segment(std::ptrdiff_t first_row, int first_chunk) const {
    return queries_ + first_chunk / kQkChunks * segment_stride_ + first_row * kQkColumns;
  }

  void pack(const KeyTileStep& step) const {
    const KeyRange keys = bounding_range(step.mask.any(), kGroupKeys);
    for (std::ptrdiff_t key = keys.begin; key < keys.end; ++key) {
      const RowParts parts = RowParts::of_key(step.cache, step.key_tile.keys[key]);
      float* const packed = keys_ + key * kChunk;
      dequantise_chunks(parts.key, packed, kPackedChunkStride);
      if (widths_.rope > 0) {
        dequantise_chunks(parts.rope, packed + widths_.key * kPackedChunkStride,
                          kPackedChunkStride);
      }
      if (values_ != keys_) {
        dequantise_chunks(parts.value, values_ + key * kChunk, kPackedChunkStride);
      }
    }
  }

  template <int Chunks>
  void pv_panel(std::span<const RowBlock> blocks, std::ptrdiff_t chunk, const SoftmaxState& state,
                Prefetcher& prefetcher) const {
    for (const RowBlock& block : blocks) {
      prefetcher.tick();
      const std::ptrdiff_t key = block.keys.begin;
      with_count<kPanelScalars>(block.rows, [&](auto rows) {
        f32_pv_tile<decltype(rows)::kValue, Chunks>(
            logits_ + key * kRowsStride + block.first,
            values_ + chunk * kPackedChunkStride + key * kChunk, block.keys.end - block.keys.begin,
            state.acc + block.first * state.stride + chunk * kChunk, state.stride);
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
