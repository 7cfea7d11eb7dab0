// How a matmul is cut into tiles of tokens and output columns. A block computes one at a time.
#pragma once

#include <cstdint>

#include "gpu/primitives.hpp"
#include "latentkv/attention/operations.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv::detail::gpu {

template <int Tokens, int Columns>
struct MatmulTile {
  int head;
  int first_token;
  int tokens;
  int first_column;

  static constexpr std::int64_t count(const ProductArgs& args) {
    return std::int64_t{ceil_div(args.tokens, Tokens)} * ceil_div(args.output_width(), Columns) *
           args.heads;
  }

  /// Tiles that share weights get neighbouring indices, so that the weights hit in L2.
  static constexpr MatmulTile at(const ProductArgs& args, std::int64_t index) {
    const int token_tiles = ceil_div(args.tokens, Tokens);
    const int column_tiles = ceil_div(args.output_width(), Columns);
    const auto first_token = static_cast<int>(index % token_tiles) * Tokens;
    const auto first_column = static_cast<int>(index / token_tiles % column_tiles) * Columns;
    const auto head = static_cast<int>(index / token_tiles / column_tiles);
    return {head, first_token, min(Tokens, args.tokens - first_token), first_column};
  }

  /// The weights of `head`.
  constexpr WeightView weights(const ProductArgs& args) const {
    return args.weights.row_window(head * args.head_row_step, args.weights.rows);
  }

  /// Adds the bias and stores the tile's [token, column], unless that lies outside the output.
  template <class Gpu>
  LATENTKV_DEVICE void epilogue(const ProductArgs& args, int token, int column, float sum) const {
    const int width = args.output_width();
    if (token >= tokens || column >= width - first_column) return;
    column += first_column;
    if (!args.bias.empty()) sum += args.bias.data()[std::int64_t{head} * width + column];
    store_float<Gpu>(args.output.dtype, args.output.at(first_token + token, head), column, sum);
  }
};

}  // namespace latentkv::detail::gpu
