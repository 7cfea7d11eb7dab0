// The QK and PV GEMMs in f32, for `exact` precision. mainloop.hpp describes the interface.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

#include "latentkv/detail/cpu/kernel_traits.hpp"
#include "latentkv/detail/cpu/packed_tiles.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Query rows lie across the lanes and key elements are broadcast. So there is no horizontal
/// reduction, and a row's result does not depend on its neighbours.
///
/// Keys and values are packed [chunks, kTileKeys, kChunk], so that every stride in the inner loops
/// is a constant. Where values alias keys, QK and PV read the same copy.
template <class Widths>
class F32Gemms {
 public:
  static constexpr std::string_view kName = "f32";
  static constexpr bool kApproximate = false;
  static constexpr int kElementBytes = sizeof(float);

  F32Gemms(const AttentionShape& shape, int max_rows, Arena& arena)
      : widths_(shape),
        logits_(arena.take<float>(kTileKeys * kRowsStride)),
        keys_(arena.take<float>(chunks() * kChunkStride)),
        values_(shape.values_alias_keys() ? keys_
                                          : arena.take<float>(widths_.value * kChunkStride)),
        queries_(arena.take<float>(max_rows * depth())),
        query_rows_(arena.take<float>(kLanes * depth())) {}

  static int keys_per_tile() { return kTileKeys; }
  float* logits() const { return logits_; }

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const Tile& tile) const {
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        load_f32_query(shape, call.args, tile, first_row + lane, query_rows_ + lane * depth());
      }
      transpose_to_lanes(query_rows_, depth(), queries_ + first_row * depth());
    }
  }

  void qk(const KeyTileStep& step) const { packed_qk(*this, step); }

  void pv(const KeyTileStep& step, const SoftmaxState& state) const {
    packed_pv<float>({logits_, nullptr, values_, kChunkStride, widths_.value}, step.tile.rows,
                     nullptr, step, state);
  }

  void pack_group(const KeyTileStep& step, int first_key) const {
    for (std::ptrdiff_t key = first_key; key < first_key + kGroupKeys; ++key) {
      const RowParts parts = RowParts::of_key(step.cache, step.key_tile.keys[key]);
      float* const chunks = keys_ + key * kChunk;
      dequantise_chunks(parts.key, chunks, kChunkStride);
      if (widths_.rope > 0)
        dequantise_chunks(parts.rope, chunks + widths_.key * kChunkStride, kChunkStride);
      if (values_ != keys_) dequantise_chunks(parts.value, values_ + key * kChunk, kChunkStride);
    }
  }

  template <int Keys, int Vectors>
  [[gnu::noinline]] void qk_tile(std::ptrdiff_t first_key, int first_row,
                                 Prefetcher& prefetcher) const {
    const std::ptrdiff_t vector_stride = depth() * kLanes;
    const float* query = queries_ + first_row * depth();
    float* const logits = logits_ + first_key * kRowsStride + first_row;
    for (int segment = 0; segment < chunks(); segment += kSegmentChunks) {
      prefetcher.tick();
      RegisterTile<float, Keys, Vectors> tile;
      for (int chunk = segment; chunk < std::min(segment + kSegmentChunks, chunks()); ++chunk) {
        const float* const keys = keys_ + chunk * kChunkStride + first_key * kChunk;
        LATENTKV_UNROLL_SOME
        for (int column = 0; column < kChunk; ++column, query += kLanes) {
          tile.add(keys + column, kChunk, query, vector_stride);
        }
      }
      LATENTKV_UNROLL
      for (std::ptrdiff_t key = 0; key < Keys; ++key) {
        LATENTKV_UNROLL
        for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
          float* const logit = logits + key * kRowsStride + vector * kLanes;
          const F32 previous = segment == 0 ? splat(0.0F) : load(logit);
          store(logit, previous + tile.acc[key][vector]);
        }
      }
    }
  }

 private:
  static constexpr std::ptrdiff_t kChunkStride = std::ptrdiff_t{kTileKeys + 1} * kChunk;
  /// A single accumulator over the whole depth would round hundreds of times at the magnitude of
  /// the final logit. Accumulating in segments of this many chunks keeps the error of large logits
  /// well within the bound.
  static constexpr int kSegmentChunks = 96 / kChunk;

  int chunks() const { return widths_.key + widths_.rope; }
  std::ptrdiff_t depth() const { return std::ptrdiff_t{chunks()} * kChunk; }

  Widths widths_;
  float* logits_;
  float* keys_;
  float* values_;
  float* queries_;     ///< [max_rows / kLanes, depth, kLanes]
  float* query_rows_;  ///< [kLanes, depth]
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
