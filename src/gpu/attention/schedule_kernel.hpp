// The first launch of a call: one block reads the lengths and writes the schedule (schedule.hpp).
#pragma once

#include <cstdint>

#include "gpu/attention/invariant_schedule.hpp"

namespace latentkv::detail::gpu {

inline constexpr int kMaxGroupBlocks = 8;

template <class Gpu>
struct ScheduleKernel {
  static constexpr int kThreads = 128;

  /// Each thread's contribution to the block-wide reductions.
  struct Shared {
    std::int64_t sums[kThreads];
    std::uint32_t allowed_group_sizes[kThreads];
  };

  AttentionParams params;
  Schedule schedule;
  int max_query_tokens;
  int max_kv_length;
  int mask_tokens;                    ///< The tokens that the mask's data covers.
  std::uint32_t allowed_group_sizes;  ///< Bit n allows groups of n blocks.
  int min_work_per_group;             ///< A shorter split would cost more to combine than it saves.

  LATENTKV_DEVICE void operator()() const {
    ScheduleHeader header{.fingerprint = schedule.fingerprint};
    const std::int64_t tiles = count_tiles(header.group_blocks);
    if (header.group_blocks > 0) {
      header.items = static_cast<int>(tiles / header.group_blocks);
      header.cost_per_kv_head = prefix_sums(schedule.item_offsets, header.items, [&](int item) {
        return write_item(item, header.group_blocks);
      });
      const std::int64_t share = ceil_div(header.cost_per_kv_head * params.kv_heads,
                                          schedule.blocks / header.group_blocks);
      if (schedule.batch_invariant) {
        header.work_per_group = choose_chunks(header, share);
      } else {
        header.work_per_group = max<std::int64_t>(share, min_work_per_group);
        align_items(header);
      }
    }
    if (Gpu::thread() == 0) store_struct<Gpu>(schedule.header, header);
  }

 private:
  static LATENTKV_DEVICE Shared& shared() {
    return *reinterpret_cast<Shared*>(Gpu::shared_memory());
  }

  /// Writes the exclusive prefix sums [count + 1] of `value(index)`, and returns the total.
  template <class Value>
  static LATENTKV_DEVICE std::int64_t prefix_sums(std::int64_t* sums, int count, Value value) {
    const std::int64_t chunk = ceil_div(count, kThreads);
    const auto begin = static_cast<int>(min<std::int64_t>(Gpu::thread() * chunk, count));
    const auto end = static_cast<int>(min<std::int64_t>(begin + chunk, count));
    std::int64_t own = 0;
    for (int index = begin; index < end; ++index) {
      Gpu::store(sums + index, own);
      own += value(index);
    }
    Gpu::store(&shared().sums[Gpu::thread()], own);
    Gpu::barrier();

    std::int64_t earlier = 0;
    std::int64_t total = 0;
    for (int thread = 0; thread < min(count, kThreads); ++thread) {
      if (thread == Gpu::thread()) earlier = total;
      total += Gpu::load(&shared().sums[thread]);
    }
    for (int index = begin; index < end; ++index) {
      Gpu::store(sums + index, earlier + Gpu::load(sums + index));
    }
    if (Gpu::thread() == 0) Gpu::store(sums + count, total);
    Gpu::barrier();
    return total;
  }

  /// Returns the number of Q tiles. Sets `group_blocks` to the largest allowed size that divides
  /// every sequence's tile count, or to 0 if the query offsets are bad.
  LATENTKV_DEVICE std::int64_t count_tiles(int& group_blocks) const {
    std::uint32_t* const own_sizes = &shared().allowed_group_sizes[Gpu::thread()];
    Gpu::store(own_sizes, allowed_group_sizes);
    const std::int64_t total =
        prefix_sums(schedule.tile_offsets, params.sequences, [&](int sequence) {
          const int queries = checked_queries(sequence);
          const std::int64_t tiles = tiles_of(max(queries, 0));
          Gpu::store(own_sizes, queries < 0 ? 0U : Gpu::load(own_sizes) & divisors(tiles));
          return tiles;
        });
    std::uint32_t sizes = allowed_group_sizes;
    for (int thread = 0; thread < min(params.sequences, kThreads); ++thread) {
      sizes &= Gpu::load(&shared().allowed_group_sizes[thread]);
    }
    for (int size = 1; size <= kMaxGroupBlocks; ++size) {
      if ((sizes >> size & 1U) != 0) group_blocks = size;
    }
    return total;
  }

