// MLA's expanded form on a device, where host code cannot read the batch.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "latentkv/detail/layer/key_chunk.hpp"
#include "latentkv/detail/layer/mla_attention.hpp"

namespace latentkv::detail {

/// Lays the keys of all sequences end to end, and takes them a chunk at a time (see ChunkSetup).
/// Each iteration expands its chunk, attends to it with every query, and merges the state. The
/// count of iterations follows from sizes alone, so a graph can replay them with other lengths.
class DeviceExpandedAttention {
 public:
  /// `sliding_window`, unless 0, bounds the ranges of a ranges mask.
  static Result<DeviceExpandedAttention> create(const BackendPtr& backend,
                                                const AttentionShape& shape, int rank,
                                                const MlaOptions& options, int sliding_window) {
    // With room for every query's own key, prompts without a cached prefix take one iteration.
    const PlanOptions& given = options.plan;
    const std::int64_t keys = std::min<std::int64_t>(
        std::max(options.chunk_keys, given.max_query_tokens),
        std::min<std::int64_t>(std::int64_t{given.max_sequences} * given.max_kv_length,
                               kMaxKvLength));
    PlanOptions inner =
        KeyChunk::plan_options(given, static_cast<int>(keys), given.activation_type);
    LATENTKV_TRY(check_range("max_sequences", given.max_sequences, 1, kMaxKvLength));
    inner.max_sequences += ChunkSetup::kPaddingSequences;
    LATENTKV_ASSIGN(Plan plan, Plan::create(backend, shape, inner));
    return DeviceExpandedAttention(std::move(plan), given, rank, sliding_window);
  }

  const Plan& plan() const { return plan_; }

  void reserve(Arena& arena) const { partition(arena, 0); }

  Status attend(const LayerOps& ops, const MlaArgs& args, Arena arena) const {
    LATENTKV_TRY(ops.transform(args.query_rope));
    const Scratch scratch = partition(arena, args.tokens);
    const AttentionArgs& given = args.attention;
    const std::int64_t possible_keys = max_total_keys(args);
    const std::int64_t bound = given.batch.max_total_kv_length;
    const bool relies_on_bound = bound > 0 && bound < possible_keys;
    const std::int64_t total_keys = relies_on_bound ? bound : possible_keys;
    ChunkSetup setup{.batch = given.batch,
                     .cache = args.cache,
                     .mask = options_.mask,
                     .ranges = given.mask.ranges.data(),
                     .sliding_window = sliding_window_,
                     .tokens = args.tokens,
                     .max_kv_length = options_.max_kv_length,
                     .total_keys = std::max<std::int64_t>(total_keys, 1),
                     .first_key = 0,
                     .keys = 0,
                     .slots = scratch.chunk.slots,
                     .query_offsets = scratch.query_offsets,
                     .kv_lengths = scratch.kv_lengths,
                     .first_slots = scratch.first_slots,
                     .chunk_ranges = scratch.ranges};
    for (; setup.first_key < setup.total_keys; setup.first_key += setup.keys) {
      setup.keys = static_cast<int>(std::min<std::int64_t>(plan_.options().max_kv_length,
                                                           setup.total_keys - setup.first_key));
      LATENTKV_TRY(ops.device()->set_up_chunk(setup, ops.stream()));
      LATENTKV_TRY(scratch.chunk.expand(ops, args.cache, args.kv_b_proj, setup.keys));
      LATENTKV_TRY(add_chunk(ops, given, setup, scratch));
    }
    if (!relies_on_bound) return {};
    const AttentionShape& shape = plan_.shape();
    return ops.device()->mark_overflow(
        {setup, given.output, given.lse, shape.num_heads(), shape.value_dim()}, ops.stream());
  }

 private:
  /// Attention's result over some of the keys.
  struct State {
    Rows output;  ///< [tokens, heads, v]
    Rows lse;     ///< [tokens, heads, 1]
  };

  struct Scratch {
    KeyChunk chunk;
    State so_far;  ///< In f32, so that no rounding accumulates over the iterations.
    State of_chunk;
    std::span<std::byte> plan;
    std::int32_t* query_offsets;
    std::int32_t* kv_lengths;
    std::int32_t* first_slots;
    KeyRange* ranges;
  };

