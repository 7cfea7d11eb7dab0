// Arguments of the operations around attention: state merge, cache access, row transforms and
// weight matmuls. Every view is f32, f16 or bf16 unless it says otherwise.
#pragma once

#include <cstdint>
#include <span>

#include "latentkv/config/norm_kind.hpp"
#include "latentkv/config/rope.hpp"
#include "latentkv/core/views.hpp"

namespace latentkv {

/// The result of attention over a subset of the keys.
struct AttentionState {
  InputView output;  ///< [tokens, heads, width]
  /// f32 [tokens, heads, 1], natural log. A row with an infinite value is empty (this library
  /// writes -infinity, FlashMLA +infinity), and its output is not read.
  InputView lse;
};

/// Merging states equals attending to the union of their keys. `output` and `lse` may alias those
/// of one state exactly. A GPU merges more than 48 states in several passes, and keeps the partial
/// result in `output` and `lse`.
struct MergeArgs {
  std::span<const AttentionState> states;  ///< The list itself is in host memory.
  OutputView output;                       ///< [tokens, heads, width]
  OutputView lse;                ///< Optional, f32 [tokens, heads, 1]. Never includes a sink.
  std::span<const float> sinks;  ///< Optional, [heads].
  int tokens = 0;
  int heads = 0;
  int width = 0;
};

/// Tokens outside the cache, in f32, f16 or bf16. A part that the layout lacks is not touched.
template <class View>
struct TokenRows {
  View key;    ///< [tokens, kv_heads, key_dim]; for MLA, the normalised latent.
  View rope;   ///< [tokens, 1, rope_dim], rotated.
  View value;  ///< [tokens, kv_heads, stored_value_dim]
};

struct RowNorm {
  NormKind kind = NormKind::none;
  InputView weight;  ///< [width]. Its strides are not read.
  InputView bias;    ///< Optional, [width]. Its strides are not read.
  float epsilon = 0;
};

/// Rotary position embedding, from the caller's table.
struct Rotation {
  RopeLayout layout = RopeLayout::none;
  /// [table_rows, 1, width]: each pair's cosine, then each pair's sine. `RopeTable::fill` writes
  /// one row.
  InputView cos_sin;
  int table_rows = 0;
  /// [tokens]: each token's row of the table. If empty, token t takes row t.
  std::span<const std::int32_t> positions;
  /// Columns [first_column, first_column + width) are rotated, and the others pass through.
  int width = 0;
  int first_column = 0;
  /// With the interleaved layout, writes pair i to columns i and i + width / 2, as transformers
  /// does for DeepSeek. Otherwise a pair stays in its columns. Queries and keys need the same
  /// order. `transform_rows` cannot do it in place.
  bool deinterleave = false;
};

/// Each row is normalised, rotated, scaled and gated, in that order. A step left at its default is
/// skipped, and the result is rounded once.
struct TransformArgs {
  InputView input;    ///< [tokens, heads, width]
  OutputView output;  ///< [tokens, heads, width]. Aliases `input` exactly, or does not overlap it.
  int tokens = 0;
  int heads = 1;
  int width = 0;
  RowNorm norm;
  Rotation rotation;
  float scale = 1;
  std::span<const float> token_scales;  ///< Optional, [tokens]: multiplies `scale`.
  /// Optional, [tokens, heads, width]: logits, whose sigmoid multiplies the row. Must not overlap
  /// `output`.
  InputView gate;
  bool gate_per_head = false;  ///< Whether `gate` is [tokens, heads, 1] instead.
};

/// MLA's new tokens as `kv_a_proj_with_mqa` outputs them, and the transforms to apply before they
/// are cached.
struct LatentRows {
  InputView latent;   ///< [tokens, 1, kv_lora_rank]
  InputView rope;     ///< [tokens, 1, rope_dim]. Unused at rope width 0.
  RowNorm norm;       ///< Applied to the latent.
  Rotation rotation;  ///< Applied to the rope key.
  float scale = 1;    ///< Multiplies the normalised latent.
};

/// For each token and head: output = weights * input + bias, or with the weights transposed.
struct ProductArgs {
  /// Head 0's matrix. Head h's starts `h * head_row_step` rows further down the stored matrix, so
  /// the absorbed matrices are submatrices of `kv_b_proj` and never copies.
  WeightView weights;
  InputView input;    ///< [tokens, heads, cols]; transposed, [tokens, heads, rows].
  OutputView output;  ///< [tokens, heads, rows]; transposed, [tokens, heads, cols].
  int tokens = 0;
  int heads = 1;
  int head_row_step = 0;
  bool transposed = false;
  std::span<const float> bias;  ///< Optional, [heads, output width].
  /// Makes a token's output bits independent of the other tokens and of the thread count.
  bool batch_invariant = false;

  constexpr int input_width() const { return transposed ? weights.rows : weights.cols; }
  constexpr int output_width() const { return transposed ? weights.cols : weights.rows; }
};

}  // namespace latentkv
