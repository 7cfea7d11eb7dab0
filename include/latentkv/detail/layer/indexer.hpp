// DeepSeek's sparse attention: a small indexer with its own key cache picks the keys a query sees.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/detail/layer/head_ops.hpp"
#include "latentkv/detail/layer/layer_common.hpp"

namespace latentkv::detail {

/// Projects the indexer's keys and queries; the back end computes the scores and the top-k. Holds
/// references to its constructor's arguments.
class Indexer {
 public:
  struct Scratch {
    Rows queries;        ///< [tokens, heads, width]
    Rows head_weights;   ///< [tokens, 1, heads]
    Rows new_rows;       ///< [tokens, 1, row]
    Rows normed_input;   ///< [tokens, 1, hidden], if the queries are made from it.
    float* head_scales;  ///< [tokens, heads], for a learned query scale.
    std::span<std::byte> selection_workspace;
  };

  Indexer(const IndexerConfig& config, const IndexerTensors& weights, const LayerCommon& common)
      : config_(config),
        weights_(weights),
        common_(common),
        shape_(TopKShape::of(config, common.options())) {}

  Scratch partition(Arena& arena, int tokens) const {
    const int capacity = shape_.max_query_tokens;
    return {take_rows(arena, capacity, tokens, shape_.heads, shape_.head_dim),
            take_rows(arena, capacity, tokens, 1, shape_.heads),
            take_rows(arena, capacity, tokens, 1, shape_.row_width()),
            take_rows(arena, capacity, tokens, 1,
                      config_.queries_from_input ? weights_.query.inputs() : 0,
                      common_.ops().activation_type()),
            arena.take<float>(config_.learned_query_scale ? capacity * shape_.heads : 0),
            take_bytes(arena, common_.ops().backend().top_k_workspace_bytes(shape_))};
  }

  /// Caches the new tokens' keys and writes `selection` [tokens, selection_width]. `args` has been
  /// checked. `query_latent` has been normalised.
  Status select(const LayerStep& step, const LayerArgs& args, InputView query_latent,
                const Scratch& scratch, std::int32_t* selection) const {
    const LayerOps& ops = step.ops;
    InputView source = query_latent;
    if (config_.queries_from_input) {
      LATENTKV_TRY(normalise_input(ops, args.input, scratch.normed_input));
      source = scratch.normed_input.input();
    }
    const Rows keys = scratch.new_rows.columns(0, config_.head_dim);
    LATENTKV_TRY(
        ops.multiply({projection(weights_.key, args.input, keys),
                      projection(weights_.query, source, scratch.queries),
                      projection(weights_.head_weights, args.input, scratch.head_weights)}));

    const Rows& cos_sin = step.tables.cos_sin;
    const int first_rotated = config_.rope_last ? config_.head_dim - cos_sin.width : 0;
    const Rotation rotation = rotation_by(cos_sin, config_.rope_layout, first_rotated);
    LATENTKV_TRY(cache_keys(ops, args, rotation, scratch.new_rows));
    LATENTKV_TRY(
        scale_heads(ops, scratch.queries, weights_.query_scale, step.tables, scratch.head_scales));
    TransformArgs rotate = scratch.queries.in_place();
    rotate.rotation = rotation;
    LATENTKV_TRY(ops.transform(rotate));

    return ops.backend().indexer_top_k({.shape = shape_,
                                        .keys = *args.index_cache,
                                        .batch = args.batch,
                                        .tokens = step.tokens,
                                        .queries = scratch.queries.floats(),
                                        .head_weights = scratch.head_weights.floats(),
                                        .pool_bias = weights_.pool_bias.data(),
                                        .selection = selection,
                                        .drafts = drafts_or_null(args),
                                        .compute_type = ops.activation_type()},
                                       scratch.selection_workspace, ops.stream());
  }

 private:
  Status normalise_input(const LayerOps& ops, InputView input, const Rows& output) const {
    TransformArgs transform = output.in_place();
    transform.input = input;
    transform.norm = {NormKind::layer,
                      {weights_.input_norm_weight.data()},
                      {weights_.input_norm_bias.data()},
                      static_cast<float>(config_.key_norm_eps)};
    return ops.transform(transform);
  }

  /// A cached row is a key, followed by its pooling logits if the indexer pools keys. `rows` holds
  /// the keys' projections.
  Status cache_keys(const LayerOps& ops, const LayerArgs& args, const Rotation& rotation,
                    const Rows& rows) const {
    const int width = config_.head_dim;
    TransformArgs transform = rows.columns(0, width).in_place();
    transform.norm = {config_.key_norm,
                      {weights_.key_norm_weight.data()},
                      {weights_.key_norm_bias.data()},
                      static_cast<float>(config_.key_norm_eps)};
    transform.rotation = rotation;
    LATENTKV_TRY(ops.transform(transform));
    if (shape_.has_pool_logits) {
      const WeightView gate =
          WeightView::dense(weights_.pool_gate.data(), DType::f32, width, weights_.key.inputs());
      LATENTKV_TRY(
          ops.multiply({{gate, args.input, rows.columns(width, width).output(), rows.tokens}}));
    }
    return ops.backend().write_cache(*args.index_cache, args.slots.first(rows.tokens),
                                     {.key = rows.input()}, ops.stream());
  }

  const IndexerConfig& config_;
  const IndexerTensors& weights_;
  const LayerCommon& common_;
  TopKShape shape_;
};

}  // namespace latentkv::detail