  /// The sequence's query count. Negative if its offsets decrease, or exceed the plan's capacity or
  /// the mask's data.
  LATENTKV_DEVICE int checked_queries(int sequence) const {
    const std::int64_t first = Gpu::load(params.query_offsets);
    const int begin = Gpu::load(params.query_offsets + sequence);
    const int end = Gpu::load(params.query_offsets + sequence + 1);
    if (begin < 0 || end < begin || end > mask_tokens || end - first > max_query_tokens) return -1;
    return end - begin;
  }

  LATENTKV_DEVICE std::int64_t tiles_of(std::int64_t queries) const {
    if (params.mask == MaskKind::sparse)
      return queries * ceil_div(params.group_size, schedule.tile_rows);
    return ceil_div(queries * params.group_size, schedule.tile_rows);
  }

  static LATENTKV_DEVICE std::uint32_t divisors(std::int64_t count) {
    std::uint32_t sizes = 0;
    for (int size = 1; size <= kMaxGroupBlocks; ++size) {
      if (count % size == 0) sizes |= 1U << size;
    }
    return sizes;
  }

  /// A group whose work spans two items pays the overhead twice and writes two partial outputs.
  /// This pads the items to group boundaries, if that adds at most 1/16 to the work per group.
  LATENTKV_DEVICE void align_items(ScheduleHeader& header) const {
    constexpr int kSlack = 16;
    const int groups = schedule.blocks / header.group_blocks;
    if (header.items > groups / params.kv_heads) return;
    const std::int64_t work_per_group = header.work_per_group + header.work_per_group / kSlack;
    const std::int64_t cost_per_kv_head =
        prefix_sums(schedule.padded_offsets, header.items, [&](int item) {
          const std::int64_t* const start = schedule.item_offsets + item;
          return round_up(Gpu::load(start + 1) - Gpu::load(start), work_per_group);
        });
    if (cost_per_kv_head * params.kv_heads > groups * work_per_group) return;
    for (int item = Gpu::thread(); item <= header.items; item += kThreads) {
      Gpu::store(schedule.item_offsets + item, Gpu::load(schedule.padded_offsets + item));
    }
    header.cost_per_kv_head = cost_per_kv_head;
    header.work_per_group = work_per_group;
  }

  /// Chooses the chunk size and the items to chunk (invariant_schedule.hpp), and returns the work
  /// per group. If the pool cannot hold all the items that exceed it, only the longest are chunked.
  LATENTKV_DEVICE std::int64_t choose_chunks(const ScheduleHeader& header,
                                             std::int64_t share) const {
    const std::int64_t pool_buffers = std::int64_t{schedule.blocks} * kPoolBuffersPerBlock;
    for (int attempt = 0;; ++attempt) {
      const int chunk_splits = attempt % 2 == 0 ? 1 : kSegmentSplits;
      const int chunk_tiles = chunk_splits * kSplitTiles;
      // Give each group at least one chunk. Otherwise only every n-th block has work, and those
      // blocks may all land on the same few SMs.
      const std::int64_t work_per_group = max<std::int64_t>(share, chunk_tiles);
      const std::int64_t max_whole_tiles = work_per_group << (attempt / 2);
      const std::int64_t buffers =
          prefix_sums(schedule.invariant.buffer_offsets, header.items, [&](int item) {
            const std::int64_t* const start = schedule.item_offsets + item;
            const std::int64_t tiles = Gpu::load(start + 1) - Gpu::load(start) - kWorkItemOverhead;
            // A tile's keys may start inside a chunk, and so reach into one more.
            return tiles > max_whole_tiles ? ceil_div(tiles, chunk_tiles) + 1 : 0;
          });
      if (buffers * params.kv_heads * header.group_blocks > pool_buffers) continue;
      if (Gpu::thread() == 0) Gpu::store(schedule.invariant.chunk_splits, chunk_splits);
      return buffers > 0 ? work_per_group : share;
    }
  }

  /// Writes a work item's Q tiles, and returns its cost.
  LATENTKV_DEVICE std::int64_t write_item(int item, int group_blocks) const {
    const int first = item * group_blocks;
    const int sequence =
        TileScheduler<Gpu>::find_interval(schedule.tile_offsets, params.sequences, first);
    const auto earlier = static_cast<int>(Gpu::load(schedule.tile_offsets + sequence));
    int key_tiles = 0;
    for (int index = first; index < first + group_blocks; ++index) {
      const QTile tile = params.mask == MaskKind::sparse ? sparse_tile(sequence, index - earlier)
                                                         : dense_tile(sequence, index - earlier);
      store_struct<Gpu>(schedule.tiles + index, tile);
      key_tiles = max(key_tiles, schedule.key_tiles(tile.keys));
    }
    return key_tiles + kWorkItemOverhead;
  }

