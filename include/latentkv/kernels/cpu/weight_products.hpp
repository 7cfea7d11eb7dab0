// Products with weights in their stored type. Few tokens wait on memory, and read the weights
// straight into registers. Many tokens wait on arithmetic, and decode each panel of weights once.
//
// The direct forms sum in an order that depends on the weights alone, so batch-invariant products
// use them for any number of tokens.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "latentkv/attention/operations.hpp"
#include "latentkv/kernels/cpu/prefetch.hpp"
#include "latentkv/kernels/cpu/register_tile.hpp"
#include "latentkv/kernels/cpu/rows.hpp"
#include "latentkv/kernels/host_backend.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Output columns [begin, end) of one head, for all tokens. The outputs already hold the bias.
struct ProductPart {
  WeightView weights;
  const float* input;
  std::ptrdiff_t input_stride;
  float* output;
  std::ptrdiff_t output_stride;
  int tokens;
  int begin;
  int end;

  /// Where the run of columns from `col` that share their scales ends, at `limit` at the latest.
  int run_end(int col, int limit) const {
    if (weights.scales == nullptr) return limit;
    const int left = weights.block_cols - (weights.first_col + col) % weights.block_cols;
    return col + std::min(left, limit - col);
  }
};

LATENTKV_INLINE Chunk load_floats(const float* values, int count) {
  return Elements<DType::f32>::load(reinterpret_cast<const std::byte*>(values), count);
}

/// Adds to the first `count` of `values`, or to a whole chunk if there are more.
LATENTKV_INLINE void add_floats(float* values, int count, const Chunk& addend) {
  const Chunk earlier = load_floats(values, count);
  RowWriter(values, DType::f32, count).take({earlier.low + addend.low, earlier.high + addend.high});
}

/// output[token, row] += weights[row, :] * input[token, :], with the columns across the lanes.
template <class Loader>
class RowDots {
 public:
  static void run(const ProductPart& part) {
    // So many tokens' inputs stay in the second-level cache while the weights stream past.
    constexpr int kTokensPerPass = 4 * kTokens;
    for (int first = 0; first < part.tokens; first += kTokensPerPass) {
      const int end = std::min(first + kTokensPerPass, part.tokens);
      for (int row = part.begin; row < part.end; row += kRows) {
        for (int token = first; token < end; token += kTokens) {
          with_count<kTokens>(end - token,
                              [&](auto count) { tile<decltype(count)::kValue>(part, row, token); });
        }
      }
    }
  }

 private:
  static constexpr int kRows = 4;
  static constexpr int kTokens = kRegisters / 8;

  template <int Tokens>
  using Sums = RegisterTile<float, kRows, Tokens>;

  template <int Tokens>
  LATENTKV_INLINE static void add_chunk(const std::byte* const (&rows)[kRows], const float* input,
                                        std::ptrdiff_t input_stride, std::ptrdiff_t col, int count,
                                        Sums<Tokens>& tile) {
    LATENTKV_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Chunk weights = Loader::load(rows[row] + col * Loader::kBytes, count);
      LATENTKV_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const Chunk values = load_floats(input + token * input_stride + col, count);
        F32& sum = tile.sums[row][token];
        sum = multiply_add(weights.high, values.high, multiply_add(weights.low, values.low, sum));
      }
    }
  }

  template <int Tokens>
  [[gnu::noinline]] static void tile(const ProductPart& part, int first_row, int first_token) {
    const WeightView& weights = part.weights;
    const int last_row = part.end - 1;  // Stands in for rows beyond the end.
    const std::byte* rows[kRows];
    for (int row = 0; row < kRows; ++row) {
      rows[row] = weights.at(std::min(first_row + row, last_row), 0);
    }
    const std::ptrdiff_t ahead = first_row + 2 * kRows <= part.end ? kRows * weights.row_stride : 0;
    const float* const input = part.input + first_token * part.input_stride;

    Sums<Tokens> totals;
    for (int col = 0; col < weights.cols;) {
      const int first_col = col;
      const int end = part.run_end(col, weights.cols);
      Sums<Tokens> run;
      for (; col + kChunk <= end; col += kChunk) {
        LATENTKV_UNROLL
        for (const std::byte* const row : rows) {
          prefetch_line(row + (ahead + col) * Loader::kBytes);
        }
        add_chunk<Tokens>(rows, input, part.input_stride, col, kChunk, run);
      }
      if (col < end) add_chunk<Tokens>(rows, input, part.input_stride, col, end - col, run);
      col = end;
      LATENTKV_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const F32 scale = splat(weights.scale_at(std::min(first_row + row, last_row), first_col));
        LATENTKV_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          totals.sums[row][token] =
              multiply_add(run.sums[row][token], scale, totals.sums[row][token]);
        }
      }
    }
    for (int row = 0; row < std::min(kRows, part.end - first_row); ++row) {
      for (int token = 0; token < Tokens; ++token) {
        part.output[(first_token + token) * part.output_stride + first_row + row] +=
            sum_of_lanes(totals.sums[row][token]) * Loader::kUnit;
      }
    }
  }
};

