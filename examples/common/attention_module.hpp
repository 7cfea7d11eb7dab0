// One attention module of any kind, and the arguments of one sequence's step through it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "common/staging.hpp"
#include "latentkv/attention/paged_cache.hpp"
#include "latentkv/layer/mla_options.hpp"
#include "latentkv/layer/shared_row_weights.hpp"

// Only attention_module.cpp needs the layers' headers, which take long to compile.
namespace latentkv {
class GqaLayer;
class MlaLayer;
class SharedRowLayer;
}  // namespace latentkv

namespace example {

/// The number of weights in a module.
double count_weights(const latentkv::AttentionConfig& config);

/// An MlaLayer, a GqaLayer or a SharedRowLayer, as the config says.
class AttentionModule {
 public:
  using Weights =
      std::variant<latentkv::MlaWeights, latentkv::GqaWeights, latentkv::SharedRowWeights>;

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
                             std::shared_ptr<const latentkv::GqaLayer>,
                             std::shared_ptr<const latentkv::SharedRowLayer>>;

  explicit AttentionModule(Layer layer) : layer_(std::move(layer)) {}

  Layer layer_;
};

/// One sequence's steps through a cache, for an engine that keeps its activations in host memory.
class Step {
 public:
  explicit Step(const latentkv::BackendPtr& backend);

  /// Gives the sequence `tokens` more tokens. Only LongRoPE reads `prompt_length`. `selection`
  /// passes the top-k keys from a layer with an indexer to the following ones.
  Status begin(latentkv::PagedCache& cache, latentkv::SequenceId sequence, int tokens,
               int prompt_length, std::span<std::int32_t> selection = {});

  /// Runs `module`, which is number `index` of the cache's, from `input` [tokens, the module's
  /// input width] to `output` [tokens, hidden]. They may be the same memory.
  Status forward(const AttentionModule& module, std::size_t index, std::span<const float> input,
                 std::span<float> output, std::span<std::byte> workspace);

 private:
  std::span<const latentkv::CacheView> views_;
  std::optional<latentkv::CacheStep> step_;
  std::span<std::int32_t> selection_;
  std::int32_t prompt_length_ = 0;
  std::span<const std::int32_t> prompt_lengths_;
  Staging<std::int32_t> staged_prompt_length_;
  Staging<float> input_;
  Staging<float> output_;
};

}  // namespace example
