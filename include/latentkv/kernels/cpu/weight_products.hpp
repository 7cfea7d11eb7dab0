// Products with weights in their stored type: sharing the work, and choosing the form. Few tokens
// wait on memory and take a direct form, as do batch-invariant products. Many tokens wait on
// arithmetic and take the panel form.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "latentkv/attention/operations.hpp"
#include "latentkv/kernels/cpu/direct_products.hpp"
#include "latentkv/kernels/cpu/panel_product.hpp"
#include "latentkv/kernels/host_backend.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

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