/// output[token, :] += input[token, row] * weights[row, :], a few rows at a time.
template <class Loader>
class ScaledRows {
 public:
  static void run(const ProductPart& part) {
    for (int token = 0; token < part.tokens; ++token) {
      for (int row = 0; row < part.weights.rows; row += kRows) {
        for (int col = part.begin; col < part.end; col = part.run_end(col, part.end)) {
          add_rows(part, token, row, col, part.run_end(col, part.end));
        }
      }
    }
  }

 private:
  static constexpr int kRows = 4;

  static void add_rows(const ProductPart& part, int token, int first_row, int begin, int end) {
    const WeightView& weights = part.weights;
    const std::byte* rows[kRows];
    F32 factors[kRows];
    LATENTKV_UNROLL
    for (int index = 0; index < kRows; ++index) {
      const int row = std::min(first_row + index, weights.rows - 1);
      const float value =
          first_row + index == row ? part.input[token * part.input_stride + row] : 0;
      rows[index] = weights.at(row, 0);
      factors[index] = splat(value * (weights.scale_at(row, begin) * Loader::kUnit));
    }
    const std::ptrdiff_t ahead =
        first_row + 2 * kRows <= weights.rows ? kRows * weights.row_stride : 0;
    float* const output = part.output + token * part.output_stride;
    for (int col = begin; col < end; col += kChunk) {
      Chunk sum{splat(0.0F), splat(0.0F)};
      LATENTKV_UNROLL
      for (int index = 0; index < kRows; ++index) {
        prefetch_line(rows[index] + (ahead + col) * Loader::kBytes);
        sum = multiply_add(Loader::load(rows[index] + col * Loader::kBytes, end - col),
                           factors[index], sum);
      }
      add_floats(output + col, end - col, sum);
    }
  }
};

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

inline void multiply_part(const ProductArgs& args, int head, int begin, int end) {
  const ProductPart part{
      .weights = args.weights.row_window(head * args.head_row_step, args.weights.rows),
      .input = static_cast<const float*>(args.input.at(0, head)),
      .input_stride = args.input.token_stride,
      .output = static_cast<float*>(args.output.at(0, head)),
      .output_stride = args.output.token_stride,
      .tokens = args.tokens,
      .begin = begin,
      .end = end};
  for (int token = 0; token < args.tokens; ++token) {
    float* const output = part.output + token * part.output_stride + begin;
    if (args.bias.empty()) {
      std::fill_n(output, end - begin, 0.0F);
    } else {
      std::copy_n(&args.bias[std::int64_t{head} * args.output_width() + begin], end - begin,
                  output);
    }
  }

  // From this many tokens on, decoding a panel pays.
  constexpr int kPanelTokens = 12;
  if (args.tokens >= kPanelTokens && !args.batch_invariant) {
    return PanelProduct::run(part, args.transposed);
  }
  with_elements(args.weights.dtype, [&](auto loader) {
    args.transposed ? ScaledRows<decltype(loader)>::run(part)
                    : RowDots<decltype(loader)>::run(part);
  });
}

/// Workers share the output columns of all heads, in whole chunks.
inline void multiply_worker_share(const ProductArgs& args, int worker, int workers) {
  const int width = args.output_width();
  const std::int64_t chunks = ceil_div(width, kChunk);
  const Share share = Share::of(args.heads * chunks, worker, workers);
  for (std::int64_t chunk = share.begin; chunk < share.end;) {
    const std::int64_t head = chunk / chunks;
    const std::int64_t end = std::min(share.end, (head + 1) * chunks);
    const std::int64_t end_column = std::min<std::int64_t>((end - head * chunks) * kChunk, width);
    multiply_part(args, static_cast<int>(head), static_cast<int>(chunk % chunks * kChunk),
                  static_cast<int>(end_column));
    chunk = end;
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
