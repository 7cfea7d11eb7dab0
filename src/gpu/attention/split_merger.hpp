// Merges a KV split that a block has just computed into the block's running partial outputs, under
// a batch-invariant plan. It works in the workspace, so it needs no registers in the main loop and
// does not depend on a register layout.
#pragma once

#include <cstdint>

#include "gpu/attention/invariant_merge.hpp"
#include "gpu/attention/invariant_schedule.hpp"

namespace latentkv::detail::gpu {

template <class Gpu, int Threads>
struct SplitMerger {
  const AttentionParams& params;
  const Schedule& schedule;
  QTile tile;
  int kv_head;
  std::int64_t segment_row;  ///< The first row of the segment's buffer.
  bool continues_segment;    ///< Whether the segment's buffer holds earlier splits.
  bool updates_total;        ///< Whether the split ends a segment of a tile that is not chunked.
  bool continues_total;      ///< Whether it does, and the total's buffer holds earlier segments.
  bool writes_output;        ///< Whether it does, and the segment is the tile's last.

  /// The split is in the block's `split_buffer`. Its epilogue must have a barrier between the
  /// stores of its log-sum-exps and those of its values.
  LATENTKV_DEVICE void operator()() const {
    const int thread = Gpu::reload(Gpu::thread());
    LATENTKV_GPU_NO_UNROLL
    for (int row = thread; row < tile.rows; row += Threads) {
      store_struct<Gpu>(scales_of(row), merge_states(row));
    }
    Gpu::barrier();
    LATENTKV_GPU_NO_UNROLL
    for (int row = thread / Gpu::kLanes; row < tile.rows; row += Threads / Gpu::kLanes) {
      const RowMergeScales scales = load_struct<Gpu>(scales_of(row));
      LATENTKV_GPU_NO_UNROLL
      for (int first = thread % Gpu::kLanes; first < params.value_dim;
           first += Gpu::kLanes * kLaneColumns) {
        merge_values(row, first, scales);
      }
    }
  }

 private:
  static constexpr int kLaneColumns = 8;  ///< Loads in flight from each buffer.
  using Values = float[kLaneColumns];

  LATENTKV_DEVICE std::int64_t own_row(BlockBuffer buffer, int row) const {
    return block_buffer_row<Gpu>(schedule, buffer) + row;
  }

  LATENTKV_DEVICE RowMergeScales* scales_of(int row) const {
    const std::int64_t block = Gpu::reload(Gpu::block());
    return schedule.invariant.row_scales + block * schedule.tile_rows + row;
  }

  LATENTKV_DEVICE MergeState load_state(std::int64_t partial_row) const {
    return {Gpu::load(schedule.partial_lses + partial_row),
            Gpu::load(schedule.invariant.partial_sums + partial_row)};
  }

  LATENTKV_DEVICE void store_state(std::int64_t partial_row, MergeState state) const {
    Gpu::store(schedule.partial_lses + partial_row, state.max_lse);
    Gpu::store(schedule.invariant.partial_sums + partial_row, state.sum);
  }

  LATENTKV_DEVICE RowMergeScales merge_states(int row) const {
    const float lse = Gpu::load(schedule.partial_lses + own_row(split_buffer, row));
    MergeState segment = continues_segment ? load_state(segment_row + row) : MergeState{};
    MergeState total = continues_total ? load_state(own_row(total_buffer, row)) : MergeState{};
    RowMergeScales scales{.segment = merge_into<Gpu>(segment, MergeState::of_split(lse))};
    scales.total = merge_into<Gpu>(total, segment);
    if (writes_output) {
      scales.output =
          merged_row_epilogue<Gpu>(params, tile.row(row, kv_head, params.group_size), total, true);
    } else if (updates_total) {
      store_state(own_row(total_buffer, row), total);
    } else {
      store_state(segment_row + row, segment);
    }
    return scales;
  }

  LATENTKV_DEVICE float* values_of(std::int64_t partial_row) const {
    return schedule.partial_outputs + partial_row * params.value_dim;
  }

  LATENTKV_DEVICE void load_values(std::int64_t partial_row, int first, Values& values) const {
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kLaneColumns; ++index) {
      const int column = Gpu::reload(first) + index * Gpu::kLanes;
      if (column < params.value_dim) values[index] = Gpu::load(values_of(partial_row) + column);
    }
  }

  LATENTKV_DEVICE void merge_values(int row, int first, const RowMergeScales& scales) const {
    Values split = {};
    Values segment = {};
    Values total = {};
    load_values(own_row(split_buffer, row), first, split);
    if (continues_segment) load_values(segment_row + row, first, segment);
    if (continues_total) load_values(own_row(total_buffer, row), first, total);

    DType type = DType::f32;
    void* target = values_of(updates_total ? own_row(total_buffer, row) : segment_row + row);
    if (writes_output) {
      const QueryRow query = tile.row(row, kv_head, params.group_size);
      type = params.output.dtype;
      target = params.output.at(query.token, query.head);
    }
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kLaneColumns; ++index) {
      const int column = first + index * Gpu::kLanes;
      if (column >= params.value_dim) break;
      float value = scales.segment.apply(segment[index], split[index]);
      if (updates_total) value = scales.total.apply(total[index], value);
      if (writes_output) value *= scales.output;
      store_float<Gpu>(type, target, column, value);
    }
  }
};

}  // namespace latentkv::detail::gpu
