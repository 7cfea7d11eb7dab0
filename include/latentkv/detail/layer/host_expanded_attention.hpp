// MLA's expanded form on a CPU, for one sequence, a chunk of keys at a time, so that memory stays
// bounded.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <utility>

#include "latentkv/detail/layer/key_chunk.hpp"
#include "latentkv/detail/layer/micro_batch.hpp"

namespace latentkv::detail {

/// The positions that query `token` of `sequence` sees under a range mask; {0, 0} if none.
inline KeyRange visible_range(MaskKind mask, const Batch& batch, const MaskData& data, int sequence,
                              int token) {
  const int length = batch.kv_lengths[sequence];
  KeyRange range{0, length};
  if (mask == MaskKind::ranges) range = data.ranges[token];
  if (mask == MaskKind::causal) range.end = causal_end(batch, sequence, token);
  return covering_range({&range, 1}, length);
}

/// For each chunk: gathers its latents, expands them through `kv_b_proj` into every head's keys and
/// values, attends to those, and merges the state into the output.
class HostExpandedAttention {
 public:
  static Result<HostExpandedAttention> create(const BackendPtr& backend,
                                              const AttentionShape& shape, int rank,
                                              const PlanOptions& options, int chunk_keys) {
    PlanOptions inner =
        KeyChunk::plan_options(options, std::min(chunk_keys, options.max_kv_length), DType::f32);
    inner.max_sequences = 1;
    LATENTKV_ASSIGN(Plan plan, Plan::create(backend, shape, inner));
    return HostExpandedAttention(std::move(plan), options.mask, rank);
  }

  const Plan& plan() const { return plan_; }

  void reserve(Arena& arena) const { partition(arena); }

  /// `args` has been checked and holds one sequence, whose queries start at 0.
  Status attend(const LayerOps& ops, const CacheView& cache, const WeightView& kv_b_proj,
                AttentionArgs args, Arena arena) const {
    const Scratch scratch = partition(arena);
    const int queries = args.batch.query_offsets.back();
    for (int token = 0; token < queries; ++token) {
      scratch.visible[token] = visible_range(mask_, args.batch, args.mask, 0, token);
    }
    const KeyRange bounds = covering_range({scratch.visible, static_cast<std::size_t>(queries)},
                                           args.batch.kv_lengths[0]);
    if (args.lse.data == nullptr) args.lse = lse_view(scratch.lse);

    // An empty range still takes one iteration, which writes the zeros of rows that see nothing.
    KeyRange keys{bounds.begin, bounds.begin};
    do {
      keys = {keys.end, keys.end + std::min(chunk_keys(), bounds.end - keys.end)};
      for (int key = keys.begin; key < keys.end; ++key) {
        scratch.chunk.slots[key - keys.begin] = args.batch.page_table.slot(0, key, cache.page_size);
      }
      LATENTKV_TRY(scratch.chunk.expand(ops, cache, kv_b_proj, keys.end - keys.begin));
      LATENTKV_TRY(add_chunk(ops, args, keys, bounds, scratch));
    } while (keys.end < bounds.end);
    return {};
  }

 private:
  struct Scratch {
    KeyRange* visible;   ///< [queries], as positions in the sequence.
    KeyRange* in_chunk;  ///< [queries], as positions in the chunk.
    KeyChunk chunk;
    float* lse;           ///< [queries, heads], over the chunks so far.
    float* chunk_output;  ///< [queries, heads, v]
    float* chunk_lse;     ///< [queries, heads]
    std::span<std::byte> plan;
  };

  HostExpandedAttention(Plan plan, MaskKind mask, int rank)
      : plan_(std::move(plan)), mask_(mask), rank_(rank) {}

  int chunk_keys() const { return plan_.options().max_kv_length; }
  int heads() const { return plan_.shape().num_heads(); }
  OutputView lse_view(float* lse) const { return OutputView::dense(lse, DType::f32, heads(), 1); }

  Scratch partition(Arena& arena) const {
    const std::int64_t queries = plan_.options().max_query_tokens;
    return {arena.take<KeyRange>(queries),
            arena.take<KeyRange>(queries),
            KeyChunk::take(arena, plan_, rank_, DType::f32),
            arena.take<float>(queries * heads()),
            arena.take<float>(queries * heads() * plan_.shape().value_dim()),
            arena.take<float>(queries * heads()),
            take_bytes(arena, plan_.workspace_bytes())};
  }

  /// The tokens from the first to the last that sees one of `keys`.
  static KeyRange tokens_that_see(KeyRange keys, std::span<const KeyRange> visible) {
    const auto sees = [&](KeyRange range) {
      return range.begin < keys.end && range.end > keys.begin;
    };
    const auto first = std::find_if(visible.begin(), visible.end(), sees);
    const auto end = std::find_if(visible.rbegin(), std::make_reverse_iterator(first), sees).base();
    return {static_cast<int>(first - visible.begin()), static_cast<int>(end - visible.begin())};
  }

  /// The first chunk's state goes straight into the output. Sinks are passed only to the last call.
  /// Those two calls take every query, and the others only the queries that see the chunk.
  Status add_chunk(const LayerOps& ops, const AttentionArgs& all, KeyRange keys, KeyRange bounds,
                   const Scratch& scratch) const {
    const std::span<const float> sinks = keys.end == bounds.end ? all.sinks : all.sinks.first(0);
    const bool is_first = keys.begin == bounds.begin;
    KeyRange tokens{0, all.batch.query_offsets.back()};
    if (!is_first && sinks.empty()) {
      tokens = tokens_that_see(keys, {scratch.visible, static_cast<std::size_t>(tokens.end)});
    }
    const int queries = tokens.end - tokens.begin;
    if (queries == 0) return {};
    for (int token = 0; token < queries; ++token) {
      const KeyRange visible = scratch.visible[tokens.begin + token];
      scratch.in_chunk[token] = {visible.begin - keys.begin, visible.end - keys.begin};
    }
    const AttentionArgs args = from_token(all, tokens.begin);
    const std::array<std::int32_t, 2> offsets = {0, queries};
    const std::int32_t length = keys.end - keys.begin;
    const std::int32_t first_slot = 0;
    const int width = plan_.shape().value_dim();

    AttentionArgs chunk = args;
    chunk.batch = {offsets, {&length, 1}, PageTableView::contiguous({&first_slot, 1})};
    chunk.mask = {.ranges = {scratch.in_chunk, static_cast<std::size_t>(queries)}};
    chunk.sinks = is_first ? sinks : sinks.first(0);
    if (!is_first) {
      chunk.output = OutputView::dense(scratch.chunk_output, DType::f32, heads(), width);
      chunk.lse = lse_view(scratch.chunk_lse);
    }
    LATENTKV_TRY(ops.attend(plan_, scratch.chunk.as_cache(plan_), chunk, scratch.plan, nullptr));
    if (is_first) return {};

    const std::array states = {AttentionState{args.output, args.lse},
                               AttentionState{chunk.output, chunk.lse}};
    return ops.backend().merge_states(
        {states, args.output, args.lse, sinks, queries, heads(), width});
  }

  Plan plan_;
  MaskKind mask_;  ///< The caller's mask. The plan's mask is always `ranges`.
  int rank_;
};

}  // namespace latentkv::detail
