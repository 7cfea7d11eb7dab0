// A whole decoder around latentkv's attention layers and paged cache. Start reading at `forward`.
// The back end runs attention and the GEMMs; the residual stream stays in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "common/attention_module.hpp"
#include "common/model_files.hpp"
#include "decoder_config.hpp"
#include "feed_forward.hpp"
#include "rms_norm.hpp"

namespace example {

class Decoder {
 public:
  static double count_weights(const latentkv::ModelArchConfig& arch, const DecoderConfig& config);

  /// Reports its progress on standard error if loading takes long.
  static Result<Decoder> load(const latentkv::BackendPtr& backend,
                              const latentkv::ModelArchConfig& arch, const DecoderConfig& config,
                              const ModelWeights& weights, const latentkv::MlaOptions& options);

  int vocab_size() const { return config_.vocab_size; }
  std::string_view kernel_name() const { return layers_.front().attention.kernel_name(); }

  /// Appends the tokens `ids` to `sequence`, and returns the logits [num_logits, vocabulary] that
  /// follow the last `num_logits` of them.
  Result<std::vector<float>> forward(latentkv::PagedCache& cache, latentkv::SequenceId sequence,
                                     std::span<const int> ids, int prompt_length, int num_logits);

 private:
  struct Layer {
    RmsNorm input_norm;
    AttentionModule attention;
    RmsNorm post_attention_norm;
    FeedForward feed_forward;
  };

  /// The weights before the first layer and after the last.
  struct OuterWeights {
    latentkv::Linear embeddings;
    RmsNorm final_norm;
    latentkv::Linear lm_head;
  };

  Decoder(DecoderConfig config, Gemm gemm, OuterWeights outer);

  static Result<OuterWeights> load_outer_weights(const ModelWeights& weights,
                                                 const DecoderConfig& config);
  Status add_layer(const latentkv::AttentionConfig& attention, const ModelWeights& weights,
                   const latentkv::MlaOptions& options);
  Status allocate_scratch(int max_tokens);
  std::vector<float> embed(std::span<const int> ids) const;
  void add_residual(std::vector<float>& states, const std::vector<float>& block_output) const;

  DecoderConfig config_;
  Gemm gemm_;
  OuterWeights outer_;
  Step step_;
  std::vector<Layer> layers_;
  latentkv::Buffer workspace_;  ///< Shared by all layers.
  /// The top-k keys of sparse attention. A layer with an indexer writes them, and the following
  /// layers without one reuse them.
  latentkv::Buffer selection_;
};

}  // namespace example
