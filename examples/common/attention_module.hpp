// One attention module of either kind, and the arguments of one sequence's step through it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "common/errors.hpp"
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

/// Owns the index arrays of one step of one sequence. All layers of the step share them.
class Step {
 public:
  /// Makes room in the cache for `tokens` more tokens. Only LongRoPE reads `prompt_length`.
  static Result<Step> begin(latentkv::PagedCache& cache, latentkv::SequenceId sequence, int tokens,
                            int prompt_length);

  /// The arguments that do not depend on the layer. They point into this object.
  latentkv::LayerArgs args() const;

 private:
  Step() = default;

  std::array<std::int32_t, 2> query_offsets_{};
  std::int32_t prompt_length_ = 0;
  std::vector<std::int32_t> positions_;
  std::vector<std::int64_t> slots_;
  latentkv::BatchPages pages_;
};

}  // namespace example
