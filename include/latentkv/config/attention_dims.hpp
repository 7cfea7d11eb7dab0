// The head-size rule: every width that follows from the sizes in a config, at compile time if
// wanted.
#pragma once

#include <string_view>

namespace latentkv {

enum class AttentionKind {
  mla,         ///< A cached latent and rope key, which `kv_b_proj` expands for every head.
  shared_row,  ///< DeepSeek-V4: one cached row, `head_dim` wide, is every head's key and value.
  grouped,     ///< MHA, GQA or MQA.
};

constexpr std::string_view to_string(AttentionKind kind) {
  switch (kind) {
    case AttentionKind::mla: return "mla";
    case AttentionKind::shared_row: return "shared_row";
    case AttentionKind::grouped: return "grouped";
  }
  return "unknown";
}

/// Sizes as a config gives them, with 0 for absent or null. Read widths through the functions: they
/// apply the rules. `AttentionConfig::create` checks the fields.
struct AttentionDims {
  int hidden_size = 0;
  int num_heads = 0;

  int q_lora_rank = 0;   ///< 0: queries come straight from `q_proj`.
  int kv_lora_rank = 0;  ///< Positive means MLA.
  int qk_nope_head_dim = 0;
  int qk_rope_head_dim = 0;  ///< MLA and the shared row: the last columns of a query or key.
  int v_head_dim = 0;        ///< Outside MLA, 0 means the head size.

  int num_key_value_heads = 0;  ///< Grouped only. 0: as many as query heads.
  int head_dim = 0;             ///< Ignored by MLA. 0: hidden_size / num_heads.
  int rotary_dim = 0;           ///< Grouped only: the first columns of a head. 0: all of them.
  bool shared_row = false;

  /// Shared row only. Each of this many groups of neighbouring heads is projected to `o_lora_rank`
  /// values, and then all of those to the output.
  int o_groups = 0;
  int o_lora_rank = 0;

  constexpr AttentionKind kind() const {
    if (shared_row) return AttentionKind::shared_row;
    return kv_lora_rank > 0 ? AttentionKind::mla : AttentionKind::grouped;
  }

  /// Heads in the cache.
  constexpr int num_kv_heads() const {
    if (kind() != AttentionKind::grouped) return 1;
    return num_key_value_heads > 0 ? num_key_value_heads : num_heads;
  }

  /// Width of one cached key. For MLA that is the latent and the rope key together.
  constexpr int head_size() const {
    if (kind() == AttentionKind::mla) return kv_lora_rank + qk_rope_head_dim;
    if (head_dim > 0) return head_dim;
    return num_heads > 0 ? hidden_size / num_heads : 0;
  }

  /// Width of one head's query, as the projections make it.
  constexpr int qk_head_dim() const {
    return kind() == AttentionKind::mla ? qk_nope_head_dim + qk_rope_head_dim : head_size();
  }

  /// Width of one head's output.
  constexpr int value_dim() const {
    if (kind() == AttentionKind::shared_row) return head_size();
    return kind() == AttentionKind::mla || v_head_dim > 0 ? v_head_dim : head_size();
  }

  /// Columns of a query that RoPE rotates, unless its layout is `none`.
  constexpr int rope_dim() const {
    if (kind() != AttentionKind::grouped) return qk_rope_head_dim;
    return rotary_dim > 0 ? rotary_dim : head_size();
  }

  constexpr bool operator==(const AttentionDims&) const = default;
};

}  // namespace latentkv
