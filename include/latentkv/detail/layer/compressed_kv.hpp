// DeepSeek-V4's compressed KV: pools a step's tokens into entries, and lists the entries that
// each query attends to.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/detail/layer/head_ops.hpp"
#include "latentkv/detail/layer/layer_common.hpp"
#include "latentkv/layer/shared_row_weights.hpp"

namespace latentkv::detail {

/// Normalises and rotates `rows` in place, and caches them.
inline Status cache_shared_rows(const LayerOps& ops, const Rows& rows, const RowNorm& norm,
                                const Rotation& rotation, const CacheView& cache,
                                std::span<const std::int64_t> slots) {
  TransformArgs transform = rows.in_place();
  transform.norm = norm;
  transform.rotation = rotation;
  LATENTKV_TRY(ops.transform(transform));
  return ops.backend().write_cache(cache, slots, {.key = rows.input()}, ops.stream());
}

/// Holds references to its constructor's arguments.
class CompressedKv {
 public:
  struct Scratch {
    Rows state;          ///< [tokens, 1, the state's width]
    Rows entries;        ///< [tokens, 1, head_dim]: the entry that each token completes.
    Rows index_keys;     ///< [tokens, 1, index_head_dim]
    Rows index_queries;  ///< [tokens, index heads, index_head_dim]
    Rows head_weights;   ///< [tokens, 1, index heads]
    std::int64_t* entry_slots;
    std::int64_t* state_slots;
    std::int32_t* lists;    ///< [tokens, list_width]
    std::int32_t* lengths;  ///< [tokens]
    std::span<std::byte> selection_workspace;
  };

  CompressedKv(const SharedRowTensors& weights, const LayerCommon& common)
      : weights_(weights), common_(common), fields_(common.config().fields()) {}

  /// The most entries that one query attends to; 0 without compressed KV.
  static int list_width(const AttentionFields& fields, const PlanOptions& options) {
    if (fields.compress_ratio == 0) return 0;
    if (fields.indexer) return selection_width(fields, options);
    return std::max(options.max_kv_length / fields.compress_ratio, 1);
  }

  Scratch partition(Arena& arena, int tokens) const {
    const int capacity = common_.options().max_query_tokens;
    const IndexerConfig indexer = fields_.indexer.value_or(IndexerConfig());
    const int state_width = state_columns(fields_.dims.head_size() + indexer.head_dim);
    return {take_rows(arena, capacity, tokens, 1, state_width),
            take_rows(arena, capacity, tokens, 1, fields_.dims.head_size()),
            take_rows(arena, capacity, tokens, 1, indexer.head_dim),
            take_rows(arena, capacity, tokens, indexer.num_heads, indexer.head_dim),
            take_rows(arena, capacity, tokens, 1, indexer.num_heads),
            arena.take<std::int64_t>(capacity),
            arena.take<std::int64_t>(capacity),
            arena.take<std::int32_t>(std::int64_t{capacity} * list_width()),
            arena.take<std::int32_t>(capacity),
            take_bytes(arena, fields_.indexer
                                  ? common_.ops().backend().top_k_workspace_bytes(selection_shape())
                                  : 0)};
  }

  /// Where `list_entries` leaves each query's entries. `args` has been checked.
  ExtraKeys keys(const LayerArgs& args, const Scratch& scratch) const {
    const std::size_t tokens = scratch.state.tokens;
    return {args.compressed->entries,
            {lists(args, scratch), tokens * list_width()},
            list_width(),
            {scratch.lengths, tokens}};
  }

