// One attention module of either kind, and the arguments of one sequence's step through it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "common/staging.hpp"
#include "latentkv/attention/paged_cache.hpp"
#include "latentkv/layer/gqa_layer.hpp"
#include "latentkv/layer/mla_layer.hpp"

namespace example {

/// The number of weights in a module.
double count_weights(const latentkv::AttentionConfig& config);

/// An MlaLayer or a GqaLayer, as the config says.
class AttentionModule {
 public:
  using Weights = std::variant<latentkv::MlaWeights, latentkv::GqaWeights>;

  static Result<Weights> load(const latentkv::AttentionConfig& config,
                              const latentkv::TensorSource& source, const std::string& prefix,
                              const latentkv::WeightOptions& options);

  static Result<AttentionModule> create(const latentkv::BackendPtr& backend, const Weights& weights,
                                        const latentkv::MlaOptions& options);

  const latentkv::AttentionConfig& config() const;
  std::string_view kernel_name() const;
  std::size_t workspace_bytes() const;
  int selection_width() const;
  Status forward(const latentkv::CacheView& cache, const latentkv::LayerArgs& args,
                 std::span<std::byte> workspace) const;

 private:
  using Layer = std::variant<std::shared_ptr<const latentkv::MlaLayer>,
                             std::shared_ptr<const latentkv::GqaLayer>>;

  explicit AttentionModule(Layer layer) : layer_(std::move(layer)) {}

  Layer layer_;
};

/// Owns the arrays of one sequence's steps, in the back end's memory. All layers of a step
/// share the indices.
class Step {
 public:
  explicit Step(const latentkv::BackendPtr& backend);

  /// Allocates cache slots for `tokens` more tokens, and returns the arguments that do not depend
  /// on the layer. They are valid until the next step. Only LongRoPE reads `prompt_length`.
  Result<latentkv::LayerArgs> begin(latentkv::PagedCache& cache, latentkv::SequenceId sequence,
                                    int tokens, int prompt_length);

  /// Runs `module` on `states` [tokens, hidden], which are in host memory, in place.
  Status forward(const AttentionModule& module, const latentkv::CacheView& cache,
                 latentkv::LayerArgs args, std::span<float> states,
                 std::span<std::byte> workspace) {
    return forward(module, cache, args, states, states, workspace);
  }

  /// The same, from `input` [tokens, the module's input width] to `output` [tokens, hidden].
  Status forward(const AttentionModule& module, const latentkv::CacheView& cache,
                 latentkv::LayerArgs args, std::span<const float> input, std::span<float> output,
                 std::span<std::byte> workspace);

 private:
  /// The 32-bit arrays, concatenated so that they need only one upload.
  std::vector<std::int32_t> indices_;
  std::vector<std::int64_t> slots_;
  Staging<std::int32_t> staged_indices_;
  Staging<std::int64_t> staged_slots_;
  Staging<float> input_;
  Staging<float> output_;
};

}  // namespace example
