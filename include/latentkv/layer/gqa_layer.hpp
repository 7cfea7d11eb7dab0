// A whole MHA, GQA or MQA module, so that a model without MLA runs through the same calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "latentkv/detail/layer/layer_common.hpp"
#include "latentkv/detail/layer/padded_attention.hpp"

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
    LATENTKV_ASSIGN(const int tokens, common_.check(cache, args));
    if (tokens == 0) return {};
    detail::Arena arena(workspace);
    const Scratch scratch = partition(arena, tokens);
    const AttentionArgs attention{.batch = args.batch,
                                  .mask = common_.mask(args, scratch.common),
                                  .query = scratch.queries.input(),
                                  .output = scratch.common.attention_output.output(),
                                  .sinks = tensors_->output.sinks.span()};
    LATENTKV_TRY(common_.check_addresses(args, workspace));
    LATENTKV_TRY(common_.set_up_tokens(args, scratch.common, stream));
    const detail::PaddedAttention padded{common_.backend(), plan_};
    LATENTKV_TRY(
        padded.check(plan_.shape(), cache, attention, tokens, plan_.options().max_query_tokens));
    LATENTKV_TRY(common_.check_agrees(cache, args, scratch.common));

    LATENTKV_TRY(common_.projector(stream).project(tensors_->query, args.input, scratch.queries));
    LATENTKV_TRY(common_.rotate_and_scale_queries(scratch.queries, 0, scratch.common, stream));
    LATENTKV_TRY(cache_tokens(cache, args, scratch, stream));
    LATENTKV_TRY(padded.attend(cache, attention, tokens, scratch.offsets, scratch.plan, stream));
    return common_.project_output(tensors_->output, args, scratch.common, stream);
  }

  /// Checks every index of a call whose index arrays are in host memory, and that they agree.
  /// `forward` does so itself on a CPU, but cannot on a GPU.
  Status validate(const CacheView& cache, const LayerArgs& args) const {
    return common_.validate(cache, args);
  }

 private:
  using Tensors = std::shared_ptr<const detail::GqaTensors>;

  struct Scratch {
    detail::LayerCommon::Scratch common;
    detail::Rows queries;   ///< [tokens, heads, head_dim]
    detail::Rows keys;      ///< [tokens, kv_heads, head_dim]
    detail::Rows values;    ///< [tokens, kv_heads, v]
    std::int32_t* offsets;  ///< [sequences + 1]
    std::span<std::byte> plan;
  };

  GqaLayer(Tensors tensors, detail::LayerCommon common, Plan plan)
      : tensors_(std::move(tensors)), common_(std::move(common)), plan_(std::move(plan)) {
    detail::Arena arena;
    partition(arena, 0);
    workspace_bytes_ = arena.bytes();
  }

  Scratch partition(detail::Arena& arena, int tokens) const {
    const int capacity = common_.options().max_query_tokens;
    const AttentionShape& shape = plan_.shape();
    return {common_.partition(arena, tokens),
            detail::take_rows(arena, capacity, tokens, shape.num_heads(), shape.key_dim()),
            detail::take_rows(arena, capacity, tokens, shape.num_kv_heads(), shape.key_dim()),
            detail::take_rows(arena, capacity, tokens, shape.num_kv_heads(), shape.value_dim()),
            arena.take<std::int32_t>(common_.options().max_sequences + 1),
            detail::take_bytes(arena, plan_.workspace_bytes())};
  }

  Status cache_tokens(const CacheView& cache, const LayerArgs& args, const Scratch& scratch,
                      Stream stream) const {
    const detail::Projector projector = common_.projector(stream);
    LATENTKV_TRY(projector.project(tensors_->key, args.input, scratch.keys));
    LATENTKV_TRY(projector.project(tensors_->value, args.input, scratch.values));
    TransformArgs rotate = scratch.keys.in_place();
    rotate.rotation = common_.rotation(scratch.common);
    LATENTKV_TRY(common_.backend().transform_rows(rotate, stream));
    const TokenRows<InputView> rows{.key = scratch.keys.input(), .value = scratch.values.input()};
    return common_.backend().write_cache(cache, args.slots.first(scratch.keys.tokens), rows,
                                         stream);
  }

  Tensors tensors_;  ///< In the back end's memory.
  detail::LayerCommon common_;
  Plan plan_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace latentkv
