// Strided views of memory that the caller owns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "latentkv/core/dtype.hpp"

namespace latentkv {

/// An array [tokens, heads, width] whose last axis is contiguous. The call that takes the view
/// gives the extents. Strides count elements, and `data` is aligned to one element.
template <class Void>
struct BasicView {
  Void* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;

  /// A view of an array [tokens, heads, width] without gaps. A matrix [tokens, width] has one head.
  static constexpr BasicView dense(Void* data, DType dtype, int heads, int width) {
    return {data, dtype, std::int64_t{heads} * width, width};
  }

  /// The address of element [token, head, column].
  LATENTKV_HOST_DEVICE Void* at(std::int64_t token, std::int64_t head = 0,
                                std::int64_t column = 0) const {
    const std::int64_t index = token * token_stride + head * head_stride + column;
    return const_cast<std::byte*>(static_cast<const std::byte*>(data)) + index * dtype_bytes(dtype);
  }

  /// The view that starts at element [token, head, column]. An absent view stays absent.
  LATENTKV_HOST_DEVICE BasicView from(std::int64_t token, std::int64_t head = 0,
                                      std::int64_t column = 0) const {
    return {data == nullptr ? nullptr : at(token, head, column), dtype, token_stride, head_stride};
  }

  /// An OutputView converts to an InputView of the same memory.
  template <class Const>
  requires std::is_same_v<Const, const void>
  constexpr operator BasicView<Const>() const { return {data, dtype, token_stride, head_stride}; }
};

using InputView = BasicView<const void>;
using OutputView = BasicView<void>;

/// A submatrix of `rows` x `cols` weights, starting at [first_row, first_col] of a stored row-major
/// matrix. A submatrix keeps the whole matrix's addresses, so it may start inside a scale block.
struct WeightView {
  const void* data = nullptr;  ///< Element [0, 0] of the stored matrix, at any alignment.
  DType dtype = DType::f32;
  std::int64_t row_stride = 0;  ///< In elements.
  int rows = 0;
  int cols = 0;
  int first_row = 0;
  int first_col = 0;

  /// Block quantisation, or null: stored element [r, c] is multiplied by
  /// scales[r / block_rows * scale_row_stride + c / block_cols].
  const float* scales = nullptr;
  int scale_row_stride = 0;
  int block_rows = 1;
  int block_cols = 1;

  static constexpr WeightView dense(const void* data, DType dtype, int rows, int cols) {
    return {data, dtype, cols, rows, cols};
  }

  constexpr WeightView row_window(int first, int count) const {
    WeightView submatrix = *this;
    submatrix.first_row += first;
    submatrix.rows = count;
    return submatrix;
  }

  constexpr WeightView col_window(int first, int count) const {
    WeightView submatrix = *this;
    submatrix.first_col += first;
    submatrix.cols = count;
    return submatrix;
  }

  /// The address of the submatrix's element [row, col].
  LATENTKV_HOST_DEVICE const std::byte* at(int row, int col) const {
    const std::int64_t index = (first_row + row) * row_stride + first_col + col;
    return static_cast<const std::byte*>(data) + index * dtype_bytes(dtype);
  }

  /// The block scale of the submatrix's element [row, col]. Reads host memory.
  LATENTKV_HOST_DEVICE float scale_at(int row, int col) const {
    if (scales == nullptr) return 1.0F;
    const std::int64_t block_row = (first_row + row) / block_rows;
    return scales[block_row * scale_row_stride + (first_col + col) / block_cols];
  }
};

}  // namespace latentkv
