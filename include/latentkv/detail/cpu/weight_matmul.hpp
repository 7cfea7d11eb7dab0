// Matmuls with weights in their stored type: the partition among workers, and the choice of kernel.
// Calls with few tokens are memory-bound and use a GEMV, as do batch-invariant calls. Calls with
// many tokens are compute-bound and use the packed GEMM.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "latentkv/attention/operations.hpp"
#include "latentkv/detail/cpu/cache_formats.hpp"
#include "latentkv/detail/cpu/gemv.hpp"
#include "latentkv/detail/cpu/packed_gemm.hpp"
#include "latentkv/detail/kernels/host_backend.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Sets the slice's outputs to `bias` [output width], or to zeros if that is null.
inline void init_output(const MatmulSlice& slice, const float* bias) {
  for (int token = 0; token < slice.tokens; ++token) {
    float* const output = slice.output + token * slice.output_stride + slice.begin;
    if (bias == nullptr) {
      std::fill_n(output, slice.end - slice.begin, 0.0F);
    } else {
      std::copy_n(bias + slice.begin, slice.end - slice.begin, output);
    }
  }
}

inline void accumulate_matmul(const MatmulSlice& slice, const ProductArgs& args) {
  // Packing a panel pays off from this many tokens on.
  constexpr int kPanelTokens = 12;
  if (slice.tokens >= kPanelTokens && !args.batch_invariant) {
    return PackedGemm::run(slice, args.transposed);
  }
  with_element_loader(args.weights.dtype, [&](auto loader) {
    args.transposed ? TransposedGemv<decltype(loader)>::run(slice)
                    : Gemv<decltype(loader)>::run(slice);
  });
}

inline const float* bias_of(const ProductArgs& args, int head, int column = 0) {
  if (args.bias.empty()) return nullptr;
  return &args.bias[std::int64_t{head} * args.output_width() + column];
}

/// A matmul with 16-bit activations, a tile at a time through f32 buffers on the stack.
class StagedMatmul {
 public:
  static void run(const ProductArgs& args, int head, int begin, int end) {
    for (int token = 0; token < args.tokens; token += kTokens) {
      for (int column = begin; column < end; column += kColumns) {
        tile(args, head, token, column, std::min(kColumns, end - column));
      }
    }
  }

 private:
  static constexpr int kTokens = 16;
  static constexpr int kColumns = 128;
  static constexpr int kDepth = 512;

  [[gnu::noinline]] static void tile(const ProductArgs& args, int head, int first_token,
                                     int first_column, int columns) {
    alignas(kCacheLineBytes) float inputs[kTokens][kDepth];
    alignas(kCacheLineBytes) float acc[kTokens][kColumns] = {};
    const int tokens = std::min(kTokens, args.tokens - first_token);
    const WeightView weights =
        args.weights.row_window(head * args.head_row_step, args.weights.rows);
    MatmulSlice slice{weights, inputs[0], kDepth, acc[0], kColumns, tokens, 0, columns};
    init_output(slice, bias_of(args, head, first_column));

    for (int inner = 0; inner < args.input_width(); inner += kDepth) {
      const int depth = std::min(kDepth, args.input_width() - inner);
      for (int token = 0; token < tokens; ++token) {
        const void* const row = args.input.at(first_token + token, head, inner);
        dequantise_vec_pairs(array_row(row, args.input.dtype, depth), inputs[token], kVecPairLanes);
      }
      slice.weights = args.transposed
                          ? weights.row_window(inner, depth).col_window(first_column, columns)
                          : weights.row_window(first_column, columns).col_window(inner, depth);
      accumulate_matmul(slice, args);
    }

    for (int token = 0; token < tokens; ++token) {
      RowWriter writer(args.output.at(first_token + token, head, first_column), args.output.dtype,
                       columns);
      for (int column = 0; column < columns; column += kVecPairLanes) {
        writer.write(load_vec_pair(acc[token] + column));
      }
    }
  }
};

inline void matmul_columns(const ProductArgs& args, int head, int begin, int end) {
  if (args.input.dtype != DType::f32 || args.output.dtype != DType::f32) {
    return StagedMatmul::run(args, head, begin, end);
  }
  const MatmulSlice slice{
      .weights = args.weights.row_window(head * args.head_row_step, args.weights.rows),
      .input = static_cast<const float*>(args.input.at(0, head)),
      .input_stride = args.input.token_stride,
      .output = static_cast<float*>(args.output.at(0, head)),
      .output_stride = args.output.token_stride,
      .tokens = args.tokens,
      .begin = begin,
      .end = end};
  init_output(slice, bias_of(args, head));
  accumulate_matmul(slice, args);
}

/// Partitions the output columns of all heads among the workers, in whole vector pairs.
inline void matmul_for_worker(const ProductArgs& args, int worker, int workers) {
  const int width = args.output_width();
  const std::int64_t vec_pairs = ceil_div(width, kVecPairLanes);
  const WorkRange range = WorkRange::of(args.heads * vec_pairs, worker, workers);
  for (std::int64_t vec_pair = range.begin; vec_pair < range.end;) {
    const std::int64_t head = vec_pair / vec_pairs;
    const std::int64_t end = std::min(range.end, (head + 1) * vec_pairs);
    const std::int64_t end_column =
        std::min<std::int64_t>((end - head * vec_pairs) * kVecPairLanes, width);
    matmul_columns(args, static_cast<int>(head),
                   static_cast<int>(vec_pair % vec_pairs * kVecPairLanes),
                   static_cast<int>(end_column));
    vec_pair = end;
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
