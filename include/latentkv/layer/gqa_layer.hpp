// A whole MHA, GQA or MQA module, so that a model without MLA runs through the same calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "latentkv/detail/layer/head_ops.hpp"
#include "latentkv/detail/layer/layer_common.hpp"

namespace latentkv {

/// Has the same contract as MlaLayer.
class GqaLayer {
 public:
  static Result<GqaLayer> create(const BackendPtr& backend, const GqaWeights& weights,
                                 const PlanOptions& options) {
    LATENTKV_ASSIGN(detail::LayerCommon common,
                    detail::LayerCommon::create(backend, weights.config(), options));
    LATENTKV_ASSIGN(Plan plan,
                    Plan::create(backend, weights.config().shape(), common.attention_options()));
    LATENTKV_ASSIGN(Tensors tensors, weights.tensors_->placed_on(backend));
    return GqaLayer(std::move(tensors), std::move(common), std::move(plan));
  }

  const AttentionConfig& config() const { return common_.config(); }
  std::string_view kernel_name() const { return plan_.kernel_name(); }

  std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// Caches the batch's new keys and values at `args.slots` and writes `args.output`.
  Status forward(const CacheView& cache, const LayerArgs& args, std::span<std::byte> workspace,
                 Stream stream = {}) const {
    LATENTKV_TRY(detail::check_workspace(workspace, workspace_bytes()));
    detail::Arena arena(workspace);
    LATENTKV_ASSIGN(const detail::LayerStep step,
                    common_.begin_step(plan_.layout(), cache, args, workspace, arena, stream));
    if (step.tokens == 0) return {};
    const detail::LayerOps& ops = step.ops;
    const Scratch scratch = partition(arena, step.tokens);
    LATENTKV_TRY(ops.multiply({detail::projection(tensors_->query, args.input, scratch.queries),
                               detail::projection(tensors_->key, args.input, scratch.keys),
                               detail::projection(tensors_->value, args.input, scratch.values)}));
    LATENTKV_TRY(cache_tokens(step, cache, args, scratch));

    AttentionArgs attention{.batch = args.batch,
                            .mask = step.tables.mask(config().fields(), args),
                            .query = scratch.queries.input(),
                            .output = scratch.heads.values.output(),
                            .sinks = tensors_->output.sinks.span()};
    detail::FusedOps prepare;
    prepare.transform = detail::query_transform(config().fields(), scratch.queries, 0, step.tables);
    prepare.padding = ops.pad(attention, step.tokens, scratch.offsets);
    LATENTKV_TRY(ops.run(prepare));
    LATENTKV_TRY(ops.attend(plan_, cache, attention, scratch.plan, step.shared_plan));
    return scratch.heads.project(ops, tensors_->output, args.input, args.output);
  }

  /// Checks every index of a call whose index arrays are in host memory, and that they agree.
  /// `forward` does so itself on a CPU, but cannot on a GPU.
  Status validate(const CacheView& cache, const LayerArgs& args) const {
    return common_.validate(plan_.layout(), cache, args);
  }

 private:
  friend class StepSchedule;

  using Tensors = std::shared_ptr<const detail::GqaTensors>;

  struct Scratch {
    detail::Rows queries;  ///< [tokens, heads, head_dim]
    detail::Rows keys;     ///< [tokens, kv_heads, head_dim], in f32: the cache write rounds them.
    detail::Rows values;   ///< [tokens, kv_heads, v], in f32.
    detail::HeadOutputs heads;
    std::int32_t* offsets;  ///< [sequences + 1]
    std::span<std::byte> plan;
  };

  GqaLayer(Tensors tensors, detail::LayerCommon common, Plan plan)
      : tensors_(std::move(tensors)), common_(std::move(common)), plan_(std::move(plan)) {
    detail::Arena arena = common_.measuring_arena();
    partition(arena, 0);
    workspace_bytes_ = arena.bytes();
  }

  const Plan& plan() const { return plan_; }

  Scratch partition(detail::Arena& arena, int tokens) const {
    const int capacity = common_.options().max_query_tokens;
    const AttentionShape& shape = plan_.shape();
    const DType type = common_.ops().activation_type();
    return {detail::take_rows(arena, capacity, tokens, shape.num_heads(), shape.key_dim(), type),
            detail::take_rows(arena, capacity, tokens, shape.num_kv_heads(), shape.key_dim()),
            detail::take_rows(arena, capacity, tokens, shape.num_kv_heads(), shape.value_dim()),
            detail::HeadOutputs::take(arena, config().fields(), capacity, tokens, type),
            arena.take<std::int32_t>(common_.options().max_sequences + 1),
            detail::take_bytes(arena, plan_.workspace_bytes())};
  }

  Status cache_tokens(const detail::LayerStep& step, const CacheView& cache, const LayerArgs& args,
                      const Scratch& scratch) const {
    TransformArgs rotate = scratch.keys.in_place();
    rotate.rotation = detail::rotation_by(step.tables.cos_sin, config().rope().layout);
    LATENTKV_TRY(step.ops.transform(rotate));
    const TokenRows<InputView> rows{.key = scratch.keys.input(), .value = scratch.values.input()};
    return step.ops.backend().write_cache(cache, args.slots.first(step.tokens), rows,
                                          step.ops.stream());
  }

  Tensors tensors_;  ///< In the back end's memory.
  detail::LayerCommon common_;
  Plan plan_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace latentkv
