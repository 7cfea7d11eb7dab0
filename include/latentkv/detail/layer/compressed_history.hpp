// DeepSeek-V4's compressed history: pools a step's tokens into entries, and lists the entries that
// each query attends to.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/cache/compressed_layouts.hpp"
#include "latentkv/detail/cache/lookback.hpp"
#include "latentkv/detail/layer/layer_common.hpp"
#include "latentkv/layer/shared_row_weights.hpp"

namespace latentkv::detail {

/// Holds references to its constructor's arguments.
class CompressedHistory {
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

  CompressedHistory(const SharedRowTensors& weights, const LayerCommon& common)
      : weights_(weights), common_(common), fields_(common.config().fields()) {}

  /// The most entries that one query attends to; 0 without compressed history.
  static int list_width(const AttentionFields& fields, const PlanOptions& options) {
    if (fields.compress_ratio == 0) return 0;
    if (fields.indexer) return SelectionShape::over_entries(*fields.indexer, options).width;
    return std::max(options.max_kv_length / fields.compress_ratio, 1);
  }

  Scratch partition(Arena& arena, int tokens) const {
    const int capacity = common_.options().max_query_tokens;
    const IndexerConfig indexer = fields_.indexer.value_or(IndexerConfig());
    const int state_width = state_columns(fields_.dims.head_size() + indexer.head_dim);
    return {
        take_rows(arena, capacity, tokens, 1, state_width),
        take_rows(arena, capacity, tokens, 1, fields_.dims.head_size()),
        take_rows(arena, capacity, tokens, 1, indexer.head_dim),
        take_rows(arena, capacity, tokens, indexer.num_heads, indexer.head_dim),
        take_rows(arena, capacity, tokens, 1, indexer.num_heads),
        arena.take<std::int64_t>(capacity),
        arena.take<std::int64_t>(capacity),
        arena.take<std::int32_t>(std::int64_t{capacity} * list_width()),
        arena.take<std::int32_t>(capacity),
        take_bytes(arena,
                   fields_.indexer ? common_.operations().selection_bytes(selection_shape()) : 0)};
  }

  /// Checks all that `update` and `list_entries` use, except the entries' layout.
  Status check(const LayerArgs& args, int tokens) const {
    if (!args.compressed) return missing_cache();
    const CompressedCache& cache = *args.compressed;
    LATENTKV_TRY(check_layouts(args));
    if (fields_.indexer && !args.selection.empty()) {
      LATENTKV_TRY(
          check_size("selection", args.selection.size(), std::int64_t{tokens} * list_width()));
    }
    LATENTKV_TRY(common_.check_paged_rows(cache.entries, cache.entry_table, args.batch)
                     .with_context("entries"));
    LATENTKV_TRY(
        common_.check_paged_rows(cache.state, cache.state_table, args.batch).with_context("state"));
    return common_.reads_indices() ? check_tables(args) : Status();
  }

