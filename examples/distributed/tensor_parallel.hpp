// Tensor parallelism: each rank runs some of the heads over the whole cache.
#pragma once

#include <optional>
#include <vector>

#include "local_attention.hpp"
#include "world.hpp"

namespace distributed {

class TensorParallel {
 public:
  /// `world` and `module` must outlive the result.
  static Result<TensorParallel> create(World& world, const Module& module,
                                       const PlanOptions& options) {
    TensorParallel made(world, module);
    LATENTKV_ASSIGN(made.heads_,
                    HeadShard::create(world.rank(), world.size(), module.dims().num_heads));
    if (made.heads_.count > 0) {
      LATENTKV_ASSIGN(made.attention_, LocalAttention::create(module, made.heads_, options));
    }
    return made;
  }

  int heads() const { return heads_.count; }
  std::int64_t cached_tokens() const { return attention_ ? attention_->cached_tokens() : 0; }

  /// The module's output [tokens, hidden], on every rank.
  Result<std::vector<float>> forward(const WorkloadStep& step) {
    LATENTKV_ASSIGN(std::vector<float> output, attention_
                                                   ? attention_->forward(step)
                                                   : module_->project(heads_, {}, step.tokens()));
    world_->all_reduce(output);
    return output;
  }

 private:
  TensorParallel(World& world, const Module& module) : world_(&world), module_(&module) {}

  World* world_;
  const Module* module_;
  HeadShard heads_;
  std::optional<LocalAttention> attention_;  ///< Absent on a rank without heads.
};

}  // namespace distributed
