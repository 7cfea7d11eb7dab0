// Arguments of the operations that a back end runs only for the layers. Every array lies in the
// back end's memory, and every extent has been checked.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "latentkv/attention/operations.hpp"
#include "latentkv/attention/problem.hpp"
#include "latentkv/config/attention_fields.hpp"
#include "latentkv/detail/config/rope_angles.hpp"

namespace latentkv::detail {

/// Computes each token's cos/sin row, query scale and sliding window from its position and its
/// place in the batch.
struct TokenMetadataArgs {
  int tokens = 0;
  Batch batch;
  std::span<const std::int32_t> positions;       ///< [tokens]
  std::span<const std::int32_t> prompt_lengths;  ///< [sequences], or empty.
  RopeAngles angles;
  double scaling_beta = 0;  ///< The config's `llama_4_scaling_beta`.
  int sliding_window = 0;

  float* cos_sin = nullptr;       ///< [tokens, 2 * angles.pairs]
  float* query_scales = nullptr;  ///< [tokens], written unless `scaling_beta` is 0.
  KeyRange* windows = nullptr;    ///< [tokens], written unless `sliding_window` is 0.

  /// Optional, as `cos_sin`: the rotation back from the token's position.
  float* inverse_cos_sin = nullptr;
  /// Optional, as `cos_sin`, for position - `entry_offset`: the first position of the compressed
  /// entry that the token would complete.
  float* entry_cos_sin = nullptr;
  int entry_offset = 0;
  const std::uint64_t* drafts = nullptr;  ///< Optional, as `MaskData::drafts`.
};

/// On a device, a step has `tokens` rows whatever its offsets say. Padding clamps the offsets to
/// those rows, and zeroes the output rows that attention will not write.
struct PaddingArgs {
  std::span<const std::int32_t> query_offsets;
  std::int32_t* clamped_offsets = nullptr;  ///< Receives the offsets, clamped to [0, tokens].
  int tokens = 0;
  OutputView rows;  ///< Contiguous. A token outside the offsets gets zeros.
};

/// The arguments of `Backend::write_latents`.
struct LatentWrite {
  const CacheView* cache = nullptr;
  std::span<const std::int64_t> slots;
  LatentRows rows;
};

/// Operations that a GPU can run in one launch. One without tokens is absent. None reads what
/// another writes, except that the products may read the result of `input_norm`.
struct FusedOps {
  static constexpr int kMaxProducts = 3;

  std::span<const ProductArgs> products;
  /// A plain RMSNorm with f32 weights. If there is one product, and the norm reads all its input, a
  /// GPU may normalise the values as it loads them, and never store them.
  TransformArgs input_norm;
  TransformArgs transform;
  LatentWrite write;
  PaddingArgs padding;

  /// With f16 or bf16, the products may round their inputs and weights to it.
  DType compute_type = DType::f32;
  bool batch_invariant = false;
};

/// One iteration of MLA's expanded form on a device. The keys that the batch's queries may see are
/// numbered sequence after sequence, and the iteration takes a chunk of them. The results describe
/// a batch over that chunk, under a ranges mask and with a contiguous page table.
struct ChunkSetup {
  /// Two more sequences, which see nothing, hold the tokens before and after the batch's.
  static constexpr int kPaddingSequences = 2;

  Batch batch;
  CacheView cache;
  MaskKind mask = MaskKind::causal;  ///< Causal, none or ranges.
  const KeyRange* ranges = nullptr;
  int sliding_window = 0;  ///< Unless 0, no range starts before a window of this many keys.
  int tokens = 0;
  int max_kv_length = 0;
  /// The keys of all iterations. A sequence that ends beyond them sees nothing.
  std::int64_t total_keys = 0;
  std::int64_t first_key = 0;
  int keys = 0;

  std::int64_t* slots = nullptr;          ///< [keys]: where each is cached, or -1.
  std::int32_t* query_offsets = nullptr;  ///< [sequences + kPaddingSequences + 1]
  std::int32_t* kv_lengths = nullptr;     ///< [sequences + kPaddingSequences]
  std::int32_t* first_slots = nullptr;    ///< [sequences + kPaddingSequences]
  KeyRange* chunk_ranges = nullptr;       ///< [tokens]
};

/// Follows the last iteration. A device cannot return an error, so a sequence that ends beyond
/// `setup.total_keys` gets NaN, which no engine mistakes for a result.
struct ChunkOverflow {
  ChunkSetup setup;   ///< Of any iteration. Its result arrays are not used.
  OutputView output;  ///< [tokens, heads, width]
  OutputView lse;     ///< [tokens, heads, 1], or null.
  int heads = 0;
  int width = 0;
};

/// The sizes of an indexer's top-k selection. A *candidate* is one key, or one complete pool of
/// keys.
struct TopKShape {
  int heads = 0;
  int head_dim = 0;
  int pool = 1;                  ///< Keys per candidate.
  bool has_pool_logits = false;  ///< Whether a cached key is followed by its pooling logits.
  bool selects_tail = false;
  int top_candidates = 0;  ///< Candidates that a query selects.
  int width = 0;           ///< The maximum slots that one query selects.
  int max_query_tokens = 0;
  int max_kv_length = 0;
  int first_candidates = 0;   ///< This many at the start score +infinity,
  int recent_candidates = 0;  ///< as do this many at the end of those that a query sees.
  int tokens_per_key = 1;     ///< Above 1 where the cache holds one key for each compressed entry.

