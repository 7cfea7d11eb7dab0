// How a call's work is shared among a fixed number of blocks, whatever the lengths.
//
// Blocks work in *gangs*. A gang's blocks take neighbouring row tiles over the same keys at the
// same time, so that the cache is fetched once and then found in L2. An *item* is a gang's worth of
// row tiles for one KV head; its cost is its steps over the keys, plus a little for starting. The
// items are laid end to end, and each gang takes an equal *quota* of that line. So a block has at
// most two pieces of items that others share, its first and its last, and leaves a partial state
// for each.
#pragma once

#include <cstdint>

#include "gpu/attention/call.hpp"

namespace latentkv::detail::gpu {

/// In steps: loading the queries and storing the output.
inline constexpr int kItemOverhead = 2;

struct ScheduleHeader {
  std::uint64_t stamp;  ///< Of the plan and the sizes that it was made for.
  int gang;
  int items;  ///< Of one KV head. 0 if the call has no work, or its query offsets are bad.
  std::int64_t head_cost;
  std::int64_t quota;
};

/// A row tile that a block began and the same member of the following gangs went on with.
struct Split {
  int tile;
  int kv_head;
  int pieces;  ///< 0 if the block began none.
  int gang;
};

/// What a plan fixes, and the workspace's arrays.
struct Schedule {
  std::uint64_t stamp;
  int blocks;
  int tile_rows;
  int step_keys;
  bool splits_keys;  ///< If not, an item belongs whole to the gang in whose quota it starts.

  ScheduleHeader* header;
  std::int64_t* first_tiles;  ///< [sequences + 1]
  RowTile* tiles;
  std::int64_t* item_starts;    ///< [items + 1]
  std::int64_t* padded_starts;  ///< [blocks + 1], used while the schedule is made.
  Split* splits;                ///< [blocks]
  float* partial_outputs;       ///< [blocks, 2, tile_rows, value_dim]
  float* partial_lses;          ///< [blocks, 2, tile_rows]

  /// The first row of a block's partial state.
  constexpr std::int64_t partial_row(int block, bool begins_item) const {
    return (std::int64_t{2} * block + (begins_item ? 1 : 0)) * tile_rows;
  }

  /// Steps start at multiples of `step_keys`, so a key's place in a step never varies.
  constexpr int first_step(KeyRange keys) const { return keys.begin / step_keys; }
  constexpr int steps(KeyRange keys) const {
    return ceil_div(keys.end, step_keys) - first_step(keys);
  }
};

/// A block's part of one row tile.
struct Piece {
  RowTile tile;
  int kv_head;
  int first_key;             ///< At the start of a step.
  int end_key;               ///< Likewise.
  std::int64_t partial_row;  ///< -1 if the piece is the whole tile.
};

/// Walks this block's pieces. It keeps its place and reads the rest anew, as a kernel's main
/// loop has no registers to spare.
template <class Gpu>
class PieceWalk {
 public:
  LATENTKV_DEVICE PieceWalk(const Schedule& planned, int kv_heads)
      : schedule_(planned), kv_heads_(kv_heads), kv_head_(kv_heads) {
    record({});
    const ScheduleHeader header = load_record<Gpu>(planned.header);
    if (header.stamp != planned.stamp || header.items == 0) return;
    const std::int64_t begin = quota_begin(header);
    if (begin >= header.head_cost * kv_heads) return;
    kv_head_ = static_cast<int>(begin / header.head_cost);
    const std::int64_t offset = begin % header.head_cost;
    item_ = last_at_most(planned.item_starts, header.items, offset);
    if (!planned.splits_keys && Gpu::load(planned.item_starts + item_) < offset) step(header);
  }

  LATENTKV_DEVICE bool done() const { return kv_head_ == kv_heads_; }

  LATENTKV_DEVICE Piece piece() const {
    const Schedule& plan = schedule();
    const ScheduleHeader header = load_record<Gpu>(plan.header);
    const RowTile tile = load_record<Gpu>(plan.tiles + tile_index(header));
    const Extent item = extent(header);
    const bool whole = !plan.splits_keys || (item.begin >= 0 && item.end <= header.quota);
    // The tile may have fewer steps than its gang's longest.
    const auto key_at = [&](std::int64_t place) {
      const std::int64_t step = most<std::int64_t>(place - item.begin - kItemOverhead, 0);
      const auto own_step = static_cast<int>(least<std::int64_t>(step, plan.steps(tile.keys)));
      return (plan.first_step(tile.keys) + own_step) * plan.step_keys;
    };
    const int first_key = key_at(0);
    const int end_key = key_at(whole ? item.end : header.quota);
    return {tile, kv_head_, first_key, end_key,
            whole ? -1 : plan.partial_row(Gpu::block(), item.begin >= 0)};
  }

  LATENTKV_DEVICE void next() {
    const ScheduleHeader header = load_record<Gpu>(schedule().header);
    const Extent item = extent(header);
    if (schedule().splits_keys && item.begin >= 0 && item.end > header.quota) {
      const auto pieces = static_cast<int>(ceil_div(item.end, header.quota));
      record({tile_index(header), kv_head_, pieces, header.gang});
    }
    step(header);
  }

  /// The last of `count` rising values that is at most `wanted`, as the first is.
  static LATENTKV_DEVICE int last_at_most(const std::int64_t* values, int count,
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

 private:
  LATENTKV_DEVICE const Schedule& schedule() const { return Gpu::anew(schedule_); }

  /// Measured from the start of this gang's quota.
  struct Extent {
    std::int64_t begin;
    std::int64_t end;
  };

  /// Blocks beyond the last whole gang start beyond the end of the work.
  static LATENTKV_DEVICE std::int64_t quota_begin(const ScheduleHeader& header) {
    return Gpu::block() / header.gang * header.quota;
  }

  LATENTKV_DEVICE int tile_index(const ScheduleHeader& header) const {
    return item_ * header.gang + Gpu::block() % header.gang;
  }

  LATENTKV_DEVICE Extent extent(const ScheduleHeader& header) const {
    const std::int64_t head_begin = kv_head_ * header.head_cost - quota_begin(header);
    return {head_begin + Gpu::load(schedule().item_starts + item_),
            head_begin + Gpu::load(schedule().item_starts + item_ + 1)};
  }

  LATENTKV_DEVICE void step(const ScheduleHeader& header) {
    if (extent(header).end >= header.quota) {
      kv_head_ = kv_heads_;
    } else if (++item_ == header.items) {
      item_ = 0;
      ++kv_head_;
    }
  }

  LATENTKV_DEVICE void record(const Split& split) const {
    if (Gpu::thread() == 0) store_record<Gpu>(schedule().splits + Gpu::block(), split);
  }

  const Schedule& schedule_;
  int kv_heads_;
  int kv_head_;
  int item_ = 0;
};

}  // namespace latentkv::detail::gpu
