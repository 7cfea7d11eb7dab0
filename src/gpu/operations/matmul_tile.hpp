// How a weight product is cut into tiles of tokens and output columns, one for a block at a time.
#pragma once

#include <cstdint>

#include "gpu/primitives.hpp"
#include "latentkv/attention/operations.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv::detail::gpu {

/// A thread loads this many neighbouring values at once.
inline constexpr int kRunValues = 8;

template <int Tokens, int Columns>
struct ProductTile {
  WeightView weights;  ///< The head's.
  int head;
  int first_token;
  int tokens;
  int first_column;

  static constexpr std::int64_t count(const ProductArgs& args) {
    return std::int64_t{ceil_div(args.tokens, Tokens)} * ceil_div(args.output_width(), Columns) *
           args.heads;
  }

  /// Tiles that share their weights are neighbours, so that they meet in the chip's cache.
  static constexpr ProductTile at(const ProductArgs& args, std::int64_t index) {
    const int token_tiles = ceil_div(args.tokens, Tokens);
    const int column_tiles = ceil_div(args.output_width(), Columns);
    const auto first_token = static_cast<int>(index % token_tiles) * Tokens;
    const auto first_column = static_cast<int>(index / token_tiles % column_tiles) * Columns;
    const auto head = static_cast<int>(index / token_tiles / column_tiles);
    return {args.weights.row_window(head * args.head_row_step, args.weights.rows), head,
            first_token, least(Tokens, args.tokens - first_token), first_column};
  }

  /// Adds the bias to the sum of the tile's [token, column] and writes it, if the output has it.
  template <class Gpu>
  LATENTKV_DEVICE void finish(const ProductArgs& args, int token, int column, float sum) const {
    const int width = args.output_width();
    if (token >= tokens || column >= width - first_column) return;
    column += first_column;
    if (!args.bias.empty()) sum += args.bias.data()[std::int64_t{head} * width + column];
    store_float<Gpu>(args.output.dtype, args.output.at(first_token + token, head), column, sum);
  }
};

}  // namespace latentkv::detail::gpu
