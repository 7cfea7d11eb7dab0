// The first launch of a call: one block reads the lengths and writes the schedule (schedule.hpp).
#pragma once

#include <cstdint>

#include "gpu/attention/schedule.hpp"

namespace latentkv::detail::gpu {

inline constexpr int kLargestGang = 8;

template <class Gpu>
struct ScheduleKernel {
  static constexpr int kThreads = 128;

  /// What each thread tells the others.
  struct Shared {
    std::int64_t sums[kThreads];
    std::uint32_t gang_sizes[kThreads];
  };

  Call call;
  Schedule schedule;
  int max_query_tokens;
  int max_kv_length;
  int mask_tokens;           ///< The tokens that the mask's data covers.
  std::uint32_t gang_sizes;  ///< Bit n allows gangs of n blocks.
  int least_quota;  ///< A shorter piece would cost more in its partial state than it saves.

  LATENTKV_DEVICE void operator()() const {
    ScheduleHeader header{.stamp = schedule.stamp};
    const std::int64_t tiles = count_tiles(header.gang);
    if (header.gang > 0) {
      header.items = static_cast<int>(tiles / header.gang);
      header.head_cost = prefix_sums(schedule.item_starts, header.items,
                                     [&](int item) { return write_item(item, header.gang); });
      const std::int64_t share =
          ceil_div(header.head_cost * call.kv_heads, schedule.blocks / header.gang);
      header.quota = most<std::int64_t>(share, schedule.splits_keys ? least_quota : 1);
      if (schedule.splits_keys) align_items(header);
    }
    if (Gpu::thread() == 0) store_record<Gpu>(schedule.header, header);
  }

 private:
  static LATENTKV_DEVICE Shared& shared() {
    return *reinterpret_cast<Shared*>(Gpu::shared_memory());
  }