  /// For an indexer over compressed entries, whose pools were formed before they were cached.
  static TopKShape over_entries(const IndexerConfig& indexer, const PlanOptions& options) {
    const int ratio = indexer.pool_size;
    TopKShape shape = of(indexer, options);
    shape.pool = 1;
    shape.has_pool_logits = false;
    shape.top_candidates = std::max(shape.top_candidates, 1);
    shape.width = shape.top_candidates;
    shape.tokens_per_key = ratio;
    return shape;
  }

  static TopKShape of(const IndexerConfig& indexer, const PlanOptions& options) {
    const auto within_context = [&](int keys) { return std::min(keys, options.max_kv_length); };
    const int pool = std::max(indexer.pool_size, 1);
    return {.heads = indexer.num_heads,
            .head_dim = indexer.head_dim,
            .pool = pool,
            .has_pool_logits = indexer.pool_size > 0,
            .selects_tail = indexer.always_select_tail,
            .top_candidates = within_context(indexer.top_k) / pool,
            .width = within_context(indexer.top_k + (indexer.always_select_tail ? pool - 1 : 0)),
            .max_query_tokens = options.max_query_tokens,
            .max_kv_length = options.max_kv_length,
            .first_candidates = indexer.first_tokens,
            .recent_candidates = indexer.recent_tokens};
  }

  /// Whether a query that sees `visible` candidates selects `candidate` whatever its score.
  constexpr bool is_forced(int candidate, int visible) const {
    return candidate < first_candidates || candidate >= visible - recent_candidates;
  }

  /// The number of values in one cached row.
  constexpr int row_width() const { return head_dim * (has_pool_logits ? 2 : 1); }
};

/// A candidate's score for a query is the sum over heads of weight * max(q . k, 0). The models also
/// scale by (heads * head_dim)^-1/2, which is left out as it changes no ranking.
struct TopKArgs {
  TopKShape shape;
  CacheView keys;
  Batch batch;
  int tokens = 0;
  const float* queries = nullptr;       ///< [tokens, heads, head_dim]
  const float* head_weights = nullptr;  ///< [tokens, heads]
  const float* pool_bias = nullptr;     ///< [pool, head_dim], added to the logits.
  /// [tokens, width]: the slots of the top-k candidates and of the unfinished pool, in order of
  /// position, padded with -1.
  std::int32_t* selection = nullptr;
  /// Optional, as `MaskData::drafts`. Only where a candidate is one token.
  const std::uint64_t* drafts = nullptr;
  /// With f16 or bf16, a GPU may round queries and keys to it.
  DType compute_type = DType::f32;
};

/// For each token, lists the slots of its last visible rows. There is one row per `tokens_per_row`
/// tokens, visible from the last of those tokens on.
struct WindowIndicesArgs {
  Batch batch;
  CacheView cache;
  int tokens = 0;
  int tokens_per_row = 1;
  int width = 0;
  std::int32_t* slots =
      nullptr;  ///< Optional, [tokens, width], oldest first; unset beyond the length.
  std::int32_t* lengths = nullptr;  ///< [tokens]
};

/// One compressor's columns of a state row, which holds its values and then their gate logits.
/// With overlap each of these has two halves: for the next entry, and for the token's own.
struct CompressorColumns {
  int first = 0;
  int width = 0;                         ///< Of an entry; 0 for a compressor that does not exist.
  const float* position_bias = nullptr;  ///< [ratio, 1 or 2 times width], added to the logits.
  /// [tokens, width]: the entry that each token completes, not yet normalised; else zeros.
  float* pooled = nullptr;
};

/// Pools the entries that a step completes, from its own tokens and the cached state of earlier
/// ones. It writes to neither cache.
struct CompressArgs {
  Batch batch;  ///< With the entries' page table.
  CacheView entries;
  PageTableView state_table;
  CacheView state;  ///< In f32.
  int tokens = 0;
  int ratio = 0;
  bool overlaps = false;
  const float* new_state = nullptr;  ///< [tokens, the state's width]
  CompressorColumns compressors[2];  ///< The attention's and the indexer's.

  std::int64_t* entry_slots = nullptr;  ///< [tokens]: -1 unless the token completes an entry.
  std::int64_t* state_slots = nullptr;  ///< [tokens]: -1 if its page is not in the table.
};

}  // namespace latentkv::detail
