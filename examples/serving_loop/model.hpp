// A small attention-only language model on dummy weights: just enough to have something to serve.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "latentkv/layers.hpp"

namespace serving {

using latentkv::Result;
using latentkv::Status;

inline constexpr int kVocabulary = 64;
inline constexpr int kHidden = 256;
inline constexpr int kLayers = 2;

class Model {
 public:
  static Result<Model> create(const latentkv::BackendPtr& backend,
                              const latentkv::PlanOptions& plan) {
    using namespace latentkv;
    const AttentionDims dims{.hidden_size = kHidden,
                             .num_heads = 12,
                             .q_lora_rank = 96,
                             .kv_lora_rank = 128,
                             .qk_nope_head_dim = 32,
                             .qk_rope_head_dim = 32,
                             .v_head_dim = 32};
    // A large softmax scale makes dummy weights attend sharply, so that the context matters.
    LATENTKV_ASSIGN(auto config,
                    ModelArchConfig::create({.dims = dims, .softmax_scale = 0.5}, kLayers));
    const DummyWeights source;
    LATENTKV_ASSIGN(Tensor embedding, source.get("embedding.weight", {kVocabulary, kHidden}));
    LATENTKV_ASSIGN(Tensor head, source.get("head.weight", {kVocabulary, kHidden}));
    Model model(backend, std::move(config), std::move(embedding), std::move(head),
                plan.batch_invariant);
    for (const AttentionConfig& attention : model.config_.attentions()) {
      const std::string name = std::to_string(model.layers_.size());
      LATENTKV_ASSIGN(const MlaWeights weights, MlaWeights::create(attention, source, name));
      LATENTKV_ASSIGN(MlaLayer layer, MlaLayer::create(backend, weights, {.plan = plan}));
      model.workspace_.resize(std::max(model.workspace_.size(), layer.workspace_bytes()));
      model.layers_.push_back(std::move(layer));
    }
    return model;
  }

  const latentkv::ModelArchConfig& config() const { return config_; }

  /// Returns the logits [tokens, kVocabulary] for the step's token ids.
  Result<std::vector<float>> forward(const latentkv::PagedCache& cache,
                                     const latentkv::CacheStep& step,
                                     std::span<const std::int32_t> tokens) {
    using namespace latentkv;
    std::vector<float> hidden;
    for (const std::int64_t token : tokens) {
      for (int column = 0; column < kHidden; ++column) {
        hidden.push_back(load_element(embedding_.dtype, embedding_.data, token * kHidden + column));
      }
    }
    std::vector<float> attended(hidden.size());
    const auto input = InputView::dense(hidden.data(), DType::f32, 1, kHidden);
    const auto output = OutputView::dense(attended.data(), DType::f32, 1, kHidden);
    for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
      LATENTKV_TRY(layers_[layer].forward(cache.views()[layer], step.args(layer, input, output),
                                          workspace_));
      for (std::size_t index = 0; index < hidden.size(); ++index) {
        hidden[index] += kResidualScale * attended[index];
      }
    }
    std::vector<float> logits(tokens.size() * kVocabulary);
    LATENTKV_TRY(backend_->multiply(
        {.weights = WeightView::dense(head_.data, head_.dtype, kVocabulary, kHidden),
         .input = InputView::dense(hidden.data(), DType::f32, 1, kHidden),
         .output = OutputView::dense(logits.data(), DType::f32, 1, kVocabulary),
         .tokens = step.tokens(),
         .batch_invariant = batch_invariant_}));
    return logits;
  }

 private:
  /// Small, so that the last token dominates the logits and drafts are sometimes accepted.
  static constexpr float kResidualScale = 0.05F;

  Model(latentkv::BackendPtr backend, latentkv::ModelArchConfig config, latentkv::Tensor embedding,
        latentkv::Tensor head, bool batch_invariant)
      : backend_(std::move(backend)),
        config_(std::move(config)),
        embedding_(std::move(embedding)),
        head_(std::move(head)),
        batch_invariant_(batch_invariant) {}

  latentkv::BackendPtr backend_;
  latentkv::ModelArchConfig config_;
  latentkv::Tensor embedding_;
  latentkv::Tensor head_;
  bool batch_invariant_;
  std::vector<latentkv::MlaLayer> layers_;
  std::vector<std::byte> workspace_;
};

}  // namespace serving
