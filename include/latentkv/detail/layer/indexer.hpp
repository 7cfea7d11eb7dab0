// DeepSeek's sparse attention: a small indexer with its own key cache picks the keys a query sees.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/detail/layer/layer_common.hpp"

namespace latentkv::detail {

/// Projects the indexer's keys and queries; the back end computes the scores and the top-k. Holds
/// references to its constructor's arguments.
class Indexer {
 public:
  struct Scratch {
    Rows queries;       ///< [tokens, heads, width]
    Rows head_weights;  ///< [tokens, 1, heads]
    Rows new_rows;      ///< [tokens, 1, row]
    Rows normed_input;  ///< [tokens, 1, hidden], if the queries are made from it.
    std::span<std::byte> selection_workspace;
  };

  Indexer(const IndexerConfig& config, const IndexerTensors& weights, const LayerCommon& common)
      : config_(config),
        weights_(weights),
        common_(common),
        shape_(SelectionShape::of(config, common.options())) {}

  Scratch partition(Arena& arena, int tokens) const {
    const int capacity = shape_.max_query_tokens;
    return {take_rows(arena, capacity, tokens, shape_.heads, shape_.head_dim),
            take_rows(arena, capacity, tokens, 1, shape_.heads),
            take_rows(arena, capacity, tokens, 1, shape_.row_width()),
            take_rows(arena, capacity, tokens, 1,
                      config_.queries_from_input ? weights_.query.inputs() : 0),
            take_bytes(arena, common_.operations().selection_bytes(shape_))};
  }

  /// Caches the new tokens' keys and writes `selection` [tokens, selection_width]. `args` has been
  /// checked. `query_latent` has been normalised.
  Status select(const LayerArgs& args, InputView query_latent, const LayerCommon::Scratch& common,
                const Scratch& scratch, std::int32_t* selection, Stream stream) const {
    const Rows& cos_sin = common.cos_sin;
    const int first_rotated = config_.rope_last ? config_.head_dim - cos_sin.width : 0;
    const Rotation rotation = rotation_by(cos_sin, config_.rope_layout, first_rotated);
    LATENTKV_TRY(cache_keys(args, rotation, scratch.new_rows, stream));

    const Projector projector = common_.projector(stream);
    InputView source = query_latent;
    if (config_.queries_from_input) {
      LATENTKV_TRY(normalise_input(args.input, scratch.normed_input, stream));
      source = scratch.normed_input.input();
    }
    LATENTKV_TRY(projector.project(weights_.query, source, scratch.queries));
    LATENTKV_TRY(common_.scale_heads(scratch.queries, weights_.query_scale, common, stream));
    LATENTKV_TRY(projector.project(weights_.head_weights, args.input, scratch.head_weights));
    TransformArgs rotate = scratch.queries.in_place();
    rotate.rotation = rotation;
    LATENTKV_TRY(common_.backend().transform_rows(rotate, stream));

    return common_.operations(stream).select_keys({.shape = shape_,
                                                   .keys = *args.index_cache,
                                                   .batch = args.batch,
                                                   .tokens = scratch.queries.tokens,
                                                   .queries = scratch.queries.data,
                                                   .head_weights = scratch.head_weights.data,
                                                   .pool_bias = weights_.pool_bias.data(),
                                                   .selection = selection,
                                                   .drafts = LayerCommon::drafts(args)},
                                                  scratch.selection_workspace);
  }

 private:
  Status normalise_input(InputView input, const Rows& output, Stream stream) const {
    TransformArgs transform = output.in_place();
    transform.input = input;
    transform.norm = {NormKind::layer,
                      {weights_.input_norm_weight.data()},
                      {weights_.input_norm_bias.data()},
                      static_cast<float>(config_.key_norm_eps)};
    return common_.backend().transform_rows(transform, stream);
  }

  /// A cached row is a key, followed by its pooling logits if the indexer pools keys.
  Status cache_keys(const LayerArgs& args, const Rotation& rotation, const Rows& rows,
                    Stream stream) const {
    const Projector projector = common_.projector(stream);
    const int width = config_.head_dim;
    const Rows keys = rows.columns(0, width);
    LATENTKV_TRY(projector.project(weights_.key, args.input, keys));
    TransformArgs transform = keys.in_place();
    transform.norm = {config_.key_norm,
                      {weights_.key_norm_weight.data()},
                      {weights_.key_norm_bias.data()},
                      static_cast<float>(config_.key_norm_eps)};
    transform.rotation = rotation;
    LATENTKV_TRY(common_.backend().transform_rows(transform, stream));
    if (shape_.has_pool_logits) {
      LATENTKV_TRY(
          projector.multiply({.weights = WeightView::dense(weights_.pool_gate.data(), DType::f32,
                                                           width, weights_.key.inputs()),
                              .input = args.input,
                              .output = rows.columns(width, width).output(),
                              .tokens = rows.tokens}));
    }
    return common_.backend().write_cache(*args.index_cache, args.slots.first(rows.tokens),
                                         {.key = rows.input()}, stream);
  }

  const IndexerConfig& config_;
  const IndexerTensors& weights_;
  const LayerCommon& common_;
  SelectionShape shape_;
};

}  // namespace latentkv::detail
