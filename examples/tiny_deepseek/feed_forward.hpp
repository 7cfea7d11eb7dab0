// The half of a decoder layer that latentkv leaves to the engine: an MLP or a mixture of experts.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/model_files.hpp"
#include "common/staging.hpp"
#include "decoder_config.hpp"
#include "latentkv/attention/backend.hpp"
#include "latentkv/layer/linear.hpp"
#include "rms_norm.hpp"

namespace example {

/// Multiplies by weight matrices on the back end. An engine may call its own GEMM instead.
class Gemm {
 public:
  Gemm(const latentkv::BackendPtr& backend, bool batch_invariant)
      : backend_(backend), batch_invariant_(batch_invariant), input_(backend), output_(backend) {}

  const latentkv::BackendPtr& backend() const { return backend_; }

  /// `linear` has been placed on the back end. `input` is [tokens, inputs] and the result [tokens,
  /// outputs], both in host memory.
  Result<std::vector<float>> apply(const latentkv::Linear& linear, std::span<const float> input);

 private:
  latentkv::BackendPtr backend_;
  bool batch_invariant_;
  Staging<float> input_;
  Staging<float> output_;
};

/// down(silu(gate(x)) * up(x))
struct Mlp {
  latentkv::Linear gate;
  latentkv::Linear up;
  latentkv::Linear down;
};

/// The sum of a shared MLP and of the experts that the router picks for each token. A
/// dense layer has only the shared MLP.
class FeedForward {
 public:
  static double count_weights(const DecoderConfig& config, int layer);

  /// `prefix` is the layer's, such as "model.layers.3.".
  static Result<FeedForward> load(const ModelWeights& weights, const std::string& prefix,
                                  const DecoderConfig& config, int layer);

  /// Moves the matrices to where `backend` can read them.
  Status place_on(const latentkv::Backend& backend);

  /// `input` and the result are [tokens, hidden].
  Result<std::vector<float>> apply(Gemm& gemm, std::span<const float> input) const;

 private:
  FeedForward() = default;

  Status add_experts(Gemm& gemm, std::span<const float> input, std::span<float> output) const;

  std::optional<Mlp> shared_;
  std::vector<Mlp> experts_;
  RouterConfig routing_;
  std::optional<latentkv::Linear> router_;
  std::vector<float> selection_bias_;  ///< [experts], or empty.
  std::optional<RmsNorm> output_norm_;
};

}  // namespace example
