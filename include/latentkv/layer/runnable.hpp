// Which of the modules that a config can describe the layers compute.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "latentkv/config/attention_config.hpp"

namespace latentkv {
namespace detail {

/// SharedRowLayer computes DeepSeek-V4's attention, at any sizes.
inline std::vector<std::string> missing_for_shared_row(const AttentionFields& fields) {
  const bool compresses = fields.compress_ratio > 0;
  const CompressorConfig& compressor = fields.compressor;
  const std::optional<IndexerConfig>& indexer = fields.indexer;
  const std::pair<bool, const char*> features[] = {
      {fields.dims.o_groups == 0, "a shared row without o_groups"},
      {fields.dims.q_lora_rank == 0, "a shared row without q_lora_rank"},
      {fields.sliding_window == 0, "a shared row without a sliding_window"},
      {fields.input_bias || fields.output_bias, "a shared row with biases"},
      {fields.output_gate != OutputGate::none, "a shared row with an output gate"},
      {fields.query_scale != 1 || fields.latent_scale != 1 || fields.rope.llama_4_scaling_beta != 0,
       "a shared row with scaled queries or rows"},
      {!fields.query_head_norm, "DeepSeek-V4.1's queries without a norm on each head"},
      {compresses && !(compressor.has_gate && compressor.has_position_bias),
       "DeepSeek-V4.1's compressor without a gate or a position bias"},
      {compresses && compressor.overlaps && !indexer,
       "a sparse layer without an indexer (index_topk is 0)"},
      {compressor.source_distance > 0,
       "DeepSeek-V4.1's entries shared between layers (kv_source_layer_ids)"},
      {indexer && indexer->shared,
       "DeepSeek-V4.1's selections shared between layers (index_source_layer_ids)"},
      {indexer && (!compresses || indexer->pool_size != fields.compress_ratio),
       "an indexer whose pools are not the compressed entries"},
      {indexer && (indexer->queries_from_input || indexer->learned_query_scale ||
                   indexer->key_norm != NormKind::rms),
       "another family's indexer over compressed entries"}};
  std::vector<std::string> missing;
  for (const auto& [is_missing, feature] : features) {
    if (is_missing) missing.emplace_back(feature);
  }
  return missing;
}

/// The features of a module that the layers do not compute.
inline std::vector<std::string> missing_features(const AttentionConfig& config) {
  const AttentionFields& fields = config.fields();
  const bool is_shared_row = config.kind() == AttentionKind::shared_row;
  std::vector<std::string> missing;
  if (is_shared_row) missing = missing_for_shared_row(fields);
  const bool has_source = config.kind() == AttentionKind::mla && fields.cache_source_distance > 0;
  if (fields.shares_cache && !has_source) missing.emplace_back("a cache shared between layers");
  if (fields.indexer && fields.sliding_window > 0 && !is_shared_row) {
    missing.emplace_back("an indexer together with a sliding window");
  }
  if (fields.indexer && fields.indexer->keys_from_entries) {
    missing.emplace_back("DeepSeek-V4.1's indexer keys made from entries");
  }
  if (fields.indexer && fields.indexer->candidate_blocks > 0) {
    missing.emplace_back("DeepSeek-V4.1's candidate blocks (candidate_topk_blocks)");
  }
  const bool reads_query_latent = fields.indexer || fields.output_gate == OutputGate::from_query;
  if (config.kind() == AttentionKind::grouped && reads_query_latent) {
    missing.emplace_back("an indexer or a query gate outside MLA");
  }
  for (const std::string& feature : fields.undescribed) {
    if (std::find(missing.begin(), missing.end(), feature) == missing.end())
      missing.push_back(feature);
  }
  if (missing.empty() && !fields.unknown_cache_size.empty()) {
    missing.push_back(fields.unknown_cache_size);
  }
  return missing;
}

}  // namespace detail

/// Refuses a module that has a feature which the layers do not compute, naming every such feature.
/// Creating weights makes the same check; an engine can make it before it opens a checkpoint.
inline Status check_runnable(const AttentionConfig& config) {
  const std::vector<std::string> missing = detail::missing_features(config);
  if (missing.empty()) return {};
  std::string list;
  for (const std::string& feature : missing) {
    list += detail::concat(list.empty() ? "" : "; ", feature);
  }
  return detail::unsupported("this attention needs what the layers do not implement: ", list);
}

}  // namespace latentkv
