// The split-KV schedule: how a call's work is divided among a fixed number of persistent blocks.
//
// Blocks run in block groups. The blocks of a group take neighbouring Q tiles over the same keys
// at the same time, so that the keys are fetched once and then hit in L2. A work item is one
// group's Q tiles for one KV head. Its cost is its number of key tiles plus a fixed overhead.
//
// As in Stream-K, the work items are laid end to end and each group takes an equal length,
// `work_per_group`. Only a group's first and last items can be shared with other groups, so each
// block writes at most two partial outputs, which the combine kernel merges.
// A batch-invariant plan divides the items differently: see invariant_schedule.hpp.
#pragma once

#include <cstdint>

#include "gpu/attention/params.hpp"

namespace latentkv::detail::gpu {

/// The cost of loading Q and storing the output, in key tiles.
inline constexpr int kWorkItemOverhead = 2;

struct ScheduleHeader {
  std::uint64_t fingerprint;  ///< Identifies the plan and the array sizes.
  int group_blocks;           ///< Blocks in a block group.
  int items;  ///< Work items for each KV head. 0 if there is no work or the offsets are bad.
  std::int64_t cost_per_kv_head;  ///< The cost of all work items of one KV head.
  std::int64_t work_per_group;
};

/// A Q tile whose first KV split is this block's. The blocks at the same index in the following
/// groups have its other splits.
struct SplitTile {
  int tile;
  int kv_head;
  int num_splits;  ///< 0 if the block starts no split tile.
  int group_blocks;
};

struct RowMergeScales;

/// The arrays that only a batch-invariant plan has.
struct InvariantArrays {
  int* chunk_splits;  ///< The KV splits in a chunk of a chunked work item.
  /// [items + 1] Prefix sums of the pool buffers that each Q tile of a work item has.
  std::int64_t* buffer_offsets;
  float* partial_sums;         ///< MergeState::sum for each of `partial_lses`.
  RowMergeScales* row_scales;  ///< [blocks, tile_rows]
};

/// What a plan fixes, and the workspace's arrays.
struct Schedule {
  std::uint64_t fingerprint;
  int blocks;
  int tile_rows;
  int tile_keys;
  bool batch_invariant;  ///< If true, the partial outputs are buffers (invariant_schedule.hpp).

  ScheduleHeader* header;
  std::int64_t* tile_offsets;  ///< [sequences + 1]
  QTile* tiles;
  std::int64_t* item_offsets;    ///< [items + 1]
  std::int64_t* padded_offsets;  ///< [blocks + 1], used while the schedule is made.
  SplitTile* split_tiles;        ///< [blocks]
  float* partial_outputs;        ///< [blocks, 2, tile_rows, value_dim]
  float* partial_lses;           ///< [blocks, 2, tile_rows]
  InvariantArrays invariant;

  /// The first row of one of a block's two partial outputs.
  constexpr std::int64_t partial_row(int block, bool begins_item) const {
    return (std::int64_t{2} * block + (begins_item ? 1 : 0)) * tile_rows;
  }

  /// Key tiles start at multiples of `tile_keys`, so a key's column in its tile is always the same.
  constexpr int first_key_tile(KeyRange keys) const { return keys.begin / tile_keys; }
  constexpr int key_tiles(KeyRange keys) const {
    return ceil_div(keys.end, tile_keys) - first_key_tile(keys);
  }
};

/// The keys of one Q tile that one block attends to.
struct KvSplit {
  QTile tile;
  int kv_head;
  int first_key;             ///< A multiple of `tile_keys`.
  int end_key;               ///< A multiple of `tile_keys`.
  std::int64_t partial_row;  ///< -1 if the split has all the Q tile's keys.
};

/// All that a TileScheduler holds, for a kernel that keeps it in shared memory.
struct alignas(8) SchedulerState {
  int kv_head;
  int item;
};

/// Iterates over this block's KV splits. Holds only the item index and reloads the rest, to save
/// registers in the main loop. A batch-invariant plan needs InvariantTileScheduler instead.
template <class Gpu>
class TileScheduler {
 public:
  LATENTKV_DEVICE TileScheduler(const Schedule& planned, int kv_heads)
      : schedule_(planned), kv_heads_(kv_heads), kv_head_(kv_heads) {
    record({});
    const ScheduleHeader header = load_struct<Gpu>(planned.header);
    if (header.fingerprint != planned.fingerprint || header.items == 0) return;
    const std::int64_t begin = group_begin(header);
    if (begin >= header.cost_per_kv_head * kv_heads) return;
    kv_head_ = static_cast<int>(begin / header.cost_per_kv_head);
    item_ = find_interval(planned.item_offsets, header.items, begin % header.cost_per_kv_head);
  }

