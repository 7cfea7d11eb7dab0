// Reads the sparse indexer of one attention module.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "field_reader.hpp"
#include "latentkv/config/attention_config.hpp"
#include "layer_spec.hpp"

namespace latentkv::detail {

/// Keys that mean nothing in a layer without an indexer.
inline constexpr std::string_view kIndexerKeys =
    "index_n_heads index_head_dim indexer_rope_interleave index_k_norm_type index_norm_eps";

/// transformers builds most inner norms without the config's epsilon, so they keep `built_in`.
inline double norm_epsilon(FieldReader& reader, std::string_view uses_config_key, double built_in) {
  return reader.flag(uses_config_key) ? reader.number("rms_norm_eps", built_in) : built_in;
}

class IndexerRules {
 public:
  /// For a config with a positive index_topk. Returns nothing if this layer has no indexer.
  static std::optional<IndexerConfig> read(FieldReader& reader, AttentionKind kind,
                                           const LayerSpec& spec,
                                           std::vector<std::string>& undescribed) {
    const bool is_shared_row = kind == AttentionKind::shared_row;
    const bool is_sparse =
        is_shared_row ? spec.indexes_compressed_rows
                      : spec.role != LayerRole::sliding && spec.sparsity != Sparsity::dense;
    if (!is_sparse) {
      reader.ignore_keys(kIndexerKeys);
      return std::nullopt;
    }
    IndexerRules rules(reader, undescribed);
    IndexerConfig& indexer = rules.indexer_;
    indexer.num_heads = reader.size("index_n_heads", 1, kMaxHeads);
    indexer.head_dim = reader.size("index_head_dim", 1, kMaxHeadWidth);
    indexer.shared = spec.shares_selection;
    if (is_shared_row) {
      // With a shared row, index_topk counts compressed rows.
      indexer.pool_size = spec.compress_ratio;
      indexer.top_k =
          reader.size("index_topk", 1, kMaxTokenCount / indexer.pool_size) * indexer.pool_size;
      rules.read_entry_options(spec);
    } else {
      rules.read_selection();
    }
    if (reader.flag("indexer_rope_interleave", is_shared_row)) {
      indexer.rope_layout = RopeLayout::interleaved;
    }
    indexer.rope_last = reader.flag("indexer_rope_last", is_shared_row);
    indexer.queries_from_input = reader.flag("indexer_queries_from_input");
    indexer.learned_query_scale = reader.flag("indexer_ssmax_scaling");
    rules.read_key_norm(is_shared_row);
    return indexer;
  }

 private:
  IndexerRules(FieldReader& reader, std::vector<std::string>& undescribed)
      : reader_(reader), undescribed_(undescribed) {}

  void read_selection() {
    indexer_.top_k = reader_.size("index_topk", 1, kMaxTokenCount);
    indexer_.pool_size = reader_.size("index_kpool", 0, kMaxTokenCount, 0);
    indexer_.always_select_tail = reader_.flag("index_kpool_always_select_tail", true);
    if (!reader_.flag("index_kpool_compress", true) && indexer_.pool_size > 0) {
      undescribed_.emplace_back("pools of indexer keys without a gate (index_kpool_compress)");
    }
    indexer_.first_tokens = reader_.size("index_init_tokens", 0, kMaxTokenCount, 0);
    indexer_.recent_tokens = reader_.size("index_local_tokens", 0, kMaxTokenCount, 0);
  }

  void read_entry_options(const LayerSpec& spec) {
    indexer_.keys_from_entries = reader_.flag("index_keys_from_entries");
    indexer_.key_norm_eps = reader_.number("rms_norm_eps", indexer_.key_norm_eps);
    if (!spec.selects_blocks && !spec.scores_blocks) return;
    indexer_.selects_blocks = spec.selects_blocks;
    indexer_.candidate_blocks = reader_.size("candidate_topk_blocks", 1, kMaxTokenCount);
    indexer_.candidate_block_size = reader_.size("candidate_block_size", 1, kMaxTokenCount);
  }

  void read_key_norm(bool is_shared_row) {
    indexer_.key_norm_eps = reader_.number(
        "index_norm_eps",
        norm_epsilon(reader_, "indexer_norm_uses_rms_norm_eps", indexer_.key_norm_eps));
    const std::string norm = lower_case(reader_.text("index_k_norm_type"));
    if (norm.starts_with("rms") || is_shared_row) {
      indexer_.key_norm = NormKind::rms;
    } else if (!norm.empty() && !norm.starts_with("layer")) {
      undescribed_.push_back("indexer norm " + reader_.describe("index_k_norm_type"));
    }
  }

  FieldReader& reader_;
  std::vector<std::string>& undescribed_;
  IndexerConfig indexer_;
};

}  // namespace latentkv::detail