  /// Writes [count + 1] sums of the earlier `value(index)`, and returns the last.
  template <class Value>
  static LATENTKV_DEVICE std::int64_t prefix_sums(std::int64_t* sums, int count, Value value) {
    const std::int64_t chunk = ceil_div(count, kThreads);
    const auto begin = static_cast<int>(least<std::int64_t>(Gpu::thread() * chunk, count));
    const auto end = static_cast<int>(least<std::int64_t>(begin + chunk, count));
    std::int64_t own = 0;
    for (int index = begin; index < end; ++index) {
      Gpu::store(sums + index, own);
      own += value(index);
    }
    Gpu::store(&shared().sums[Gpu::thread()], own);
    Gpu::barrier();

    std::int64_t earlier = 0;
    std::int64_t total = 0;
    for (int thread = 0; thread < least(count, kThreads); ++thread) {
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

  /// `gang` becomes the largest allowed size that divides every sequence's tile count, or 0 if the
  /// query offsets are bad.
  LATENTKV_DEVICE std::int64_t count_tiles(int& gang) const {
    std::uint32_t* const own_sizes = &shared().gang_sizes[Gpu::thread()];
    Gpu::store(own_sizes, gang_sizes);
    const std::int64_t total = prefix_sums(schedule.first_tiles, call.sequences, [&](int sequence) {
      const int queries = checked_queries(sequence);
      const std::int64_t tiles = tiles_of(most(queries, 0));
      Gpu::store(own_sizes, queries < 0 ? 0U : Gpu::load(own_sizes) & divisors(tiles));
      return tiles;
    });
    std::uint32_t sizes = gang_sizes;
    for (int thread = 0; thread < least(call.sequences, kThreads); ++thread) {
      sizes &= Gpu::load(&shared().gang_sizes[thread]);
    }
    for (int size = 1; size <= kLargestGang; ++size) {
      if ((sizes >> size & 1U) != 0) gang = size;
    }
    return total;
  }

  /// Negative if the sequence's offsets fall, or pass the plan's capacity or the mask's data.
  LATENTKV_DEVICE int checked_queries(int sequence) const {
    const std::int64_t first = Gpu::load(call.query_offsets);
    const int begin = Gpu::load(call.query_offsets + sequence);
    const int end = Gpu::load(call.query_offsets + sequence + 1);
    if (begin < 0 || end < begin || end > mask_tokens || end - first > max_query_tokens) return -1;
    return end - begin;
  }

  LATENTKV_DEVICE std::int64_t tiles_of(std::int64_t queries) const {
    if (call.mask == MaskKind::sparse) return queries * ceil_div(call.group, schedule.tile_rows);
    return ceil_div(queries * call.group, schedule.tile_rows);
  }

  static LATENTKV_DEVICE std::uint32_t divisors(std::int64_t count) {
    std::uint32_t sizes = 0;
    for (int size = 1; size <= kLargestGang; ++size) {
      if (count % size == 0) sizes |= 1U << size;
    }
    return sizes;
  }

  /// A block whose quota spans two items starts twice and leaves two partial states. If a slightly
  /// larger quota lets each item begin with a gang of its own, the items are padded to do so.
  LATENTKV_DEVICE void align_items(ScheduleHeader& header) const {
    constexpr int kSlack = 16;
    const int gangs = schedule.blocks / header.gang;
    if (header.items > gangs / call.kv_heads) return;
    const std::int64_t quota = header.quota + header.quota / kSlack;
    const std::int64_t head_cost = prefix_sums(schedule.padded_starts, header.items, [&](int item) {
      const std::int64_t* const start = schedule.item_starts + item;
      return round_up(Gpu::load(start + 1) - Gpu::load(start), quota);
    });
    if (head_cost * call.kv_heads > gangs * quota) return;
    for (int item = Gpu::thread(); item <= header.items; item += kThreads) {
      Gpu::store(schedule.item_starts + item, Gpu::load(schedule.padded_starts + item));
    }
    header.head_cost = head_cost;
    header.quota = quota;
  }

  /// Writes an item's tiles, and returns its cost.
  LATENTKV_DEVICE std::int64_t write_item(int item, int gang) const {
    const int first = item * gang;
    const int sequence = PieceWalk<Gpu>::last_at_most(schedule.first_tiles, call.sequences, first);
    const auto earlier = static_cast<int>(Gpu::load(schedule.first_tiles + sequence));
    int steps = 0;
    for (int index = first; index < first + gang; ++index) {
      const RowTile tile = call.mask == MaskKind::sparse ? sparse_tile(sequence, index - earlier)
                                                         : dense_tile(sequence, index - earlier);
      store_record<Gpu>(schedule.tiles + index, tile);
      steps = most(steps, schedule.steps(tile.keys));
    }
    return steps + kItemOverhead;
  }

  LATENTKV_DEVICE RowTile sparse_tile(int sequence, int index) const {
    const int tiles_per_token = ceil_div(call.group, schedule.tile_rows);
    const int member = index % tiles_per_token * schedule.tile_rows;
    return {.table_row = sequence,
            .token = Gpu::load(call.query_offsets + sequence) + index / tiles_per_token,
            .member = member,
            .rows = least(schedule.tile_rows, call.group - member),
            .keys = {0, call.sparse_width}};
  }

  LATENTKV_DEVICE RowTile dense_tile(int sequence, int index) const {
    const int first_token = Gpu::load(call.query_offsets + sequence);
    const int queries = Gpu::load(call.query_offsets + sequence + 1) - first_token;
    const int length = least(most(Gpu::load(call.kv_lengths + sequence), 0), max_kv_length);
    const std::int64_t first_row = std::int64_t{index} * schedule.tile_rows;
    const auto query = static_cast<int>(first_row / call.group);
    const std::int64_t rows_left = std::int64_t{queries} * call.group - first_row;
    const TableRow table = table_row(sequence, length);
    RowTile tile{.table_row = table.row,
                 .token = first_token + query,
                 .member = static_cast<int>(first_row % call.group),
                 .rows = static_cast<int>(least<std::int64_t>(schedule.tile_rows, rows_left)),
                 .keys = {0, table.keys},
                 .causal_end = length - queries + query + 1,
                 .prefix = length - queries};

    const int tokens = ceil_div(tile.member + tile.rows, call.group);
    if (call.mask == MaskKind::causal) {
      tile.keys.end = least(tile.keys.end, most(tile.causal_end + tokens - 1, 0));
    }
    if (call.mask == MaskKind::ranges) tile.keys = hull(tile.token, tokens, tile.keys.end);
    return tile;
  }

  struct TableRow {
    int row;   ///< As RowTile has it.
    int keys;  ///< Those of the sequence's that the page table has entries for.
  };

  LATENTKV_DEVICE TableRow table_row(int sequence, int length) const {
    if (call.table_kind == PageTableView::Kind::contiguous) return {sequence, length};
    int row = sequence;
    std::int64_t entries = call.pages_per_row;
    if (call.table_kind == PageTableView::Kind::compressed) {
      row = Gpu::load(call.page_offsets + sequence);
      const std::int64_t end = Gpu::load(call.page_offsets + sequence + 1);
      entries = least(end, call.page_entries) - row;
      if (row < 0 || entries <= 0) return {0, 0};
    }
    return {row, static_cast<int>(least<std::int64_t>(entries * call.page_size.value(), length))};
  }

  LATENTKV_DEVICE KeyRange hull(int first_token, int tokens, int length) const {
    KeyRange all{length, 0};
    for (int token = first_token; token < first_token + tokens; ++token) {
      const KeyRange range = load_range<Gpu>(call.ranges + token);
      const KeyRange seen{most(range.begin, 0), least(range.end, length)};
      if (seen.begin < seen.end) all = {least(all.begin, seen.begin), most(all.end, seen.end)};
    }
    return all.begin < all.end ? all : KeyRange{};
  }
};

}  // namespace latentkv::detail::gpu
