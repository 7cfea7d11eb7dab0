// The weight product that decodes each panel of weights once for many tokens.
#pragma once

#include <algorithm>
#include <cstddef>

#include "latentkv/detail/cpu/matmul_slice.hpp"
#include "latentkv/detail/cpu/prefetch.hpp"
#include "latentkv/detail/cpu/register_tile.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Either orientation, for many tokens: a panel of kChunk output columns is decoded to f32 with
/// those columns across the lanes, and the inputs are broadcast.
class PanelProduct {
 public:
  static void run(const ProductPart& part, bool transposed) {
    const int depth = transposed ? part.weights.rows : part.weights.cols;
    alignas(kCacheLineBytes) float panel[kDepth * kChunk];
    for (int token = 0; token < part.tokens; token += kTokens) {
      for (int first = part.begin; first < part.end; first += kColumns) {
        for (int inner = 0; inner < depth; inner += kDepth) {
          for (int column = first; column < std::min(first + kColumns, part.end);
               column += kChunk) {
            const Window window{inner, std::min(kDepth, depth - inner), column,
                                std::min(kChunk, part.end - column)};
            transposed ? decode_along(part, window, panel) : decode_across(part, window, panel);
            multiply(part, window, panel, token, std::min(token + kTokens, part.tokens));
          }
        }
      }
    }
  }

 private:
  // The panel stays in the first-level cache. The inputs [kTokens, kDepth] and the outputs
  // [kTokens, kColumns] stay in the second.
  static constexpr int kDepth = 4096 / kChunk;
  static constexpr int kTokens = 144;
  static constexpr int kColumns = 256;

  struct Window {
    int inner;
    int depth;
    int column;
    int columns;
  };

  /// Decodes `count` weights of a stored row. May write a chunk's worth beyond them.
  static void decode(const ProductPart& part, int row, int begin, int count, float* values) {
    with_elements(part.weights.dtype, [&](auto loader) {
      for (int col = begin; col < begin + count;) {
        const int end = part.run_end(col, begin + count);
        const F32 scale = splat(part.weights.scale_at(row, col) * loader.kUnit);
        for (const std::byte* codes = part.weights.at(row, col); col < end; col += kChunk) {
          store(values + (col - begin), loader.load(codes, end - col) * scale);
          codes += kChunk * loader.kBytes;
        }
        col = end;
      }
    });
  }

  /// The output columns run along the stored rows.
  static void decode_along(const ProductPart& part, const Window& window, float* panel) {
    float row[2 * kChunk] = {};
    for (std::ptrdiff_t inner = 0; inner < window.depth; ++inner) {
      decode(part, window.inner + static_cast<int>(inner), window.column, window.columns, row);
      store(panel + inner * kChunk, load_chunk(row));
    }
  }

  /// Each output column is a stored row.
  static void decode_across(const ProductPart& part, const Window& window, float* panel) {
    alignas(kCacheLineBytes) float rows[kLanes][kDepth + kChunk];
    for (int half = 0; half < kChunk; half += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = window.column + std::min(half + lane, window.columns - 1);
        decode(part, row, window.inner, window.depth, rows[lane]);
        store(rows[lane] + window.depth, splat(0.0F));
        if (row + kChunk < part.end) {
          prefetch_bytes(part.weights.at(row + kChunk, window.inner),
                         window.depth * dtype_bytes(part.weights.dtype));
        }
      }
      for (std::ptrdiff_t inner = 0; inner < window.depth; inner += kLanes) {
        F32 square[kLanes];
        LATENTKV_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          square[lane] = load(rows[lane] + inner);
        }
        transpose(square);
        LATENTKV_UNROLL
        for (int step = 0; step < kLanes; ++step) {
          store(panel + (inner + step) * kChunk + half, square[step]);
        }
      }
    }
  }

  static void multiply(const ProductPart& part, const Window& window, const float* panel,
                       int first_token, int end_token) {
    for (int token = first_token, tokens = 0; token < end_token; token += tokens) {
      tokens = next_group(end_token - token, kTileScalars);
      with_count<kTileScalars>(tokens, [&](auto count) {
        multiply_tile<decltype(count)::kValue>(part, window, panel, token);
      });
    }
  }

  template <int Tokens>
  [[gnu::noinline]] static void multiply_tile(const ProductPart& part, const Window& window,
                                              const float* panel, int first_token) {
    const float* const input = part.input + first_token * part.input_stride + window.inner;
    RegisterTile<float, Tokens, 2> tile;
    LATENTKV_UNROLL_SOME
    for (std::ptrdiff_t inner = 0; inner < window.depth; ++inner) {
      tile.add(input + inner, part.input_stride, panel + inner * kChunk, kLanes);
    }
    float* const output = part.output + first_token * part.output_stride + window.column;
    LATENTKV_UNROLL
    for (std::ptrdiff_t token = 0; token < Tokens; ++token) {
      add_floats(output + token * part.output_stride, window.columns,
                 {tile.sums[token][0], tile.sums[token][1]});
    }
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
