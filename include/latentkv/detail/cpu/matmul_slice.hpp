// One worker's slice of a weight matmul.
#pragma once

#include <algorithm>
#include <cstddef>

#include "latentkv/core/views.hpp"
#include "latentkv/detail/cpu/row_io.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Output columns [begin, end) of one head, for all tokens. The outputs already hold the bias.
struct MatmulSlice {
  WeightView weights;
  const float* input;
  std::ptrdiff_t input_stride;
  float* output;
  std::ptrdiff_t output_stride;
  int tokens;
  int begin;
  int end;

  /// The end of the quantisation block that holds column `col`, clamped to `limit`.
  int scale_block_end(int col, int limit) const {
    if (weights.scales == nullptr) return limit;
    const int left = weights.block_cols - (weights.first_col + col) % weights.block_cols;
    return col + std::min(left, limit - col);
  }
};

LATENTKV_INLINE VecPair load_floats(const float* values, int count) {
  return ElementLoader<DType::f32>::load(reinterpret_cast<const std::byte*>(values), count);
}

/// Adds to the first `count` of `values`, or to a whole vector pair if there are more.
LATENTKV_INLINE void add_floats(float* values, int count, const VecPair& addend) {
  const VecPair current = load_floats(values, count);
  RowWriter(values, DType::f32, count)
      .write({current.low + addend.low, current.high + addend.high});
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