  LATENTKV_DEVICE QTile sparse_tile(int sequence, int index) const {
    const int tiles_per_token = ceil_div(params.group_size, schedule.tile_rows);
    const int first_head = index % tiles_per_token * schedule.tile_rows;
    const int token = Gpu::load(params.query_offsets + sequence) + index / tiles_per_token;
    const int first_keys = list_length(params.caches[0], token);
    const int extra_keys = list_length(params.caches[1], token);
    return {.table_row = token,
            .token = token,
            .first_head = first_head,
            .rows = min(schedule.tile_rows, params.group_size - first_head),
            .keys = {0, extra_keys > 0 ? params.caches[1].first_key + extra_keys : first_keys},
            .causal_end = 0,
            .prefix = first_keys};
  }

  static LATENTKV_DEVICE int list_length(const KvCacheParams& cache, int token) {
    if (cache.list_lengths == nullptr) return cache.entries_per_row;
    return min(max(Gpu::load(cache.list_lengths + token), 0), cache.entries_per_row);
  }

  LATENTKV_DEVICE QTile dense_tile(int sequence, int index) const {
    const int first_token = Gpu::load(params.query_offsets + sequence);
    const int queries = Gpu::load(params.query_offsets + sequence + 1) - first_token;
    const int length = min(max(Gpu::load(params.kv_lengths + sequence), 0), max_kv_length);
    const std::int64_t first_row = std::int64_t{index} * schedule.tile_rows;
    const auto query = static_cast<int>(first_row / params.group_size);
    const std::int64_t rows_left = std::int64_t{queries} * params.group_size - first_row;
    const TableRow table = table_row(sequence, length);
    QTile tile{.table_row = table.row,
               .token = first_token + query,
               .first_head = static_cast<int>(first_row % params.group_size),
               .rows = static_cast<int>(min<std::int64_t>(schedule.tile_rows, rows_left)),
               .keys = {0, table.keys},
               .causal_end = length - queries + query + 1,
               .prefix = length - queries};

    const int tokens = ceil_div(tile.first_head + tile.rows, params.group_size);
    const bool has_drafts =
        params.tree != nullptr && (params.mask == MaskKind::tree || queries <= kMaxDraftTokens);
    if (!has_drafts) tile.prefix = kMaxKvLength;
    if (params.mask == MaskKind::causal && !has_drafts) {
      tile.keys.end = min(tile.keys.end, max(tile.causal_end + tokens - 1, 0));
    }
    if (params.mask == MaskKind::ranges)
      tile.keys = union_of_ranges(tile.token, tokens, tile.keys.end);
    return tile;
  }

  struct TableRow {
    int row;   ///< See QTile::table_row.
    int keys;  ///< The sequence's length, clamped to what the page table covers.
  };

  LATENTKV_DEVICE TableRow table_row(int sequence, int length) const {
    if (params.table_kind == PageTableView::Kind::contiguous) return {sequence, length};
    int row = sequence;
    std::int64_t entries = params.caches[0].entries_per_row;
    if (params.table_kind != PageTableView::Kind::padded) {
      row = Gpu::load(params.page_offsets + sequence);
      const std::int64_t end = params.table_kind == PageTableView::Kind::compressed
                                   ? Gpu::load(params.page_offsets + sequence + 1)
                                   : params.page_entries;
      entries = min(end, params.page_entries) - row;
      if (row < 0 || entries <= 0) return {0, 0};
    }
    return {row,
            static_cast<int>(min<std::int64_t>(entries * params.keys_per_entry.value(), length))};
  }

  LATENTKV_DEVICE KeyRange union_of_ranges(int first_token, int tokens, int length) const {
    KeyRange all{length, 0};
    for (int token = first_token; token < first_token + tokens; ++token) {
      const KeyRange range = load_range<Gpu>(params.ranges + token);
      const KeyRange seen{max(range.begin, 0), min(range.end, length)};
      if (seen.begin < seen.end) all = {min(all.begin, seen.begin), max(all.end, seen.end)};
    }
    return all.begin < all.end ? all : KeyRange{};
  }
};

}  // namespace latentkv::detail::gpu
