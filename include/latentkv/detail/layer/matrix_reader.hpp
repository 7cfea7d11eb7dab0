// Tells a matrix's format from its tensors, and reads it into a form that the matmuls take.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/detail/attention/check_arguments.hpp"
#include "latentkv/detail/layer/packed_formats.hpp"
#include "latentkv/layer/weight_options.hpp"

namespace latentkv::detail {

struct ScaledMatrix {
  Tensor values;
  std::vector<float> scales;  ///< [row blocks, column blocks], or empty.
  ScaleBlock block;
};

/// The parts that may hold a matrix's weights or codes.
inline constexpr std::string_view kWeightParts[] = {"weight", "qweight", "weight_packed"};

/// The names of the scales of FP8 and int8 codes. All of them multiply.
inline constexpr std::string_view kScaleParts[] = {"weight_scale_inv", "weight_scale", "scale",
                                                   "qscale_weight"};

/// The other parts that change a matrix's values in one format or another.
inline constexpr std::string_view kOtherQuantisedParts[] = {"weight_scale_2",
                                                            "weight_global_scale",
                                                            "weight_zero_point",
                                                            "weight_g_idx",
                                                            "scales",
                                                            "biases",
                                                            "qzeros",
                                                            "g_idx"};

/// A part that only a format which is not read has.
struct UnsupportedPart {
  std::string_view part;
  std::string_view format;
};

inline constexpr UnsupportedPart kUnsupportedParts[] = {
    {"weight.absmax", "4-bit bitsandbytes"},
    {"SCB", "8-bit bitsandbytes"},
    {"pre_quant_scale", "ModelOpt's AWQ or SmoothQuant"},
    {"W_q", "HQQ"},
    {"trellis", "EXL3"},
    {"q_invperm", "EXL2"},
    {"codebooks", "AQLM"},
    {"weight_codebook", "compressed-tensors' lookup tables"},
    {"weight._scale", "Quanto"},
};

class MatrixReader {
 public:
  /// Reads the matrix `name`, whose `shape` is as for MatrixParts.
  static Result<ScaledMatrix> read(const TensorSource& source, std::string_view name,
                                   TensorShape shape, ScaleBlock block,
                                   const Quantisation& quantisation) {
    LATENTKV_TRY(check_range("weight_block_size[0]", block.rows, 1, kMaxCount));
    LATENTKV_TRY(check_range("weight_block_size[1]", block.cols, 1, kMaxCount));
    LATENTKV_TRY(check_range("group_size", quantisation.group_size, 0, kMaxCount));
    MatrixReader reader({source, name, std::move(shape), quantisation.group_size}, block,
                        quantisation);
    for (const auto& [part, format] : kUnsupportedParts) {
      if (reader.parts_.has(part)) return reader.refuse(part, format, "which is not supported");
    }
    LATENTKV_ASSIGN(ScaledMatrix matrix, reader.read_any_format());
    LATENTKV_TRY(reader.check_read(kWeightParts));
    LATENTKV_TRY(reader.check_read(kScaleParts));
    LATENTKV_TRY(reader.check_read(kOtherQuantisedParts));
    return matrix;
  }

  /// Whether the FP8 matrix `name` has scales that `read` takes. Touches no tensor's data.
  static Status check_fp8_scales(const TensorSource& source, std::string_view name,
                                 TensorShape shape, const WeightOptions& options) {
    const Quantisation& quantisation = options.quantisation;
    MatrixReader reader({source, name, std::move(shape), quantisation.group_size},
                        options.scale_block, quantisation);
    LATENTKV_TRY(reader.check_method(QuantMethod::scaled, "weight", "FP8"));
    LATENTKV_ASSIGN(const StoredArray scales,
                    reader.parts_.stored(reader.scale_part(kScaleParts[0])));
    return reader.fitting_block(scales).status();
  }

 private:
  MatrixReader(MatrixParts parts, ScaleBlock block, const Quantisation& quantisation)
      : parts_(std::move(parts)), block_(block), quantisation_(quantisation) {}

  Status refuse(std::string_view part, std::string_view format, std::string_view reason) const {
    return unsupported("tensor '", parts_.full_name(part), "' belongs to the quantisation format ",
                       format, ", ", reason);
  }