  DeviceExpandedAttention(Plan plan, const PlanOptions& options, int rank, int sliding_window)
      : plan_(std::move(plan)), options_(options), rank_(rank), sliding_window_(sliding_window) {}

  Scratch partition(Arena& arena, int tokens) const {
    const int capacity = options_.max_query_tokens;
    const int sequences = plan_.options().max_sequences;
    const AttentionShape& shape = plan_.shape();
    const auto state = [&](DType type) {
      return State{take_rows(arena, capacity, tokens, shape.num_heads(), shape.value_dim(), type),
                   take_rows(arena, capacity, tokens, shape.num_heads(), 1)};
    };
    return {KeyChunk::take(arena, plan_, rank_, options_.activation_type),
            state(DType::f32),
            state(options_.activation_type),
            take_bytes(arena, plan_.workspace_bytes()),
            arena.take<std::int32_t>(sequences + 1),
            arena.take<std::int32_t>(sequences),
            arena.take<std::int32_t>(sequences),
            arena.take<KeyRange>(capacity)};
  }

  /// The tightest bound that sizes alone put on the keys that the call's queries see.
  std::int64_t max_total_keys(const MlaArgs& args) const {
    const Batch& batch = args.attention.batch;
    const PageTableView& table = batch.page_table;
    const std::int64_t sequences = std::min(batch.num_sequences(), args.tokens);
    std::int64_t in_table = std::ssize(table.pages()) * args.cache.page_size;
    if (table.kind() == PageTableView::Kind::contiguous) in_table = args.cache.num_slots();
    std::int64_t keys = sequences * std::min<std::int64_t>(options_.max_kv_length, in_table);
    // In these tables no two sequences share an entry.
    if (table.kind() == PageTableView::Kind::padded ||
        table.kind() == PageTableView::Kind::compressed) {
      keys = std::min(keys, in_table);
    }
    if (sliding_window_ > 0) keys = std::min(keys, args.tokens + sequences * (sliding_window_ - 1));
    return keys;
  }

  /// Only the last iteration takes the sinks, and writes the caller's output.
  Status add_chunk(const LayerOps& ops, const AttentionArgs& given, const ChunkSetup& setup,
                   const Scratch& scratch) const {
    const bool is_first = setup.first_key == 0;
    const bool is_last = setup.first_key + setup.keys == setup.total_keys;
    const std::size_t sequences = given.batch.num_sequences() + ChunkSetup::kPaddingSequences;
    AttentionArgs chunk = given;
    chunk.batch = {{setup.query_offsets, sequences + 1},
                   {setup.kv_lengths, sequences},
                   PageTableView::contiguous({setup.first_slots, sequences})};
    chunk.mask = {.ranges = {setup.chunk_ranges, static_cast<std::size_t>(setup.tokens)}};
    if (!is_first || !is_last) {
      const State& target = is_first ? scratch.so_far : scratch.of_chunk;
      chunk.output = target.output.output();
      chunk.lse = target.lse.output();
      chunk.sinks = {};
    }
    LATENTKV_TRY(ops.attend(plan_, scratch.chunk.as_cache(plan_), chunk, scratch.plan, nullptr));
    if (is_first) return {};

    const State& so_far = scratch.so_far;
    const std::array states = {AttentionState{so_far.output.input(), so_far.lse.input()},
                               AttentionState{chunk.output, chunk.lse}};
    return ops.backend().merge_states({.states = states,
                                       .output = is_last ? given.output : so_far.output.output(),
                                       .lse = is_last ? given.lse : so_far.lse.output(),
                                       .sinks = is_last ? given.sinks : chunk.sinks,
                                       .tokens = setup.tokens,
                                       .heads = so_far.output.heads,
                                       .width = so_far.output.width},
                                      ops.stream());
  }

  Plan plan_;
  PlanOptions options_;  ///< The caller's. The plan's are for one chunk.
  int rank_;
  int sliding_window_;
};

}  // namespace latentkv::detail