  LATENTKV_DEVICE TileScheduler(const Schedule& planned, int kv_heads, SchedulerState position)
      : schedule_(planned), kv_heads_(kv_heads), kv_head_(position.kv_head), item_(position.item) {}

  LATENTKV_DEVICE SchedulerState position() const { return {kv_head_, item_}; }
  LATENTKV_DEVICE bool done() const { return kv_head_ == kv_heads_; }

  LATENTKV_DEVICE KvSplit split() const {
    const Schedule& plan = schedule();
    const ScheduleHeader header = load_struct<Gpu>(plan.header);
    const QTile tile = load_struct<Gpu>(plan.tiles + tile_index(header));
    const Extent item = extent(header);
    const bool whole = item.begin >= 0 && item.end <= header.work_per_group;
    // This Q tile may have fewer key tiles than the longest in its group.
    const auto key_at = [&](std::int64_t work) {
      const std::int64_t offset = max<std::int64_t>(work - item.begin - kWorkItemOverhead, 0);
      const auto own_tile = static_cast<int>(min<std::int64_t>(offset, plan.key_tiles(tile.keys)));
      return (plan.first_key_tile(tile.keys) + own_tile) * plan.tile_keys;
    };
    const int first_key = key_at(0);
    const int end_key = key_at(whole ? item.end : header.work_per_group);
    return {tile, kv_head_, first_key, end_key,
            whole ? -1 : plan.partial_row(Gpu::reload(Gpu::block()), item.begin >= 0)};
  }

  /// The index of the current split's Q tile in the schedule's `tiles`.
  LATENTKV_DEVICE int tile_index() const { return tile_index(load_struct<Gpu>(schedule().header)); }

  LATENTKV_DEVICE void next() {
    const ScheduleHeader header = load_struct<Gpu>(schedule().header);
    const Extent item = extent(header);
    if (item.begin >= 0 && item.end > header.work_per_group) {
      const auto num_splits = static_cast<int>(ceil_div(item.end, header.work_per_group));
      record({tile_index(header), kv_head_, num_splits, header.group_blocks});
    }
    advance(header);
  }

  /// Binary search: the index of the last of `count` ascending values that is at most `wanted`. The
  /// first value must be at most `wanted`.
  static LATENTKV_DEVICE int find_interval(const std::int64_t* values, int count,
                                           std::int64_t wanted) {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      if (Gpu::load(values + middle) <= wanted) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

 protected:
  LATENTKV_DEVICE const Schedule& schedule() const { return Gpu::reload(schedule_); }
  LATENTKV_DEVICE int kv_head() const { return kv_head_; }

  /// A work item's range, relative to the start of this group's work.
  struct Extent {
    std::int64_t begin;
    std::int64_t end;
  };

  /// Blocks that belong to no whole group get a start past the end of the work.
  static LATENTKV_DEVICE std::int64_t group_begin(const ScheduleHeader& header) {
    return Gpu::block() / header.group_blocks * header.work_per_group;
  }

  LATENTKV_DEVICE int tile_index(const ScheduleHeader& header) const {
    return item_ * header.group_blocks + Gpu::block() % header.group_blocks;
  }

  LATENTKV_DEVICE Extent extent(const ScheduleHeader& header) const {
    const std::int64_t head_begin = kv_head_ * header.cost_per_kv_head - group_begin(header);
    return {head_begin + Gpu::load(schedule().item_offsets + item_),
            head_begin + Gpu::load(schedule().item_offsets + item_ + 1)};
  }

  LATENTKV_DEVICE void advance(const ScheduleHeader& header) {
    if (extent(header).end >= header.work_per_group) {
      kv_head_ = kv_heads_;
    } else if (++item_ == header.items) {
      item_ = 0;
      ++kv_head_;
    }
  }

  LATENTKV_DEVICE void record(const SplitTile& split_tile) const {
    if (Gpu::reload(Gpu::thread()) != 0) return;
    store_struct<Gpu>(schedule().split_tiles + Gpu::reload(Gpu::block()), split_tile);
  }

 private:
  const Schedule& schedule_;
  int kv_heads_;
  int kv_head_;
  int item_ = 0;
};

}  // namespace latentkv::detail::gpu
