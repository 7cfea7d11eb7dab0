// Context parallelism: each rank runs all the heads over its part of the cache. It then collects
// the ranks' states for some of the heads, merges them, and finishes as under tensor parallelism.
#pragma once

#include <utility>
#include <vector>

#include "local_attention.hpp"
#include "world.hpp"

namespace distributed {

class ContextParallel {
 public:
  /// `shards` [sequences] are this rank's. `world` and `module` must outlive the result.
  static Result<ContextParallel> create(World& world, const Module& module, PlanOptions options,
                                        std::vector<ContextShard> shards) {
    options.mask = MaskKind::ranges;
    LATENTKV_ASSIGN(LocalAttention attention,
                    LocalAttention::create(module, module.all_heads(), options));
    std::vector<HeadShard> heads(world.size());
    for (int rank = 0; rank < world.size(); ++rank) {
      LATENTKV_ASSIGN(heads[rank], HeadShard::create(rank, world.size(), module.dims().num_heads));
    }
    return ContextParallel(world, module, std::move(attention), std::move(shards),
                           std::move(heads));
  }

  /// The number of heads whose states this rank merges.
  int heads() const { return own_heads().count; }
  std::int64_t cached_tokens() const { return attention_.cached_tokens(); }

  /// The module's output [tokens, hidden], on every rank.
  Result<std::vector<float>> forward(const WorkloadStep& step) {
    const int tokens = step.tokens();
    LATENTKV_ASSIGN(const std::vector<float> states, attend_to_shard(step));
    std::vector<int> counts;
    for (const HeadShard heads : heads_of_ranks_) {
      counts.push_back(heads.count * tokens * state_width());
    }
    std::vector<float> received = world_->all_to_all(states, counts);
    LATENTKV_ASSIGN(const std::vector<float> attended, merge(received, tokens));
    LATENTKV_ASSIGN(std::vector<float> output, module_->project(own_heads(), attended, tokens));
    world_->all_reduce(output);
    return output;
  }

 private:
  ContextParallel(World& world, const Module& module, LocalAttention attention,
                  std::vector<ContextShard> shards, std::vector<HeadShard> heads_of_ranks)
      : world_(&world),
        module_(&module),
        attention_(std::move(attention)),
        shards_(std::move(shards)),
        heads_of_ranks_(std::move(heads_of_ranks)) {}

  HeadShard own_heads() const { return heads_of_ranks_[world_->rank()]; }
  int value_width() const { return module_->dims().v_head_dim; }
  /// One head's state for one token: its output, then its log-sum-exp. The output is taken after
  /// `kv_b_proj`, where it is narrower than the latent; merging is linear in it, so either works.
  int state_width() const { return value_width() + 1; }

  /// States are laid out as [heads, tokens, state], so that each rank's heads are contiguous.
  OutputView view_of(std::vector<float>& states, int tokens) const {
    return {.data = states.data(),
            .dtype = DType::f32,
            .token_stride = state_width(),
            .head_stride = std::int64_t{tokens} * state_width()};
  }

  /// The states of all heads over this rank's keys. Empty ones have a log-sum-exp of -infinity.
  Result<std::vector<float>> attend_to_shard(const WorkloadStep& step) {
    LATENTKV_TRY(attention_.append(
        step, [&](int sequence, int position) { return shards_[sequence].holds(position); }));
    const int tokens = step.tokens();
    std::vector<KeyRange> visible(tokens);
    for (int token = 0; token < tokens; ++token) {
      visible[token] = shards_[step.sequences[token]].local_range({0, step.positions[token] + 1});
    }
    std::vector<float> states(static_cast<std::size_t>(module_->dims().num_heads) * tokens *
                              state_width());
    const OutputView view = view_of(states, tokens);
    LATENTKV_TRY(
        attention_.attend(step, {.ranges = visible}, view, view.from(0, 0, value_width())));
    return states;
  }

  /// Merges `received` [ranks, own heads, tokens, state] into [tokens, own heads, v].
  Result<std::vector<float>> merge(std::vector<float>& received, int tokens) const {
    std::vector<float> merged(static_cast<std::size_t>(tokens) * heads() * value_width());
    if (heads() == 0) return merged;
    const InputView view = view_of(received, tokens);
    std::vector<AttentionState> states;
    for (int rank = 0; rank < world_->size(); ++rank) {
      const int first_head = rank * heads();
      states.push_back({view.from(0, first_head), view.from(0, first_head, value_width())});
    }
    LATENTKV_TRY(module_->backend()->merge_states(
        {.states = states,
         .output = OutputView::dense(merged.data(), DType::f32, heads(), value_width()),
         .tokens = tokens,
         .heads = heads(),
         .width = value_width()}));
    return merged;
  }

  World* world_;
  const Module* module_;
  LocalAttention attention_;
  std::vector<ContextShard> shards_;       ///< [sequences]
  std::vector<HeadShard> heads_of_ranks_;  ///< [ranks]
};

}  // namespace distributed