  /// Caches the entries and indexer keys that the step completes, and its tokens' state.
  Status update(const LayerStep& step, const LayerArgs& args, const Scratch& scratch) const {
    const LayerOps& ops = step.ops;
    const CompressedCache& cache = *args.compressed;
    CompressArgs pooling{.batch = entry_batch(args),
                         .entries = cache.entries,
                         .state_table = cache.state_table,
                         .state = cache.state,
                         .tokens = scratch.state.tokens,
                         .ratio = fields_.compress_ratio,
                         .overlaps = fields_.compressor.overlaps,
                         .new_state = scratch.state.floats()};
    pooling.entry_slots = scratch.entry_slots;
    pooling.state_slots = scratch.state_slots;
    LATENTKV_ASSIGN(pooling.compressors[0],
                    project(ops, *weights_.compressor, args.input, 0, scratch.entries, scratch));
    if (weights_.indexer) {
      LATENTKV_ASSIGN(pooling.compressors[1],
                      project(ops, weights_.indexer->compressor, args.input,
                              state_columns(scratch.entries.width), scratch.index_keys, scratch));
    }
    LATENTKV_TRY(ops.backend().compress(pooling, ops.stream()));

    const std::size_t tokens = scratch.state.tokens;
    const std::span<const std::int64_t> entry_slots(scratch.entry_slots, tokens);
    const Rows& cos_sin = step.tables.entry_cos_sin;
    const Rotation rotation =
        rotation_by(cos_sin, fields_.rope.layout, scratch.entries.width - cos_sin.width);
    LATENTKV_TRY(cache_shared_rows(ops, scratch.entries,
                                   rms_norm(weights_.compressor->norm, fields_.latent_norm_eps),
                                   rotation, cache.entries, entry_slots));
    if (weights_.indexer) {
      const RowNorm norm =
          rms_norm(weights_.indexer->compressor.norm, fields_.indexer->key_norm_eps);
      LATENTKV_TRY(cache_shared_rows(ops, scratch.index_keys, norm, index_rotation(cos_sin),
                                     *args.index_cache, entry_slots));
    }
    return ops.backend().write_cache(cache.state, {scratch.state_slots, tokens},
                                     {.key = scratch.state.input()}, ops.stream());
  }

  /// Lists every entry that a query sees, or with an indexer the best ones.
  Status list_entries(const LayerStep& step, const LayerArgs& args, InputView query_latent,
                      const Scratch& scratch) const {
    const LayerOps& ops = step.ops;
    const int tokens = scratch.state.tokens;
    LATENTKV_TRY(
        ops.backend().build_window_indices({.batch = entry_batch(args),
                                            .cache = args.compressed->entries,
                                            .tokens = tokens,
                                            .tokens_per_row = fields_.compress_ratio,
                                            .width = list_width(),
                                            .slots = weights_.indexer ? nullptr : scratch.lists,
                                            .lengths = scratch.lengths},
                                           ops.stream()));
    if (!weights_.indexer) return {};
    LATENTKV_TRY(ops.multiply(
        {projection(weights_.indexer->query, query_latent, scratch.index_queries),
         projection(weights_.indexer->head_weights, args.input, scratch.head_weights)}));
    TransformArgs rotate = scratch.index_queries.in_place();
    rotate.rotation = index_rotation(step.tables.cos_sin);
    LATENTKV_TRY(ops.transform(rotate));
    return ops.backend().indexer_top_k({.shape = selection_shape(),
                                        .keys = *args.index_cache,
                                        .batch = entry_batch(args),
                                        .tokens = tokens,
                                        .queries = scratch.index_queries.floats(),
                                        .head_weights = scratch.head_weights.floats(),
                                        .pool_bias = nullptr,
                                        .selection = lists(args, scratch),
                                        .drafts = nullptr,
                                        .compute_type = ops.activation_type()},
                                       scratch.selection_workspace, ops.stream());
  }

 private:
  int list_width() const { return list_width(fields_, common_.options()); }
  TopKShape selection_shape() const {
    return TopKShape::over_entries(*fields_.indexer, common_.options());
  }
  /// The columns of a state row that entries of `width` need.
  int state_columns(int width) const { return width * (fields_.compressor.overlaps ? 4 : 2); }

  static Batch entry_batch(const LayerArgs& args) {
    return {args.batch.query_offsets, args.batch.kv_lengths, args.compressed->entry_table};
  }

  std::int32_t* lists(const LayerArgs& args, const Scratch& scratch) const {
    return fields_.indexer && !args.selection.empty() ? args.selection.data() : scratch.lists;
  }

  Rotation index_rotation(const Rows& cos_sin) const {
    const IndexerConfig& indexer = *fields_.indexer;
    return rotation_by(cos_sin, indexer.rope_layout,
                       indexer.rope_last ? indexer.head_dim - cos_sin.width : 0);
  }

  /// Projects the tokens' values and gate logits into the state, from column `first`.
  static Result<CompressorColumns> project(const LayerOps& ops, const CompressorTensors& weights,
                                           InputView input, int first, const Rows& pooled,
                                           const Scratch& scratch) {
    const int columns = weights.values.outputs();
    LATENTKV_TRY(ops.multiply(
        {projection(weights.values, input, scratch.state.columns(first, columns)),
         projection(weights.gate, input, scratch.state.columns(first + columns, columns))}));
    return CompressorColumns{first, pooled.width, weights.position_bias.data(), pooled.floats()};
  }

  const SharedRowTensors& weights_;
  const LayerCommon& common_;
  const AttentionFields& fields_;
};

}  // namespace latentkv::detail
