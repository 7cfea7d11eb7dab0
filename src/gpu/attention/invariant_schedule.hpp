// The KV splits of a batch-invariant plan, and how blocks share them.
//
// A row's result is defined without regard to the blocks. Its keys are cut into KV splits at
// multiples of `kSplitTiles` key tiles, and each split's softmax starts afresh. The splits of a
// segment, which starts at a multiple of `kSegmentSplits` splits, are merged from left to right,
// and then so are the segments.
//
// Work items are laid end to end as in schedule.hpp. A short item is not divided: the group whose
// range contains its start computes and merges all its splits. A long item is divided into chunks,
// assigned by the same rule; each chunk writes a pool buffer, and the combine kernel merges them. A
// chunk is one split if the pool has room, and otherwise one segment.
#pragma once

#include <cstdint>

#include "gpu/attention/schedule.hpp"

namespace latentkv::detail::gpu {

// Changing either of these changes the results' bits.
inline constexpr int kSplitTiles = 32;
inline constexpr int kSegmentSplits = 8;

/// A buffer holds one partial output of a Q tile. Each block has these three for its own use.
enum BlockBuffer { split_buffer, segment_buffer, total_buffer };
inline constexpr int kBlockBuffers = 3;
/// The pool follows the blocks' own buffers.
inline constexpr int kPoolBuffersPerBlock = 4;

/// The first row of one of this block's own buffers.
template <class Gpu>
LATENTKV_DEVICE std::int64_t block_buffer_row(const Schedule& schedule, BlockBuffer buffer) {
  return (std::int64_t{Gpu::reload(Gpu::block())} * kBlockBuffers + buffer) * schedule.tile_rows;
}

/// The indices [begin, end) of KV splits, counted from key 0.
struct SplitRange {
  int begin;
  int end;

  /// A tile without keys has one empty split, so that its output is written.
  static constexpr SplitRange of(const Schedule& schedule, KeyRange keys) {
    const int first_tile = schedule.first_key_tile(keys);
    const int end_tile = first_tile + max(schedule.key_tiles(keys), 1);
    return {first_tile / kSplitTiles, ceil_div(end_tile, kSplitTiles)};
  }

  constexpr int chunks(int chunk_splits) const {
    return ceil_div(end, chunk_splits) - begin / chunk_splits;
  }
};

/// The pool buffers of one Q tile and KV head: one for each chunk, in order.
struct ChunkBuffers {
  std::int64_t first;  ///< Counted from the start of the partial outputs.
  int chunk_splits;    ///< KV splits in a chunk. 0 if the tile is not chunked.

  template <class Gpu>
  static LATENTKV_DEVICE ChunkBuffers of(const Schedule& schedule, const ScheduleHeader& header,
                                         int tile, int kv_head) {
    const std::int64_t* const buffer_offsets = schedule.invariant.buffer_offsets;
    const int item = tile / header.group_blocks;
    const std::int64_t earlier = Gpu::load(buffer_offsets + item);
    const std::int64_t buffers = Gpu::load(buffer_offsets + item + 1) - earlier;
    const std::int64_t head_buffers = Gpu::load(buffer_offsets + header.items);
    const int chunk_splits = Gpu::load(schedule.invariant.chunk_splits);
    const std::int64_t in_pool = (kv_head * head_buffers + earlier) * header.group_blocks +
                                 tile % header.group_blocks * buffers;
    return {std::int64_t{schedule.blocks} * kBlockBuffers + in_pool,
            buffers > 0 ? chunk_splits : 0};
  }

  constexpr std::int64_t row(const Schedule& schedule, int chunk) const {
    return (first + chunk) * schedule.tile_rows;
  }
};

}  // namespace latentkv::detail::gpu
