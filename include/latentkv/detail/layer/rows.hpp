// The arrays of a layer's workspace.
#pragma once

#include <cstdint>

#include "latentkv/attention/operations.hpp"
#include "latentkv/core/views.hpp"

namespace latentkv::detail {

/// f32 rows [tokens, heads, width] in the back end's memory.
struct Rows {
  float* data = nullptr;
  int tokens = 0;
  int heads = 1;
  int width = 0;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;

  static Rows dense(float* data, int tokens, int heads, int width) {
    return {data, tokens, heads, width, std::int64_t{heads} * width, width};
  }

  float* at(int token, int head = 0) const {
    return data + token * token_stride + head * head_stride;
  }

  /// Columns [first, first + count) of every row.
  Rows columns(int first, int count) const {
    return {data + first, tokens, heads, count, token_stride, head_stride};
  }

  /// Tokens [first, first + count).
  Rows token_range(int first, int count) const {
    return {at(first), count, heads, width, token_stride, head_stride};
  }

  OutputView output() const { return {data, DType::f32, token_stride, head_stride}; }
  InputView input() const { return output(); }

  /// An in-place identity transform of these rows, for the caller to fill in.
  TransformArgs in_place() const { return {input(), output(), tokens, heads, width}; }
};

}  // namespace latentkv::detail
