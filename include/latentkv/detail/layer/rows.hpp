// The arrays of a layer's workspace.
#pragma once

#include <cstdint>

#include "latentkv/attention/operations.hpp"
#include "latentkv/core/views.hpp"

namespace latentkv::detail {

/// Rows [tokens, heads, width] in the back end's memory.
struct Rows {
  OutputView view;
  int tokens = 0;
  int heads = 1;
  int width = 0;

  /// Columns [first, first + count) of every row.
  Rows columns(int first, int count) const {
    return {view.from(0, 0, first), tokens, heads, count};
  }

  /// Tokens [first, first + count).
  Rows token_range(int first, int count) const { return {view.from(first), count, heads, width}; }

  OutputView output() const { return view; }
  InputView input() const { return view; }
  /// For rows in f32. Null if they are 0 wide.
  float* floats() const { return width > 0 ? static_cast<float*>(view.data) : nullptr; }

  /// An in-place identity transform of these rows, for the caller to fill in.
  TransformArgs in_place() const { return {input(), output(), tokens, heads, width}; }
};

}  // namespace latentkv::detail
