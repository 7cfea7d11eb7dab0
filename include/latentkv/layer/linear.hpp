// A weight matrix in its stored type, with its block scales and its bias.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/attention/check_arguments.hpp"
#include "latentkv/attention/operations.hpp"
#include "latentkv/core/math.hpp"
#include "latentkv/core/tensor.hpp"

namespace latentkv {

/// The weights that share one entry of a `weight_scale_inv`: a config's `weight_block_size`.
struct ScaleBlock {
  int rows = 128;
  int cols = 128;
};

/// A small tensor, such as a norm's weight, as f32 values.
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

/// A tensor beside a matrix that betrays a quantisation scheme other than block FP8.
struct ForeignScheme {
  std::string_view suffix;
  std::string_view name;
};

inline constexpr std::array<ForeignScheme, 6> kForeignSchemes = {{
    {".qweight", "GPTQ or AWQ"},
    {".weight_packed", "compressed-tensors with packed weights"},
    {".weight_scale_2", "NVFP4"},
    {".weight_scale", "per-tensor or per-channel scaling"},
    {".weight.absmax", "4-bit bitsandbytes"},
    {".SCB", "8-bit bitsandbytes"},
}};

inline Status check_scheme(const TensorSource& source, std::string_view name) {
  for (const ForeignScheme& scheme : kForeignSchemes) {
    const std::string marker = concat(name, scheme.suffix);
    if (!source.contains(marker)) continue;
    return unsupported("tensor '", marker, "' belongs to the quantisation scheme ", scheme.name,
                       ", expected f32, f16, bf16, or FP8 with weight_scale_inv");
  }
  return {};
}

}  // namespace detail

/// Immutable and cheap to copy. A copy or a window keeps the stored matrix alive.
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

    const auto storage = std::make_shared<Storage>();
    LATENTKV_ASSIGN(storage->weight, source.get(concat(name, ".weight"), {outputs, inputs}));
    WeightView view =
        WeightView::dense(storage->weight.data, storage->weight.dtype, outputs, inputs);

    const std::string scales = concat(name, ".weight_scale_inv");
    if (dtype_bytes(view.dtype) == 1 || source.contains(scales)) {
      view.block_rows = block.rows;
      view.block_cols = block.cols;
      view.scale_row_stride = detail::ceil_div(inputs, block.cols);
      const TensorShape shape = {detail::ceil_div(outputs, block.rows), view.scale_row_stride};
      LATENTKV_ASSIGN(storage->scales, load_floats(source, scales, shape));
      view.scales = storage->scales.data();
    }

    const std::string bias = concat(name, ".bias");
    if (has_bias) {
      LATENTKV_ASSIGN(storage->bias, load_floats(source, bias, {outputs}));
    } else if (source.contains(bias)) {
      return detail::invalid("tensor '", bias, "' exists, but the config gives it no bias");
    }
    return Linear(storage, view, storage->bias);
  }

  int outputs() const { return view_.rows; }
  int inputs() const { return view_.cols; }
  const WeightView& view() const { return view_; }
  /// [outputs], or empty.
  std::span<const float> bias() const { return bias_; }

  /// Part `index` of `parts` equal runs of the outputs. `parts` must divide them.
  Linear split_outputs(int index, int parts) const {
    const int count = outputs() / parts;
    const int first = index * count;
    return {storage_, view_.row_window(first, count),
            bias_.empty() ? bias_ : bias_.subspan(first, count)};
  }

  /// Part `index` of `parts` equal runs of the inputs. The parts' results add up to the whole's,
  /// so only part 0 keeps the bias.
  Linear split_inputs(int index, int parts) const {
    const int count = inputs() / parts;
    return {storage_, view_.col_window(index * count, count),
            index == 0 ? bias_ : std::span<const float>()};
  }

  /// What `Backend::multiply` needs to turn `input` [tokens, inputs] into `output` [tokens,
  /// outputs], both without gaps.
  ProductArgs product(const float* input, float* output, int tokens) const {
    return {.weights = view_,
            .input = InputView::dense(input, DType::f32, 1, inputs()),
            .output = OutputView::dense(output, DType::f32, 1, outputs()),
            .tokens = tokens,
            .bias = bias_};
  }

 private:
  struct Storage {
    Tensor weight;
    std::vector<float> scales;
    std::vector<float> bias;
  };

  Linear(std::shared_ptr<const Storage> storage, const WeightView& view,
         std::span<const float> bias)
      : storage_(std::move(storage)), view_(view), bias_(bias) {}

  std::shared_ptr<const Storage> storage_;
  WeightView view_;
  std::span<const float> bias_;
};

}  // namespace latentkv