  /// Refuses `format`, which `part` shows, unless the config allows `method`.
  Status check_method(QuantMethod method, std::string_view part, std::string_view format) const {
    const QuantMethod given = quantisation_.method;
    if (given == method || given == QuantMethod::from_tensors) return {};
    const auto& text = quantisation_.origin;
    const std::string origin(text.begin(), std::find(text.begin(), text.end(), '\0'));
    return refuse(part, format,
                  concat("but ", origin.empty() ? "Quantisation::method is another" : origin,
                         given == QuantMethod::unsupported ? ", which is not supported" : ""));
  }

  /// A part that the format ignored would have changed the values.
  Status check_read(std::span<const std::string_view> parts) const {
    for (const std::string_view part : parts) {
      if (parts_.was_read(part) || !parts_.has(part)) continue;
      return unsupported("tensor '", parts_.full_name(part), "' and the other tensors of its ",
                         "matrix form no supported quantisation format");
    }
    return {};
  }

  /// Runs `dequantise` if the config allows the format, and names the format in its errors.
  template <class Dequantise>
  Result<ScaledMatrix> unpack(QuantMethod method, std::string_view part, std::string_view format,
                              const Dequantise& dequantise) {
    LATENTKV_TRY(check_method(method, part, format));
    Result<Tensor> values = dequantise();
    if (values.ok()) return ScaledMatrix{*std::move(values)};
    return values.status().with_context(concat(format, " matrix ", shape_text(parts_.shape())));
  }

  Result<ScaledMatrix> read_any_format() {
    if (parts_.has("qweight")) return read_awq_or_gptq();
    if (parts_.has("weight_packed")) {
      LATENTKV_ASSIGN(const StoredArray packed, parts_.stored("weight_packed"));
      return unpack(QuantMethod::scaled, "weight_packed", "compressed-tensors", [&] {
        return packed.dtype() == "U8" ? dequantise_fp4(parts_, packed)
                                      : dequantise_packed_integers(parts_, packed);
      });
    }
    if (parts_.has("scales")) {
      if (!parts_.has("biases")) {
        return refuse("scales", "MLX", "but has no biases; only the affine mode is supported");
      }
      return unpack(QuantMethod::mlx, "scales", "MLX", [&] { return dequantise_mlx(parts_); });
    }
    const Result<StoredArray> codes = parts_.stored("weight");
    if (codes.ok() && codes->dtype() == "U8" && parts_.has("weight_scale_2")) {
      return unpack(QuantMethod::scaled, "weight", "NVFP4",
                    [&] { return dequantise_fp4(parts_, *codes); });
    }
    if (codes.ok() && codes->dtype() == "I8") {
      return unpack(QuantMethod::scaled, "weight", "int8", [&] { return dequantise_int8(*codes); });
    }
    return read_floats();
  }

  /// The two formats have the same names. AWQ packs along the outputs, and GPTQ along the inputs.
  Result<ScaledMatrix> read_awq_or_gptq() {
    const Result<StoredArray> packed = parts_.stored("qweight");
    if (!packed.ok()) return packed.status().with_context("GPTQ or AWQ matrix");
    const QuantMethod method = quantisation_.method;
    if (method == QuantMethod::gptq || method == QuantMethod::gptq_v2) {
      const int zero_offset = method == QuantMethod::gptq ? 1 : 0;
      return unpack(method, "qweight", "GPTQ",
                    [&] { return dequantise_gptq(parts_, *packed, zero_offset); });
    }
    if (method == QuantMethod::from_tensors && packed->rows() != parts_.cols()) {
      return refuse("qweight", "GPTQ",
                    "whose zero points depend on the config's quant_method and checkpoint_format "
                    "(Quantisation::method)");
    }
    LATENTKV_TRY(check_method(QuantMethod::awq, "qweight", "GPTQ or AWQ"));
    return unpack(QuantMethod::awq, "qweight", "AWQ",
                  [&] { return dequantise_awq(parts_, *packed); });
  }

  /// F32, F16, BF16, FP8, and whatever the source dequantises itself.
  Result<ScaledMatrix> read_floats() {
    LATENTKV_ASSIGN(Tensor values, parts_.get("weight", parts_.shape()));
    // Wider weights beside a `weight_scale` may be scaled already, so they are left to be refused.
    if (dtype_bytes(values.dtype) > 1 && !parts_.has(kScaleParts[0])) {
      return ScaledMatrix{std::move(values)};
    }
    LATENTKV_TRY(check_method(QuantMethod::scaled, "weight", "FP8"));
    LATENTKV_ASSIGN(ScaledMatrix matrix, read_scales(kScaleParts[0]));
    matrix.values = std::move(values);
    return matrix;
  }

