// A weight matrix in its stored type, with its block scales and its bias.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/attention/operations.hpp"
#include "latentkv/core/tensor.hpp"
#include "latentkv/detail/attention/check_arguments.hpp"
#include "latentkv/detail/core/math.hpp"
#include "latentkv/detail/layer/matrix_reader.hpp"
#include "latentkv/detail/layer/shared_array.hpp"
#include "latentkv/layer/weight_options.hpp"

namespace latentkv {

/// A copy of a small tensor, such as a norm's weight, as f32 values in host memory.
inline Result<std::vector<float>> load_floats(const TensorSource& source, std::string_view name,
                                              const TensorShape& shape) {
  LATENTKV_ASSIGN(const Tensor tensor, source.get(name, shape));
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    count *= extent;
  }
  std::vector<float> values(count);
  for (std::int64_t index = 0; index < count; ++index) {
    values[index] = load_element(tensor.dtype, tensor.data, index);
  }
  return values;
}

namespace detail {
struct LinearShards;
}  // namespace detail

/// Immutable and cheap to copy. A copy keeps the stored matrix alive.
class Linear {
 public:
  /// Takes the matrix `name` [outputs, inputs], and `name`.bias if `has_bias`. Floats and FP8 are
  /// used in place, and packed formats are dequantised into an f32 copy.
  static Result<Linear> load(const TensorSource& source, std::string_view name, int outputs,
                             int inputs, bool has_bias = false, ScaleBlock block = {},
                             const Quantisation& quantisation = {}) {
    LATENTKV_TRY(detail::check_range("outputs", outputs, 1, detail::kMaxCount));
    LATENTKV_TRY(detail::check_range("inputs", inputs, 1, detail::kMaxCount));
    LATENTKV_ASSIGN(
        detail::ScaledMatrix matrix,
        detail::MatrixReader::read(source, name, {outputs, inputs}, block, quantisation));
    const Tensor& weight = matrix.values;
    Linear linear(weight.owner, WeightView::dense(weight.data, weight.dtype, outputs, inputs));
    if (!matrix.scales.empty()) {
      WeightView& view = linear.view_;
      view.block_rows = matrix.block.rows;
      view.block_cols = matrix.block.cols;
      view.scale_row_stride = detail::ceil_div(inputs, view.block_cols);
      linear.scales_ = std::move(matrix.scales);
      view.scales = linear.scales_.data();
    }

    const std::string bias = detail::concat(name, ".bias");
    if (has_bias) {
      LATENTKV_ASSIGN(linear.bias_, load_floats(source, bias, {outputs}));
    } else if (source.contains(bias) && !is_zero(load_floats(source, bias, {outputs}))) {
      return detail::invalid("tensor '", bias, "' exists, but the config gives it no bias");
    }
    return linear;
  }

  int outputs() const { return view_.rows; }
  int inputs() const { return view_.cols; }
  const WeightView& view() const { return view_; }
  /// [outputs], or empty.
  std::span<const float> bias() const { return bias_.span(); }

  /// Returns the matrix in memory that `backend` can read. A CPU back end shares the data. A device
  /// gets a copy of only the submatrix, extended back to the start of its first scale block.
  Result<Linear> placed_on(const Backend& backend) const {
    if (is_on_device_) return detail::invalid("the matrix is on a device, expected host memory");
    if (!backend.is_device()) return *this;
    Linear placed = *this;
    WeightView& view = placed.view_;
    view.first_row = offset_in_block(view.first_row, view.rows, view.block_rows);
    view.first_col = offset_in_block(view.first_col, view.cols, view.block_cols);
    view.row_stride = view.first_col + view.cols;
    const WeightView copied = view_.row_window(-view.first_row, view.first_row + view.rows)
                                  .col_window(-view.first_col, view.first_col + view.cols);
    LATENTKV_ASSIGN(const Buffer weights, upload_submatrix(backend, copied));
    placed.owner_ = weights.data;
    view.data = weights.data.get();
    if (view.scales != nullptr) {
      LATENTKV_ASSIGN(placed.scales_, scales_of(copied).placed_on(backend));
      view.scales = placed.scales_.data();
      view.scale_row_stride = detail::ceil_div(copied.cols, view.block_cols);
    }
    LATENTKV_ASSIGN(placed.bias_, bias_.placed_on(backend));
    placed.is_on_device_ = true;
    return placed;
  }

