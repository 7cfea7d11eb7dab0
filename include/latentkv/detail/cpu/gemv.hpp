// Weight matmuls for few tokens, which load the weights straight into registers. The order of
// accumulation depends only on the weights, so results are batch-invariant.
#pragma once

#include <algorithm>
#include <cstddef>

#include "latentkv/detail/core/math.hpp"
#include "latentkv/detail/cpu/matmul_slice.hpp"
#include "latentkv/detail/cpu/prefetch.hpp"
#include "latentkv/detail/cpu/register_tile.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// output[token, row] += weights[row, :] * input[token, :], with the columns across the lanes. A
/// register tile takes one row from each quarter of the slice, so that memory is read in four long
/// ascending streams.
template <class Loader>
class Gemv {
 public:
  static void run(const MatmulSlice& slice) {
    // The inputs of this many tokens stay in L2 while the weights stream past.
    constexpr int kTokensPerPass = 4 * kTokens;
    for (int first = 0; first < slice.tokens; first += kTokensPerPass) {
      const int end = std::min(first + kTokensPerPass, slice.tokens);
      for (int row = slice.begin; row < slice.begin + stream_rows(slice); ++row) {
        for (int token = first; token < end; token += kTokens) {
          dispatch_count<kTokens>(
              end - token, [&](auto count) { tile<decltype(count)::kValue>(slice, row, token); });
        }
      }
    }
  }

 private:
  static constexpr int kRows = 4;
  static constexpr int kTokens = kRegisters / 8;

  static int stream_rows(const MatmulSlice& slice) {
    return ceil_div(slice.end - slice.begin, kRows);
  }

  template <int Tokens>
  using Accumulators = RegisterTile<float, kRows, Tokens>;

  template <int Tokens>
  LATENTKV_INLINE static void accumulate_vec_pair(const std::byte* const (&rows)[kRows],
                                                  const float* input, std::ptrdiff_t input_stride,
                                                  std::ptrdiff_t col, int count,
                                                  Accumulators<Tokens>& tile) {
    LATENTKV_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const VecPair weights = Loader::load(rows[row] + col * Loader::kBytes, count);
      LATENTKV_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const VecPair values = load_floats(input + token * input_stride + col, count);
        F32& acc = tile.acc[row][token];
        acc = multiply_add(weights.high, values.high, multiply_add(weights.low, values.low, acc));
      }
    }
  }

  template <int Tokens>
  [[gnu::noinline]] static void tile(const MatmulSlice& slice, int first_row, int first_token) {
    const WeightView& weights = slice.weights;
    const int row_step = stream_rows(slice);
    int row_indices[kRows];  // Rows beyond the end are clamped to the last.
    const std::byte* rows[kRows];
    for (int row = 0; row < kRows; ++row) {
      row_indices[row] = std::min(first_row + row * row_step, slice.end - 1);
      rows[row] = weights.at(row_indices[row], 0);
    }
    // Where rows have gaps between them, the next row's columns are what comes next.
    const std::ptrdiff_t prefetch_offset = weights.row_stride == weights.cols
                                               ? kStreamPrefetchBytes
                                               : weights.row_stride * Loader::kBytes;
    const float* const input = slice.input + first_token * slice.input_stride;

    Accumulators<Tokens> output_tile;
    for (int col = 0; col < weights.cols;) {
      const int first_col = col;
      const int end = slice.scale_block_end(col, weights.cols);
      Accumulators<Tokens> block_tile;
      for (; col + kVecPairLanes <= end; col += kVecPairLanes) {
        LATENTKV_UNROLL
        for (const std::byte* const row : rows) {
          prefetch_ahead(row + col * Loader::kBytes, prefetch_offset);
        }
        accumulate_vec_pair<Tokens>(rows, input, slice.input_stride, col, kVecPairLanes,
                                    block_tile);
      }
      if (col < end) {
        accumulate_vec_pair<Tokens>(rows, input, slice.input_stride, col, end - col, block_tile);
      }
      col = end;
      LATENTKV_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const F32 scale = splat(weights.scale_at(row_indices[row], first_col));
        LATENTKV_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          output_tile.acc[row][token] =
              multiply_add(block_tile.acc[row][token], scale, output_tile.acc[row][token]);
        }
      }
    }
    for (int row = 0; row < kRows && first_row + row * row_step < slice.end; ++row) {
      for (int token = 0; token < Tokens; ++token) {
        slice.output[(first_token + token) * slice.output_stride + row_indices[row]] +=
            reduce_add(output_tile.acc[row][token]) * Loader::kLoadScale;
      }
    }
  }
};

/// output[token, :] += input[token, row] * weights[row, :], a few rows at a time.
template <class Loader>
class TransposedGemv {
 public:
  static void run(const MatmulSlice& slice) {
    for (int token = 0; token < slice.tokens; ++token) {
      for (int row = 0; row < slice.weights.rows; row += kRows) {
        for (int col = slice.begin; col < slice.end; col = slice.scale_block_end(col, slice.end)) {
          accumulate_rows(slice, token, row, col, slice.scale_block_end(col, slice.end));
        }
      }
    }
  }

 private:
  static constexpr int kRows = 4;

  static void accumulate_rows(const MatmulSlice& slice, int token, int first_row, int begin,
                              int end) {
    const WeightView& weights = slice.weights;
    const std::byte* rows[kRows];
    F32 factors[kRows];
    LATENTKV_UNROLL
    for (int index = 0; index < kRows; ++index) {
      const int row = std::min(first_row + index, weights.rows - 1);
      const float value =
          first_row + index == row ? slice.input[token * slice.input_stride + row] : 0;
      rows[index] = weights.at(row, 0);
      factors[index] = splat(value * (weights.scale_at(row, begin) * Loader::kLoadScale));
    }
    const std::ptrdiff_t prefetch_offset =
        first_row + 2 * kRows <= weights.rows ? kRows * weights.row_stride : 0;
    float* const output = slice.output + token * slice.output_stride;
    for (int col = begin; col < end; col += kVecPairLanes) {
      VecPair acc{splat(0.0F), splat(0.0F)};
      LATENTKV_UNROLL
      for (int index = 0; index < kRows; ++index) {
        prefetch_line(rows[index] + (prefetch_offset + col) * Loader::kBytes);
        acc = multiply_add(Loader::load(rows[index] + col * Loader::kBytes, end - col),
                           factors[index], acc);
      }
      add_floats(output + col, end - col, acc);
    }
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