  /// (code - zero) * scale, where the optional `weight_zero_point` has the scales' shape.
  Result<Tensor> dequantise_int8(const StoredArray& codes) {
    LATENTKV_TRY(codes.expect("I8", parts_.shape()));
    LATENTKV_ASSIGN(const ScaledMatrix grid, read_scales("weight_scale"));
    const std::byte* zeros = nullptr;
    if (parts_.has("weight_zero_point")) {
      LATENTKV_ASSIGN(const StoredArray scales, parts_.stored(scale_part("weight_scale")));
      LATENTKV_ASSIGN(const StoredArray stored_zeros, parts_.stored("weight_zero_point"));
      LATENTKV_TRY(stored_zeros.expect("I8", scales.shape()));
      zeros = stored_zeros.data();
    }
    const std::int64_t cols = parts_.cols();
    const std::int64_t stride = ceil_div(cols, grid.block.cols);
    return dequantised(parts_, [&](std::int64_t row, std::int64_t col) {
      const std::int64_t block =
          row / grid.block.rows * stride + static_cast<int>(col) / grid.block.cols;
      const int zero = zeros == nullptr ? 0 : read_unaligned<std::int8_t>(zeros, block);
      const int level = read_unaligned<std::int8_t>(codes.data(), row * cols + col) - zero;
      return static_cast<float>(level) * grid.scales[block];
    });
  }

  std::string_view scale_part(std::string_view usual) const {
    const auto* const found = std::find_if(std::begin(kScaleParts), std::end(kScaleParts),
                                           [&](std::string_view part) { return parts_.has(part); });
    return found == std::end(kScaleParts) ? usual : *found;
  }

  TensorShape block_grid() const {
    return {ceil_div(parts_.rows(), block_.rows), ceil_div(parts_.cols(), block_.cols)};
  }

  /// The weights that share a scale, if scales of this shape fit the matrix.
  std::optional<ScaleBlock> block_of(const TensorShape& scales) const {
    const auto rows = static_cast<int>(parts_.rows());
    const auto cols = static_cast<int>(parts_.cols());
    if (scales == block_grid()) return block_;
    if (byte_count(scales, 1) == 1) return ScaleBlock{rows, cols};
    if (scales.size() > 2 || scales.front() != rows) return std::nullopt;
    const int group = parts_.group_size(scales.size() == 1 ? 1 : scales.back());
    return group == 0 ? std::nullopt : std::optional(ScaleBlock{1, group});
  }

  Result<ScaleBlock> fitting_block(const StoredArray& scales) const {
    if (const std::optional<ScaleBlock> block = block_of(scales.shape())) return *block;
    return scales.error(shape_text(block_grid()), " for blocks of ", block_.rows, " x ",
                        block_.cols, ", or a scale for each output, group of inputs or matrix");
  }

  /// Scales for the whole matrix, for each output, for groups of inputs, or for blocks.
  Result<ScaledMatrix> read_scales(std::string_view usual) {
    const std::string_view part = scale_part(usual);
    if (parts_.shape().size() != 2) {
      return refuse(part, "FP8 or int8", "which is not supported in a matrix for each head");
    }
    const Result<StoredArray> stored = parts_.stored(part);
    if (!stored.ok()) return probe_scales(part);
    LATENTKV_ASSIGN(const ScaleBlock block, fitting_block(*stored));
    LATENTKV_ASSIGN(std::vector<float> scales, stored->scales(stored->shape()));
    return ScaledMatrix{{}, std::move(scales), block};
  }

  /// A source without `get_stored` tells a shape only by accepting it. The first error is kept.
  Result<ScaledMatrix> probe_scales(std::string_view part) {
    const std::int64_t rows = parts_.rows();
    Status first_error;
    for (const TensorShape& shape :
         std::vector<TensorShape>{block_grid(), {}, {1}, {1, 1}, {rows}, {rows, 1}}) {
      const Result<Tensor> tensor = parts_.get(part, shape);
      if (!tensor.ok()) {
        if (first_error.ok()) first_error = tensor.status();
        continue;
      }
      std::vector<float> scales(*byte_count(shape, 1));
      for (std::int64_t index = 0; index < std::ssize(scales); ++index) {
        scales[index] = load_element(tensor->dtype, tensor->data, index);
      }
      return ScaledMatrix{{}, std::move(scales), *block_of(shape)};
    }
    return first_error;
  }

  MatrixParts parts_;
  ScaleBlock block_;
  const Quantisation& quantisation_;
};

}  // namespace latentkv::detail
