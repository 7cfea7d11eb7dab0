// The last launch of a call: merges the partial outputs of Q tiles that were split over keys.
#pragma once

#include <cstdint>

#include "gpu/attention/softmax.hpp"

namespace latentkv::detail::gpu {

/// One block for each row of each attention block's SplitTile.
template <class Gpu>
struct CombineKernel {
  static constexpr int kThreads = 128;
  // Loads in flight for each thread. One long sequence has a split from every attention block.
  static constexpr int kSplitsPerIter = 8;
  static constexpr int kThreadColumns = 4;

  AttentionParams params;
  Schedule schedule;

  LATENTKV_DEVICE void operator()() const {
    const SplitTile split_tile = load_struct<Gpu>(schedule.split_tiles + split_block());
    if (split_tile.num_splits == 0) return;
    const QTile tile = load_struct<Gpu>(schedule.tiles + split_tile.tile);
    if (row() >= tile.rows) return;

    const QueryRow query = tile.row(row(), split_tile.kv_head, params.group_size);
    const LseSum lses = reduce_lses(split_tile);
    const bool is_empty = lses.sum == 0;
    const float lse = is_empty ? -kInfinity : lses.max_lse + Gpu::log2(lses.sum);
    const float sink_factor = row_epilogue<Gpu>(params, query, lse, Gpu::thread() == 0);
    const float factor = is_empty ? 0 : sink_factor / lses.sum;
    void* const output = params.output.at(query.token, query.head);

    for (int first = Gpu::thread(); first < params.value_dim; first += kThreads * kThreadColumns) {
      float acc[kThreadColumns] = {};
      add_splits(split_tile, lses.max_lse, first, acc);
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < kThreadColumns; ++index) {
        const int column = first + index * kThreads;
        if (column >= params.value_dim) break;
        store_float<Gpu>(params.output.dtype, output, column, acc[index] * factor);
      }
    }
  }

 private:
  /// `sum` adds up 2^(lse - max_lse) over the splits.
  struct LseSum {
    float max_lse;
    float sum;
  };

  LATENTKV_DEVICE int split_block() const { return Gpu::block() / schedule.tile_rows; }
  LATENTKV_DEVICE int row() const { return Gpu::block() % schedule.tile_rows; }

  LATENTKV_DEVICE std::int64_t partial_row(const SplitTile& split_tile, int split) const {
    return schedule.partial_row(split_block() + split * split_tile.group_blocks, split == 0) +
           row();
  }

  LATENTKV_DEVICE float lse_of(const SplitTile& split_tile, int split) const {
    return Gpu::load(schedule.partial_lses + partial_row(split_tile, split));
  }

  /// Every warp computes the same result, which saves a barrier.
  LATENTKV_DEVICE LseSum reduce_lses(const SplitTile& split_tile) const {
    const int lane = Gpu::thread() % Gpu::kLanes;
    float max_lse = -kInfinity;
    for (int split = lane; split < split_tile.num_splits; split += Gpu::kLanes) {
      max_lse = max(max_lse, lse_of(split_tile, split));
    }
    max_lse = warp_reduce_max<Gpu>(max_lse);
    if (max_lse == -kInfinity) max_lse = 0;
    float sum = 0;
    for (int split = lane; split < split_tile.num_splits; split += Gpu::kLanes) {
      sum += Gpu::exp2(lse_of(split_tile, split) - max_lse);
    }
    return {max_lse, warp_reduce_sum<Gpu>(sum)};
  }

  /// This thread's columns of one split's partial output.
  struct Partial {
    float lse;
    float values[kThreadColumns];
  };

  /// An index beyond the last split gives an empty split, with an LSE of -infinity.
  LATENTKV_DEVICE Partial load_split(const SplitTile& split_tile, int split,
                                     int first_column) const {
    Partial partial{-kInfinity, {}};
    if (split >= split_tile.num_splits) return partial;
    partial.lse = lse_of(split_tile, split);
    const float* const values =
        schedule.partial_outputs + partial_row(split_tile, split) * params.value_dim;
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kThreadColumns; ++index) {
      const int column = first_column + index * kThreads;
      if (column < params.value_dim) partial.values[index] = Gpu::load(values + column);
    }
    return partial;
  }

  LATENTKV_DEVICE void add_splits(const SplitTile& split_tile, float max_lse, int first_column,
                                  float (&acc)[kThreadColumns]) const {
    for (int first = 0; first < split_tile.num_splits; first += kSplitsPerIter) {
      Partial partials[kSplitsPerIter];
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < kSplitsPerIter; ++index) {
        partials[index] = load_split(split_tile, first + index, first_column);
      }
      LATENTKV_GPU_UNROLL
      for (const Partial& partial : partials) {
        const float scale = Gpu::exp2(partial.lse - max_lse);
        LATENTKV_GPU_UNROLL
        for (int index = 0; index < kThreadColumns; ++index) {
          acc[index] += scale * partial.values[index];
        }
      }
    }
  }
};

}  // namespace latentkv::detail::gpu
