// A weight matrix in its stored type, with its block scales and its bias.
#pragma once

#include <algorithm>
#include <array>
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
#include "latentkv/detail/layer/shared_array.hpp"

namespace latentkv {

/// The weights that share one entry of a `weight_scale_inv`: a config's `weight_block_size`.
struct ScaleBlock {
  int rows = 128;
  int cols = 128;
};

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

/// A tensor name suffix that identifies a quantisation scheme other than block FP8.
struct UnsupportedScheme {
  std::string_view suffix;
  std::string_view name;
};

inline constexpr std::array<UnsupportedScheme, 6> kUnsupportedSchemes = {{
    {".qweight", "GPTQ or AWQ"},
    {".weight_packed", "compressed-tensors with packed weights"},
    {".weight_scale_2", "NVFP4"},
    {".weight_scale", "per-tensor or per-channel scaling"},
    {".weight.absmax", "4-bit bitsandbytes"},
    {".SCB", "8-bit bitsandbytes"},
}};

inline Status check_scheme(const TensorSource& source, std::string_view name) {
  for (const UnsupportedScheme& scheme : kUnsupportedSchemes) {
    const std::string marker = concat(name, scheme.suffix);
    if (!source.contains(marker)) continue;
    return unsupported("tensor '", marker, "' belongs to the quantisation scheme ", scheme.name,
                       ", expected f32, f16, bf16, or FP8 with weight_scale_inv");
  }
  return {};
}

}  // namespace detail

/// Immutable and cheap to copy. A copy keeps the stored matrix alive.
class Linear {
 public:
  /// Takes `name`.weight [outputs, inputs] without copying it, `name`.weight_scale_inv if the
  /// weights are quantised, and `name`.bias if `has_bias`.
  static Result<Linear> load(const TensorSource& source, std::string_view name, int outputs,
                             int inputs, bool has_bias = false, ScaleBlock block = {}) {
    using detail::concat;
    LATENTKV_TRY(detail::check_range("outputs", outputs, 1, detail::kMaxCount));
    LATENTKV_TRY(detail::check_range("inputs", inputs, 1, detail::kMaxCount));
    LATENTKV_TRY(detail::check_range("weight_block_size[0]", block.rows, 1, detail::kMaxCount));
    LATENTKV_TRY(detail::check_range("weight_block_size[1]", block.cols, 1, detail::kMaxCount));
    LATENTKV_TRY(detail::check_scheme(source, name));

    LATENTKV_ASSIGN(const Tensor weight, source.get(concat(name, ".weight"), {outputs, inputs}));
    Linear linear(weight.owner, WeightView::dense(weight.data, weight.dtype, outputs, inputs));
    WeightView& view = linear.view_;

    const std::string scales = concat(name, ".weight_scale_inv");
    if (dtype_bytes(view.dtype) == 1 || source.contains(scales)) {
      view.block_rows = block.rows;
      view.block_cols = block.cols;
      view.scale_row_stride = detail::ceil_div(inputs, block.cols);
      const TensorShape shape = {detail::ceil_div(outputs, block.rows), view.scale_row_stride};
      LATENTKV_ASSIGN(linear.scales_, load_floats(source, scales, shape));
      view.scales = linear.scales_.data();
    }

    const std::string bias = concat(name, ".bias");
    if (has_bias) {
      LATENTKV_ASSIGN(linear.bias_, load_floats(source, bias, {outputs}));
    } else if (source.contains(bias)) {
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
  /// gets a copy of only the window, extended back to the start of its first scale block.
  Result<Linear> placed_on(const Backend& backend) const {
    if (is_on_device_) return detail::invalid("the matrix is on a device, expected host memory");
    if (!backend.is_device()) return *this;
    Linear placed = *this;
    WeightView& view = placed.view_;
    view.first_row %= view.block_rows;
    view.first_col %= view.block_cols;
    view.row_stride = view.first_col + view.cols;
    const WeightView copied = view_.row_window(-view.first_row, view.first_row + view.rows)
                                  .col_window(-view.first_col, view.first_col + view.cols);
    LATENTKV_ASSIGN(const Buffer weights, upload_window(backend, copied));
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

  /// A buffer that holds the window's rows without gaps.
  static Result<Buffer> upload_window(const Backend& backend, const WeightView& window) {
    const std::size_t row_bytes = static_cast<std::size_t>(window.cols) * dtype_bytes(window.dtype);
    const std::size_t bytes = row_bytes * window.rows;
    if (window.cols == window.row_stride)
      return detail::uploaded(backend, {window.at(0, 0), bytes});
    std::vector<std::byte> packed(bytes);
    for (int row = 0; row < window.rows; ++row) {
      std::copy_n(window.at(row, 0), row_bytes, &packed[row * row_bytes]);
    }
    return detail::uploaded(backend, packed);
  }

  /// A contiguous copy of the scales of a window that starts on a block boundary.
  static detail::SharedArray<float> scales_of(const WeightView& window) {
    std::vector<float> scales;
    for (int row = 0; row < detail::ceil_div(window.rows, window.block_rows); ++row) {
      for (int col = 0; col < detail::ceil_div(window.cols, window.block_cols); ++col) {
        scales.push_back(window.scale_at(row * window.block_rows, col * window.block_cols));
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
/// inputs. A shard is a window that keeps the matrix alive. `parts` divides the extent.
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
