// Arguments of the operations around attention: state merge, cache access and weight products.
#pragma once

#include <cstdint>
#include <span>

#include "latentkv/core/views.hpp"

namespace latentkv {

/// What attention over some of the keys returned.
struct AttentionState {
  InputView output;  ///< [tokens, heads, width]
  /// f32 [tokens, heads, 1], natural log. A row with an infinite value is empty (this library says
  /// -infinity, FlashMLA +infinity), and its output is not read.
  InputView lse;
};

/// Merging states equals attending to the union of their keys. `output` and `lse` may be the very
/// views of one of the states.
struct MergeArgs {
  std::span<const AttentionState> states;
  OutputView output;             ///< [tokens, heads, width]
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
  View value;  ///< [tokens, kv_heads, value_dim]
};

/// For each token and head: output = weights * input + bias, or with the weights transposed.
struct ProductArgs {
  /// Head 0's matrix. Head h's starts `h * head_row_step` rows further down the stored matrix, so
  /// the absorbed matrices are windows of `kv_b_proj` and never copies.
  WeightView weights;
  InputView input;    ///< f32 [tokens, heads, cols]; transposed, [tokens, heads, rows].
  OutputView output;  ///< f32 [tokens, heads, rows]; transposed, [tokens, heads, cols].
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