  /// Checks the tables of a call whose index arrays are in host memory, whatever the back end.
  Status validate(const LayerArgs& args) const {
    if (!args.compressed) return missing_cache();
    const CompressedCache& cache = *args.compressed;
    LATENTKV_TRY(check_paged(cache.entries, cache.entry_table, args.batch).with_context("entries"));
    LATENTKV_TRY(check_paged(cache.state, cache.state_table, args.batch).with_context("state"));
    return check_tables(args);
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
  Status update(const LayerArgs& args, const LayerCommon::Scratch& common, const Scratch& scratch,
                Stream stream) const {
    const CompressedCache& cache = *args.compressed;
    CompressArgs pooling{.batch = entry_batch(args),
                         .entries = cache.entries,
                         .state_table = cache.state_table,
                         .state = cache.state,
                         .tokens = scratch.state.tokens,
                         .ratio = fields_.compress_ratio,
                         .overlaps = fields_.compressor.overlaps,
                         .new_state = scratch.state.data};
    pooling.entry_slots = scratch.entry_slots;
    pooling.state_slots = scratch.state_slots;
    LATENTKV_ASSIGN(pooling.compressors[0],
                    project(*weights_.compressor, args.input, 0, scratch.entries, scratch, stream));
    if (weights_.indexer) {
      LATENTKV_ASSIGN(pooling.compressors[1], project(weights_.indexer->compressor, args.input,
                                                      state_columns(scratch.entries.width),
                                                      scratch.index_keys, scratch, stream));
    }
    LATENTKV_TRY(common_.operations(stream).compress(pooling));

    const std::size_t tokens = scratch.state.tokens;
    const std::span<const std::int64_t> entry_slots(scratch.entry_slots, tokens);
    const Rotation rotation = rotation_by(common.entry_cos_sin, fields_.rope.layout,
                                          scratch.entries.width - common.entry_cos_sin.width);
    LATENTKV_TRY(common_.cache_shared_rows(scratch.entries, weights_.compressor->norm,
                                           fields_.latent_norm_eps, rotation, cache.entries,
                                           entry_slots, stream));
    if (weights_.indexer) {
      LATENTKV_TRY(common_.cache_shared_rows(
          scratch.index_keys, weights_.indexer->compressor.norm, fields_.indexer->key_norm_eps,
          index_rotation(common.entry_cos_sin), *args.index_cache, entry_slots, stream));
    }
    return common_.backend().write_cache(cache.state, {scratch.state_slots, tokens},
                                         {.key = scratch.state.input()}, stream);
  }

  /// Lists every entry that a query sees, or with an indexer the best ones.
  Status list_entries(const LayerArgs& args, InputView query_latent,
                      const LayerCommon::Scratch& common, const Scratch& scratch,
                      Stream stream) const {
    const PrivateOperations operations = common_.operations(stream);
    const int tokens = scratch.state.tokens;
    LATENTKV_TRY(operations.list_slots({.batch = entry_batch(args),
                                        .cache = args.compressed->entries,
                                        .tokens = tokens,
                                        .tokens_per_row = fields_.compress_ratio,
                                        .width = list_width(),
                                        .slots = weights_.indexer ? nullptr : scratch.lists,
                                        .lengths = scratch.lengths}));
    if (!weights_.indexer) return {};
    const Projector projector = common_.projector(stream);
    LATENTKV_TRY(projector.project(weights_.indexer->query, query_latent, scratch.index_queries));
    LATENTKV_TRY(
        projector.project(weights_.indexer->head_weights, args.input, scratch.head_weights));
    TransformArgs rotate = scratch.index_queries.in_place();
    rotate.rotation = index_rotation(common.cos_sin);
    LATENTKV_TRY(common_.backend().transform_rows(rotate, stream));
    return operations.select_keys({.shape = selection_shape(),
                                   .keys = *args.index_cache,
                                   .batch = entry_batch(args),
                                   .tokens = tokens,
                                   .queries = scratch.index_queries.data,
                                   .head_weights = scratch.head_weights.data,
                                   .pool_bias = nullptr,
                                   .selection = lists(args, scratch)},
                                  scratch.selection_workspace);
  }

 private:
  static Status missing_cache() {
    return invalid("compressed is absent, but the module compresses its history");
  }

  /// Reads the tables, whose sizes have been checked.
  Status check_tables(const LayerArgs& args) const {
    const CompressedCache& cache = *args.compressed;
    const Lookback lookback = Lookback::of_state(fields_);
    for (int sequence = 0; sequence < args.batch.num_sequences(); ++sequence) {
      const int length = args.batch.kv_lengths[sequence];
      const int cached = std::max(length - count_queries(args.batch, sequence), 0);
      if (cached == length) continue;
      LATENTKV_TRY(check_pages(cache.entry_table, sequence, {0, length / fields_.compress_ratio},
                               cache.entries)
                       .with_context("entries"));
      for (const int end : {cached, length}) {
        LATENTKV_TRY(
            check_pages(cache.state_table, sequence, {lookback.first_read(end), end}, cache.state)
                .with_context("state"));
      }
    }
    return {};
  }

  static Status check_paged(const CacheView& cache, const PageTableView& table,
                            const Batch& batch) {
    LATENTKV_TRY(check_cache(cache));
    return check_page_table_size(table, batch.num_sequences());
  }

  int list_width() const { return list_width(fields_, common_.options()); }
  SelectionShape selection_shape() const {
    return SelectionShape::over_entries(*fields_.indexer, common_.options());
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

  Status check_layouts(const LayerArgs& args) const {
    const CompressedCache& cache = *args.compressed;
    if (fields_.indexer && !args.index_cache) {
      return invalid("index_cache is absent, but the module has an indexer");
    }
    CacheFormats formats{.rows = cache.entries.layout.format()};
    if (fields_.indexer) formats.index_keys = args.index_cache->layout.format();
    LATENTKV_ASSIGN(const CompressedLayouts layouts,
                    CompressedLayouts::create(common_.config(), formats));
    LATENTKV_TRY(check_layout("compressed.state.layout", cache.state.layout, *layouts.state));
    return fields_.indexer
               ? check_index_cache(*args.index_cache, *layouts.index_keys, cache.entries)
               : Status();
  }

  /// Projects the tokens' values and gate logits into the state, from column `first`.
  Result<CompressorColumns> project(const CompressorTensors& weights, InputView input, int first,
                                    const Rows& pooled, const Scratch& scratch,
                                    Stream stream) const {
    const Projector projector = common_.projector(stream);
    const int columns = weights.values.outputs();
    LATENTKV_TRY(projector.project(weights.values, input, scratch.state.columns(first, columns)));
    LATENTKV_TRY(
        projector.project(weights.gate, input, scratch.state.columns(first + columns, columns)));
    return CompressorColumns{first, pooled.width, weights.position_bias.data(), pooled.data};
  }

  const SharedRowTensors& weights_;
  const LayerCommon& common_;
  const AttentionFields& fields_;
};

}  // namespace latentkv::detail
