// Weight products that read the weights straight into registers. They sum in an order that depends
// on the weights alone.
#pragma once

#include <algorithm>
#include <cstddef>

#include "latentkv/detail/cpu/matmul_slice.hpp"
#include "latentkv/detail/cpu/prefetch.hpp"
#include "latentkv/detail/cpu/register_tile.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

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

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
