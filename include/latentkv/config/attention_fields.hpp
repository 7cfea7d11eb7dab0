// One attention module in plain fields. Model families differ only in these independent options.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "latentkv/config/attention_dims.hpp"
#include "latentkv/config/norm_kind.hpp"
#include "latentkv/config/rope.hpp"

namespace latentkv {

/// The source of the sigmoid gate that multiplies the heads' outputs before `o_proj`.
enum class OutputGate {
  none,
  per_value,  ///< A projection of the module's input to [num_heads * v_head_dim].
  per_head,   ///< A projection of the module's input to [num_heads].
  /// `q_b_proj` reads [normalised | raw] query latent and emits [nope | rope | gate] for each head.
  from_query,
};

/// DeepSeek's sparse attention: a small indexer with its own key cache picks the keys a query sees.
struct IndexerConfig {
  int num_heads = 0;
  int head_dim = 0;
  int top_k = 0;  ///< In tokens, also where keys are pooled.

  /// The indexer rotates `qk_rope_head_dim` of its columns, with the attention's cos and sin.
  RopeLayout rope_layout = RopeLayout::half_split;
  bool rope_last = false;  ///< Whether the last columns are rotated, not the first.

  NormKind key_norm = NormKind::layer;  ///< `layer` has a weight and a bias, `rms` a weight.
  double key_norm_eps = 1e-6;

  /// 0: tokens are scored one by one. Otherwise gated pools of this many keys are scored, and the
  /// best top_k / pool_size complete pools are selected.
  int pool_size = 0;
  bool always_select_tail = true;  ///< With pools: whether a query also sees its unfinished pool.

  /// The module has no indexer weights or keys: it reuses the last selection made before it.
  bool shared = false;

  /// `wq_b` reads a LayerNorm of the module's input, with `key_norm_eps`, and not the query latent.
  bool queries_from_input = false;
  /// As `AttentionFields::learned_query_scale`, with the indexer's own s and b.
  bool learned_query_scale = false;
  /// A query always selects this many of the first tokens, and of the latest, itself included. They
  /// count towards `top_k`.
  int first_tokens = 0;
  int recent_tokens = 0;

  /// DeepSeek-V4.1: a key is a projection of its compressed entry, and is cached with it.
  bool keys_from_entries = false;
  /// DeepSeek-V4.1: an indexer that `selects_blocks` also picks the best `candidate_blocks` blocks
  /// of `candidate_block_size` entries. Later ones with these sizes score only those blocks.
  int candidate_blocks = 0;
  int candidate_block_size = 0;
  bool selects_blocks = false;

  bool operator==(const IndexerConfig&) const = default;
};

/// How `compress_ratio` tokens are pooled into one entry. Each column has its own softmax over the
/// tokens' gate logits.
struct CompressorConfig {
  /// An entry also pools the tokens of the entry before, through a second set of columns.
  bool overlaps = false;
  bool has_gate = true;           ///< Without one, an entry stands for a single token.
  bool has_position_bias = true;  ///< Added to the logits, by the token's place in its entry.
  /// The module has no compressor, and reads the entries of the module this many places earlier.
  int source_distance = 0;

  bool operator==(const CompressorConfig&) const = default;
};

struct AttentionFields {
  AttentionDims dims;
  RopeConfig rope;
  /// Absent: qk_head_dim^-1/2, for MLA times `rope.softmax_factor()`.
  std::optional<double> softmax_scale;

  bool input_bias = false;   ///< MLA: `q_a_proj`, `kv_a_proj_with_mqa`. Grouped: q, k and v.
  bool output_bias = false;  ///< `o_proj`.

  double latent_norm_eps = 1e-6;  ///< For the RMSNorms on the query latent and the KV latent.
  double query_scale = 1;         ///< Multiplies the whole query, after `q_b_proj`.
  double latent_scale = 1;        ///< Multiplies the normalised KV latent, and not the rope key.

  OutputGate output_gate = OutputGate::none;
  bool sinks = false;  ///< One learned logit for each head joins the softmax denominator.
  /// A query sees this many tokens at most, itself included. 0: all before it.
  int sliding_window = 0;
  std::optional<IndexerConfig> indexer;

  /// Shared row only: besides the window, one compressed row is cached for this many tokens. 0: no
  /// compressed rows.
  int compress_ratio = 0;
  /// The module reads an earlier module's cache and has none of its own.
  bool shares_cache = false;

  /// Features of the model's attention that no field above expresses, each as readable text. Code
  /// that computes the module must refuse it unless this is empty.
  std::vector<std::string> undescribed;
  /// If not empty, the reason why the size of the module's cache cannot be derived.
  std::string unknown_cache_size;

  /// With `shares_cache`: the rows are those of the module this many places earlier in
  /// `ModelArchConfig::attentions`. 0: the config does not say which module's.
  int cache_source_distance = 0;
  /// MLA only: the rope key gets an RMSNorm, with `latent_norm_eps`, before it is rotated.
  bool rope_key_norm = false;
  /// MLA only: at position p, head h's whole query is multiplied by s[h] * ln(p + 1) + b[h].
  bool learned_query_scale = false;
  /// The width of the module's input. 0: `dims.hidden_size`, which the output always has.
  int input_size = 0;

  CompressorConfig compressor;  ///< Read if `compress_ratio` is positive.
  /// Shared row only: each head's query gets an RMSNorm without a weight, before it is rotated.
  bool query_head_norm = true;

  int input_width() const { return input_size > 0 ? input_size : dims.hidden_size; }

  bool operator==(const AttentionFields&) const = default;
};

}  // namespace latentkv
