// A whole MHA, GQA or MQA module, so that a model without MLA runs through the same calls.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <utility>

#include "latentkv/layer/layer_steps.hpp"

namespace latentkv {

/// Keeps MlaLayer's contract.
class GqaLayer {
 public:
  static Result<GqaLayer> create(const BackendPtr& backend, const GqaWeights& weights,
                                 const PlanOptions& options) {
    LATENTKV_ASSIGN(detail::LayerSteps steps,
                    detail::LayerSteps::create(backend, weights.config(), options));
    LATENTKV_ASSIGN(Plan plan,
                    Plan::create(backend, weights.config().shape(), steps.attention_options()));
    return GqaLayer(weights, std::move(steps), std::move(plan));
  }

  const AttentionConfig& config() const { return weights_.config(); }
  std::string_view kernel_name() const { return plan_.kernel_name(); }

  std::size_t workspace_bytes() const {
    detail::Arena arena;
    carve(arena, 0);
    return arena.bytes();
  }

  /// Caches the batch's new keys and values at `args.slots` and writes `args.output`.
  Status forward(const CacheView& cache, const LayerArgs& args, std::span<std::byte> workspace,
                 Stream stream = {}) const {
    LATENTKV_TRY(detail::check_workspace(workspace, workspace_bytes()));
    LATENTKV_ASSIGN(const int tokens, steps_.check(cache, args));
    if (tokens == 0) return {};
    detail::Arena arena(workspace);
    const Scratch scratch = carve(arena, tokens);
    const detail::GqaTensors& tensors = *weights_.tensors_;
    const AttentionArgs attention{.batch = args.batch,
                                  .mask = steps_.mask(args, scratch.common),
                                  .query = scratch.queries.input(),
                                  .output = scratch.common.attended.output(),
                                  .sinks = tensors.output.sinks};
    LATENTKV_TRY(plan_.validate(cache, attention));

    const detail::Projector projector = steps_.projector(stream);
    LATENTKV_TRY(projector.project(tensors.query, steps_.input(args), scratch.queries));
    LATENTKV_TRY(projector.project(tensors.key, steps_.input(args), scratch.keys));
    LATENTKV_TRY(projector.project(tensors.value, steps_.input(args), scratch.values));
    const AttentionFields& fields = config().fields();
    steps_.fill_angles(args, scratch.common);
    detail::rotate(scratch.queries, scratch.common.cos_sin, fields.rope.layout);
    detail::rotate(scratch.keys, scratch.common.cos_sin, fields.rope.layout);
    detail::scale_queries(scratch.queries, fields.query_scale, fields.rope, args.positions);

    const TokenRows<InputView> rows{.key = scratch.keys.input(), .value = scratch.values.input()};
    LATENTKV_TRY(steps_.backend().write_cache(cache, args.slots.first(tokens), rows, stream));
    LATENTKV_TRY(plan_.attend(cache, attention, scratch.plan, stream));
    return steps_.finish(tensors.output, args, scratch.common, stream);
  }

 private:
  struct Scratch {
    detail::LayerSteps::Scratch common;
    detail::Rows queries;  ///< [tokens, heads, head_dim]
    detail::Rows keys;     ///< [tokens, kv_heads, head_dim]
    detail::Rows values;   ///< [tokens, kv_heads, v]
    std::span<std::byte> plan;
  };

  GqaLayer(GqaWeights weights, detail::LayerSteps steps, Plan plan)
      : weights_(std::move(weights)), steps_(std::move(steps)), plan_(std::move(plan)) {}

  Scratch carve(detail::Arena& arena, int tokens) const {
    const int capacity = steps_.options().max_query_tokens;
    const AttentionShape& shape = plan_.shape();
    return {steps_.carve(arena, tokens),
            detail::take_rows(arena, capacity, tokens, shape.num_heads(), shape.key_dim()),
            detail::take_rows(arena, capacity, tokens, shape.num_kv_heads(), shape.key_dim()),
            detail::take_rows(arena, capacity, tokens, shape.num_kv_heads(), shape.value_dim()),
            detail::take_bytes(arena, plan_.workspace_bytes())};
  }

  GqaWeights weights_;
  detail::LayerSteps steps_;
  Plan plan_;
};

}  // namespace latentkv
