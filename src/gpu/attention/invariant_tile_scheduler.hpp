// The tile scheduler of kernels that also take batch-invariant plans (invariant_schedule.hpp).
#pragma once

#include <cstdint>

#include "gpu/attention/invariant_schedule.hpp"
#include "gpu/attention/split_merger.hpp"

namespace latentkv::detail::gpu {

/// Acts as TileScheduler unless the plan is batch-invariant. Then every split is stored as a
/// partial output, and the kernel calls `merge` after its epilogue. The choice is made at run time,
/// so that one instantiation of a kernel serves both.
template <class Gpu>
class InvariantTileScheduler : private TileScheduler<Gpu> {
  using Base = TileScheduler<Gpu>;

 public:
  LATENTKV_DEVICE InvariantTileScheduler(const Schedule& planned, int kv_heads)
      : Base(planned, kv_heads) {
    if (planned.batch_invariant) find_split();
  }

  using Base::done;

  LATENTKV_DEVICE KvSplit split() const {
    const Schedule& plan = schedule();
    if (!plan.batch_invariant) return Base::split();
    const Item item = load_item();
    const int first_tile = plan.first_key_tile(item.tile.keys);
    const int end_tile = first_tile + plan.key_tiles(item.tile.keys);
    return {item.tile, kv_head(), max(split_ * kSplitTiles, first_tile) * plan.tile_keys,
            min((split_ + 1) * kSplitTiles, end_tile) * plan.tile_keys,
            item.buffers.chunk_splits == 1 ? item.buffers.row(plan, split_ - item.splits.begin)
                                           : block_buffer_row<Gpu>(plan, split_buffer)};
  }

  /// All the block's `Threads` threads call this.
  template <int Threads>
  LATENTKV_DEVICE void merge(const AttentionParams& params) const {
    const Schedule& plan = schedule();
    if (!plan.batch_invariant) return;
    const Item item = load_item();
    if (item.buffers.chunk_splits == 1) return;
    const bool is_whole = item.buffers.chunk_splits == 0;
    const int segment = split_ / kSegmentSplits - item.splits.begin / kSegmentSplits;
    const bool is_last = split_ + 1 == item.splits.end;
    const bool updates_total = is_whole && (is_last || (split_ + 1) % kSegmentSplits == 0);
    SplitMerger<Gpu, Threads>{
        .params = params,
        .schedule = plan,
        .tile = item.tile,
        .kv_head = kv_head(),
        .segment_row = is_whole ? block_buffer_row<Gpu>(plan, segment_buffer)
                                : item.buffers.row(plan, segment),
        .continues_segment = split_ > item.splits.begin && split_ % kSegmentSplits != 0,
        .updates_total = updates_total,
        .continues_total = updates_total && segment > 0,
        .writes_output = updates_total && is_last}();
  }

  LATENTKV_DEVICE void next() {
    if (!schedule().batch_invariant) return Base::next();
    const Item item = load_item();
    // A chunked item is longer than a group's range, so a block starts at most one.
    if (item.buffers.chunk_splits > 0 && split_ == item.splits.begin) {
      record({tile_index(item.header), kv_head(), item.splits.chunks(item.buffers.chunk_splits),
              item.header.group_blocks});
    }
    if (++split_ < own_splits(item).end) return;
    advance(item.header);
    find_split();
  }

 private:
  using Base::advance;
  using Base::extent;
  using Base::kv_head;
  using Base::record;
  using Base::schedule;
  using Base::tile_index;

  /// This block's Q tile of the current work item.
  struct Item {
    ScheduleHeader header;
    QTile tile;
    SplitRange splits;
    ChunkBuffers buffers;
  };

  LATENTKV_DEVICE Item load_item() const {
    const Schedule& plan = schedule();
    const ScheduleHeader header = load_struct<Gpu>(plan.header);
    const QTile tile = load_struct<Gpu>(plan.tiles + tile_index(header));
    return {header, tile, SplitRange::of(plan, tile.keys),
            ChunkBuffers::of<Gpu>(plan, header, tile_index(header), kv_head())};
  }

  /// The splits of the chunks that start in this group's range. A whole tile is one chunk.
  LATENTKV_DEVICE SplitRange own_splits(const Item& item) const {
    const std::int64_t item_begin = extent(item.header).begin;
    const int first_tile = schedule().first_key_tile(item.tile.keys);
    const int chunk_splits = item.buffers.chunk_splits;
    const auto first_split_from = [&](std::int64_t work) {
      const std::int64_t offset = work - item_begin;
      if (offset <= 0) return item.splits.begin;
      const std::int64_t split = ceil_div(first_tile + offset, kSplitTiles);
      if (chunk_splits == 0 || split >= item.splits.end) return item.splits.end;
      return min(round_up(static_cast<int>(split), chunk_splits), item.splits.end);
    };
    return {first_split_from(0), first_split_from(item.header.work_per_group)};
  }

  /// Moves to this block's first split of the current work item, or else of a later one.
  LATENTKV_DEVICE void find_split() {
    while (!done()) {
      const Item item = load_item();
      const SplitRange own = own_splits(item);
      split_ = own.begin;
      if (own.begin < own.end) return;
      advance(item.header);
    }
  }

  int split_ = 0;
};

}  // namespace latentkv::detail::gpu
