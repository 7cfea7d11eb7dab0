// The last launch of a batch-invariant call: merges the chunks of each chunked Q tile,
// in the order in which SplitMerger merges those of the others.
#pragma once

#include <cstdint>

#include "gpu/attention/invariant_merge.hpp"
#include "gpu/attention/invariant_schedule.hpp"

namespace latentkv::detail::gpu {

/// One block for each row of each attention block's SplitTile, whose `num_splits` counts chunks.
template <class Gpu>
struct InvariantCombineKernel {
  static constexpr int kThreads = 128;
  static constexpr int kThreadColumns = 4;

  AttentionParams params;
  Schedule schedule;

  LATENTKV_DEVICE void operator()() const {
    const SplitTile split_tile =
        load_struct<Gpu>(schedule.split_tiles + Gpu::block() / schedule.tile_rows);
    if (split_tile.num_splits == 0) return;
    const QTile tile = load_struct<Gpu>(schedule.tiles + split_tile.tile);
    if (row() >= tile.rows) return;

    const ChunkBuffers buffers = ChunkBuffers::of<Gpu>(schedule, load_struct<Gpu>(schedule.header),
                                                       split_tile.tile, split_tile.kv_head);
    const int first_split = SplitRange::of(schedule, tile.keys).begin;
    const QueryRow query = tile.row(row(), split_tile.kv_head, params.group_size);
    void* const output = params.output.at(query.token, query.head);
    for (int first = Gpu::thread(); first < params.value_dim; first += kThreads * kThreadColumns) {
      const Partial total = buffers.chunk_splits == 1
                                ? merge_splits(buffers, split_tile.num_splits, first_split, first)
                                : merge_segments(buffers, split_tile.num_splits, first);
      const float factor = merged_row_epilogue<Gpu>(params, query, total.state, first == 0);
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < kThreadColumns; ++index) {
        const int column = first + index * kThreads;
        if (column >= params.value_dim) break;
        store_float<Gpu>(params.output.dtype, output, column, total.values[index] * factor);
      }
    }
  }

 private:
  /// This thread's columns of a partial output.
  struct Partial {
    MergeState state;
    float values[kThreadColumns] = {};

    LATENTKV_DEVICE void merge(const Partial& later) {
      const MergeScales scales = merge_into<Gpu>(state, later.state);
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < kThreadColumns; ++index) {
        values[index] = scales.apply(values[index], later.values[index]);
      }
    }
  };

  LATENTKV_DEVICE int row() const { return Gpu::block() % schedule.tile_rows; }

  /// An index outside the tile's `chunks` gives an empty chunk.
  LATENTKV_DEVICE Partial load_chunk(ChunkBuffers buffers, int chunks, int chunk,
                                     int first_column) const {
    Partial partial;
    if (chunk < 0 || chunk >= chunks) return partial;
    const std::int64_t partial_row = buffers.row(schedule, chunk) + row();
    partial.state = MergeState::of_split(Gpu::load(schedule.partial_lses + partial_row));
    if (buffers.chunk_splits > 1) {
      partial.state.sum = Gpu::load(schedule.invariant.partial_sums + partial_row);
    }
    const float* const values = schedule.partial_outputs + partial_row * params.value_dim;
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kThreadColumns; ++index) {
      const int column = first_column + index * kThreads;
      if (column < params.value_dim) partial.values[index] = Gpu::load(values + column);
    }
    return partial;
  }

  /// Merges `kSegmentSplits` chunks into `partial`, with all their loads in flight at once.
  LATENTKV_DEVICE void merge_chunks(ChunkBuffers buffers, int chunks, int first_chunk,
                                    int first_column, Partial& partial) const {
    Partial loaded[kSegmentSplits];
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kSegmentSplits; ++index) {
      loaded[index] = load_chunk(buffers, chunks, first_chunk + index, first_column);
    }
    LATENTKV_GPU_UNROLL
    for (const Partial& chunk : loaded) {
      partial.merge(chunk);
    }
  }

  LATENTKV_DEVICE Partial merge_splits(ChunkBuffers buffers, int splits, int first_split,
                                       int first_column) const {
    Partial total;
    for (int first = -(first_split % kSegmentSplits); first < splits; first += kSegmentSplits) {
      Partial segment;
      merge_chunks(buffers, splits, first, first_column, segment);
      total.merge(segment);
    }
    return total;
  }

  LATENTKV_DEVICE Partial merge_segments(ChunkBuffers buffers, int segments,
                                         int first_column) const {
    Partial total;
    for (int first = 0; first < segments; first += kSegmentSplits) {
      merge_chunks(buffers, segments, first, first_column, total);
    }
    return total;
  }
};

}  // namespace latentkv::detail::gpu
