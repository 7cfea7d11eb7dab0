// What a decoder needs from a config beyond attention, which latentkv::ModelArchConfig describes.
#pragma once

#include <vector>

#include "common/errors.hpp"
#include "latentkv/io/config_file.hpp"

namespace example {

enum class Scoring { softmax, sigmoid };

/// How groups of experts are ranked, when a token may use only the best groups.
enum class GroupScore { none, maximum, top_two_sum };

struct RouterConfig {
  int n_routed_experts = 0;  ///< 0 in a dense model.
  int num_experts_per_tok = 0;
  Scoring scoring = Scoring::softmax;
  bool selection_bias = false;  ///< `e_score_correction_bias` affects only the selection.
  GroupScore group_score = GroupScore::none;
  int n_group = 1;
  int topk_group = 1;
  bool norm_topk_prob = false;
  double routed_scaling_factor = 1;
};

struct DecoderConfig {
  int hidden_size = 0;
  int vocab_size = 0;
  double rms_norm_eps = 0;
  bool tie_word_embeddings = false;

  int intermediate_size = 0;
  bool mlp_bias = false;

  std::vector<bool> layer_has_experts;  ///< One entry for each layer to run.
  RouterConfig router;
  int moe_intermediate_size = 0;
  int n_shared_experts = 0;
  bool norm_after_experts = false;

  // MiniCPM's factors on the embeddings, on what each block adds, and on the final states.
  float embedding_scale = 1;
  float residual_scale = 1;
  float final_scale = 1;
};

/// Reads the config for the first `layers` layers. Refuses a model that is not a plain dense or
/// DeepSeek-style decoder, naming each part that this example lacks.
Result<DecoderConfig> read_decoder_config(const latentkv::ConfigFile& file, int layers);

}  // namespace example