  /// The arguments of `Backend::multiply` that map `input` [tokens, 1, inputs] to `output` [tokens,
  /// 1, outputs]. The result points into this object.
  ProductArgs product(InputView input, OutputView output, int tokens) const {
    return {.weights = view_, .input = input, .output = output, .tokens = tokens, .bias = bias()};
  }

 private:
  friend struct detail::LinearShards;

  Linear(std::shared_ptr<const void> owner, const WeightView& view)
      : owner_(std::move(owner)), view_(view) {}

  /// GPTQ checkpoints may hold a bias of zeros for a projection that has none.
  static bool is_zero(const Result<std::vector<float>>& values) {
    return values.ok() && std::count(values->begin(), values->end(), 0.0F) == std::ssize(*values);
  }

  /// How many rows or columns before a submatrix its copy needs, to keep the scale blocks aligned.
  /// None if the submatrix lies in one block, as it does with one scale for a whole row or matrix.
  static int offset_in_block(int first, int count, int block) {
    return count <= block - first % block ? 0 : first % block;
  }

  /// A buffer that holds the submatrix's rows without gaps.
  static Result<Buffer> upload_submatrix(const Backend& backend, const WeightView& submatrix) {
    const std::size_t row_bytes =
        static_cast<std::size_t>(submatrix.cols) * dtype_bytes(submatrix.dtype);
    const std::size_t bytes = row_bytes * submatrix.rows;
    if (submatrix.cols == submatrix.row_stride)
      return detail::uploaded(backend, {submatrix.at(0, 0), bytes});
    std::vector<std::byte> packed(bytes);
    for (int row = 0; row < submatrix.rows; ++row) {
      std::copy_n(submatrix.at(row, 0), row_bytes, &packed[row * row_bytes]);
    }
    return detail::uploaded(backend, packed);
  }

  /// A contiguous copy of the scales of a submatrix that was extended by its `offset_in_block`.
  static detail::SharedArray<float> scales_of(const WeightView& submatrix) {
    std::vector<float> scales;
    for (int row = 0; row < detail::ceil_div(submatrix.rows, submatrix.block_rows); ++row) {
      for (int col = 0; col < detail::ceil_div(submatrix.cols, submatrix.block_cols); ++col) {
        scales.push_back(
            submatrix.scale_at(row * submatrix.block_rows, col * submatrix.block_cols));
      }
    }
    return scales;
  }

  std::shared_ptr<const void> owner_;  ///< Keeps the weights alive.
  WeightView view_;
  detail::SharedArray<float> scales_;  ///< What `view_.scales` points to.
  detail::SharedArray<float> bias_;
  bool is_on_device_ = false;
};

namespace detail {

/// Tensor-parallel shards of a matrix: part `index` of `parts` equal ranges of its outputs or
/// inputs. A shard is a submatrix that keeps the matrix alive. `parts` divides the extent.
struct LinearShards {
  static Linear outputs(Linear linear, int index, int parts) {
    const int count = linear.outputs() / parts;
    const int first = index * count;
    linear.view_ = linear.view_.row_window(first, count);
    linear.bias_ = linear.bias_.part(first, count);
    return linear;
  }

  /// The parts' results are summed, so only part 0 keeps the bias.
  static Linear inputs(Linear linear, int index, int parts) {
    const int count = linear.inputs() / parts;
    linear.view_ = linear.view_.col_window(index * count, count);
    if (index != 0) linear.bias_ = {};
    return linear;
  }
};

}  // namespace detail
}  // namespace latentkv
