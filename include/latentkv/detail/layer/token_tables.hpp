// What a layer derives from its tokens' positions: RoPE's cosines and sines, sliding windows and
// query scales.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "latentkv/attention/layer_args.hpp"
#include "latentkv/detail/layer/layer_ops.hpp"
#include "latentkv/detail/layer/workspace.hpp"
#include "latentkv/layer/rope_table.hpp"

namespace latentkv::detail {

/// The most heads that a learned query scale applies to; 0 if the module has none.
inline int scaled_heads(const AttentionFields& fields) {
  const std::optional<IndexerConfig>& indexer = fields.indexer;
  const bool scales_indexer = indexer && !indexer->shared && indexer->learned_query_scale;
  return std::max(fields.learned_query_scale ? fields.dims.num_heads : 0,
                  scales_indexer ? indexer->num_heads : 0);
}

/// Rotates each token by its own row of `cos_sin`. Nothing is rotated if `cos_sin` is 0 wide.
inline Rotation rotation_by(const Rows& cos_sin, RopeLayout layout, int first_column = 0) {
  if (layout == RopeLayout::none || cos_sin.width == 0) return {};
  return {.layout = layout,
          .cos_sin = cos_sin.input(),
          .table_rows = cos_sin.tokens,
          .width = cos_sin.width,
          .first_column = first_column};
}

inline const std::uint64_t* drafts_or_null(const LayerArgs& args) {
  return args.mask.drafts.empty() ? nullptr : args.mask.drafts.data();
}

/// All in f32. Rows that the module does not need are 0 wide.
struct TokenTables {
  Rows cos_sin;         ///< [tokens, 1, rotated columns]
  KeyRange* windows;    ///< [tokens]
  float* query_scales;  ///< [tokens]
  Rows log_positions;   ///< [tokens, 1, 1]: 1 + ln(position + 1), for a learned query scale.
  // For a shared row, as `cos_sin`.
  Rows inverse_cos_sin;
  Rows entry_cos_sin;  ///< For the first position of the entry that the token would complete.

  static TokenTables take(Arena& arena, const AttentionFields& fields, const RopeTable& rope,
                          int capacity, int tokens) {
    const auto rows = [&](int width) { return take_rows(arena, capacity, tokens, 1, width); };
    return {rows(rope.width()),
            arena.take<KeyRange>(capacity),
            arena.take<float>(capacity),
            rows(scaled_heads(fields) > 0 ? 1 : 0),
            rows(fields.dims.shared_row ? rope.width() : 0),
            rows(fields.compress_ratio > 0 ? rope.width() : 0)};
  }

  /// The tables that queries need, for `count` tokens from `first`.
  TokenTables token_range(int first, int count) const {
    TokenTables part = *this;
    part.cos_sin = cos_sin.token_range(first, count);
    part.query_scales += first;
    part.log_positions = log_positions.token_range(first, count);
    return part;
  }

  /// `batch` is that of `args`, without lengths if they have not been checked.
  Status fill(const LayerOps& ops, const AttentionFields& fields, const RopeAngles& angles,
              const Batch& batch, const LayerArgs& args) const {
    if (log_positions.width > 0) {
      // Llama 4's scale, with beta 1 and a context of one token, is 1 + ln(position + 1).
      TokenMetadataArgs setup;
      setup.tokens = log_positions.tokens;
      setup.batch = batch;
      setup.positions = args.positions;
      setup.angles.original_context = 1;
      setup.scaling_beta = 1;
      setup.query_scales = log_positions.floats();
      LATENTKV_TRY(ops.backend().prepare_token_metadata(setup, ops.stream()));
    }
    return ops.backend().prepare_token_metadata({.tokens = cos_sin.tokens,
                                                 .batch = batch,
                                                 .positions = args.positions,
                                                 .prompt_lengths = args.prompt_lengths,
                                                 .angles = angles,
                                                 .scaling_beta = fields.rope.llama_4_scaling_beta,
                                                 .sliding_window = fields.sliding_window,
                                                 .cos_sin = cos_sin.floats(),
                                                 .query_scales = query_scales,
                                                 .windows = windows,
                                                 .inverse_cos_sin = inverse_cos_sin.floats(),
                                                 .entry_cos_sin = entry_cos_sin.floats(),
                                                 .entry_offset = fields.compress_ratio - 1,
                                                 .drafts = drafts_or_null(args)},
                                                ops.stream());
  }

  /// The caller's mask, or the ranges of the module's sliding window.
  MaskData mask(const AttentionFields& fields, const LayerArgs& args) const {
    if (fields.sliding_window == 0) return args.mask;
    MaskData ranges{.ranges = {windows, static_cast<std::size_t>(cos_sin.tokens)}};
    ranges.drafts = args.mask.drafts;
    return ranges;
  }
};

}  // namespace latentkv::detail
