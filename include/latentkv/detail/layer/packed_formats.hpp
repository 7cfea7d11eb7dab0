// Dequantises matrices that are packed into integers. N is the outputs, K the inputs, G the groups
// of inputs that share a scale, and b the bits of a code. Every shape is checked before the f32
// result is allocated.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "latentkv/detail/layer/matrix_parts.hpp"

namespace latentkv::detail {

/// The matrix of `value(row, col)`. Tiles keep the codes of a transposed format in the cache.
template <class Value>
Result<Tensor> dequantised(const MatrixParts& parts, const Value& value) {
  constexpr std::int64_t kTile = 64;
  const std::int64_t rows = parts.rows();
  const std::int64_t cols = parts.cols();
  return make_tensor(DType::f32, parts.shape(), [&](void* data) {
    for (std::int64_t top = 0; top < rows; top += kTile) {
      for (std::int64_t left = 0; left < cols; left += kTile) {
        const std::int64_t right = std::min(left + kTile, cols);
        for (std::int64_t row = top; row < std::min(top + kTile, rows); ++row) {
          for (std::int64_t col = left; col < right; ++col) {
            static_cast<float*>(data)[row * cols + col] = value(row, col);
          }
        }
      }
    }
  });
}

constexpr std::int64_t words_for(std::int64_t codes, int bits) {
  return ceil_div(codes * bits, kWordBits);
}

/// compressed-tensors' integers: (code - zero) * scale. `weight_packed` is [N, K * b / 32] and
/// `weight_scale` [N, G]. `weight_zero_point` [N * b / 32, G] is packed along the outputs; without
/// it the zero is 2^(b - 1).
inline Result<Tensor> dequantise_packed_integers(MatrixParts& parts, const StoredArray& packed) {
  const std::int64_t rows = parts.rows();
  LATENTKV_ASSIGN(const int bits, packed.code_bits(parts.cols(), packed.cols(), {4, 8}));
  LATENTKV_TRY(packed.expect("I32", {rows, packed.cols()}));
  if (parts.has("weight_shape")) {
    // Without this check, twice the inputs at 4 bits would pass for 8 bits.
    LATENTKV_ASSIGN(const StoredArray shape, parts.stored("weight_shape"));
    const bool is_narrow = shape.dtype() == "I32";
    LATENTKV_TRY(shape.expect(is_narrow ? "I32" : "I64", {2}));
    TensorShape found;
    for (const int axis : {0, 1}) {
      found.push_back(is_narrow ? read_unaligned<std::int32_t>(shape.data(), axis)
                                : read_unaligned<std::int64_t>(shape.data(), axis));
    }
    if (found != parts.shape()) {
      return shape.error(shape_text(parts.shape()), " in it and not ", shape_text(found));
    }
  }
  LATENTKV_ASSIGN(const StoredArray stored_scales, parts.stored("weight_scale"));
  const std::int64_t count = stored_scales.cols();
  LATENTKV_ASSIGN(const std::vector<float> scales, stored_scales.scales({rows, count}));
  LATENTKV_ASSIGN(const std::vector<int> groups,
                  parts.groups(stored_scales, count, "weight_g_idx"));
  std::optional<PackedCodes> zeros;
  if (parts.has("weight_zero_point")) {
    LATENTKV_ASSIGN(const StoredArray stored_zeros, parts.stored("weight_zero_point"));
    LATENTKV_TRY(stored_zeros.expect("I32", {words_for(rows, bits), count}));
    zeros = stored_zeros.codes_along_columns(bits);
  }
  const PackedCodes codes = packed.codes_along_rows(bits);
  return dequantised(parts, [&](std::int64_t row, std::int64_t col) {
    const int zero = zeros ? zeros->at(groups[col], row) : 1 << (bits - 1);
    return static_cast<float>(codes.at(row, col) - zero) * scales[row * count + groups[col]];
  });
}

/// E2M1 codes U8 [N, K / 2], the even input in the low nibble, times `weight_scale`. NVFP4 has E4M3
/// scales for groups of 16 and a scale for the matrix, which multiplies in ModelOpt
/// (`weight_scale_2`) and divides in compressed-tensors (`weight_global_scale`). MXFP4 has E8M0
/// scales for groups of 32.
inline Result<Tensor> dequantise_fp4(MatrixParts& parts, const StoredArray& packed) {
  static constexpr std::array<float, 16> kE2m1 = {0, 0.5,  1,  1.5,  2,  3,  4,  6,
                                                  0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const std::int64_t bytes = ceil_div(parts.cols(), 2);
  LATENTKV_TRY(packed.expect("U8", {parts.rows(), bytes}));
  const bool divides = parts.has("weight_global_scale");
  const bool is_nvfp4 = divides || parts.has("weight_scale_2");
  const int group_shift = is_nvfp4 ? 4 : 5;
  const std::int64_t count = ceil_div(parts.cols(), 1 << group_shift);
  LATENTKV_ASSIGN(const StoredArray stored_scales, parts.stored("weight_scale"));
  const bool is_e8m0 = stored_scales.dtype() == "F8_E8M0";
  const std::string_view type = is_nvfp4 ? "F8_E4M3" : (is_e8m0 ? "F8_E8M0" : "U8");
  LATENTKV_TRY(stored_scales.expect(type, {parts.rows(), count}));
  LATENTKV_ASSIGN(std::vector<float> scales, stored_scales.scales(stored_scales.shape()));
  if (is_nvfp4) {
    LATENTKV_ASSIGN(const StoredArray global,
                    parts.stored(divides ? "weight_global_scale" : "weight_scale_2"));
    if (!global.has_one_element()) return global.error("one scale");
    LATENTKV_ASSIGN(const std::vector<float> factor, global.scales(global.shape()));
    for (float& scale : scales) {
      scale = divides ? scale / factor[0] : scale * factor[0];
    }
  }
  return dequantised(parts, [&](std::int64_t row, std::int64_t col) {
    const int pair = read_unaligned<std::uint8_t>(packed.data(), row * bytes + (col >> 1));
    return kE2m1[(pair >> (4 * (col & 1))) & 0xF] * scales[row * count + (col >> group_shift)];
  });
}

/// AWQ's GEMM layout: (code - zero) * scale. `qweight` is [K, N / 8], `qzeros` [G, N / 8] and
/// `scales` [G, N]. A word holds the four even outputs and then the four odd ones.
inline Result<Tensor> dequantise_awq(MatrixParts& parts, const StoredArray& packed) {
  constexpr int kBits = 4;
  const std::int64_t rows = parts.rows();
  LATENTKV_TRY(packed.expect("I32", {parts.cols(), words_for(rows, kBits)}));
  LATENTKV_ASSIGN(const StoredArray stored_scales, parts.stored("scales"));
  const std::int64_t count = stored_scales.rows();
  LATENTKV_ASSIGN(const std::vector<float> scales, stored_scales.scales({count, rows}));
  LATENTKV_ASSIGN(const std::vector<int> groups, parts.groups(stored_scales, count));
  LATENTKV_ASSIGN(const StoredArray stored_zeros, parts.stored("qzeros"));
  LATENTKV_TRY(stored_zeros.expect("I32", {count, packed.cols()}));
  const PackedCodes codes = packed.codes_along_rows(kBits);
  const PackedCodes zeros = stored_zeros.codes_along_rows(kBits);
  return dequantised(parts, [&](std::int64_t row, std::int64_t col) {
    const std::int64_t nibble = row / 8 * 8 + row % 2 * 4 + row % 8 / 2;
    const int level = codes.at(col, nibble) - zeros.at(groups[col], nibble);
    return static_cast<float>(level) * scales[groups[col] * rows + row];
  });
}

/// The zero points [G, N] of GPTQ's `qzeros`, with `offset` added to each. GPTQModel subtracts the
/// offsets from a whole word at once, so a zero point of 0 borrows from its neighbour, and adding
/// must carry. At 3 bits it wraps each code by itself.
inline std::vector<std::uint8_t> gptq_zeros(const StoredArray& stored, std::int64_t outputs,
                                            int bits, int offset) {
  const PackedCodes codes = stored.codes_along_rows(bits);
  std::vector<std::uint8_t> zeros;
  zeros.reserve(stored.rows() * outputs);
  for (std::int64_t group = 0; group < stored.rows(); ++group) {
    int carry = 0;
    for (std::int64_t output = 0; output < outputs; ++output) {
      if (bits == 3 || output * bits % kWordBits == 0) carry = 0;
      const int sum = codes.at(group, output) + offset + carry;
      zeros.push_back(static_cast<std::uint8_t>(sum & ((1 << bits) - 1)));
      carry = sum >> bits;
    }
  }
  return zeros;
}

/// GPTQ: (code - zero) * scale. `qweight` is [K * b / 32, N], `qzeros` [G, N * b / 32] and `scales`
/// [G, N].
inline Result<Tensor> dequantise_gptq(MatrixParts& parts, const StoredArray& packed,
                                      int zero_offset) {
  const std::int64_t rows = parts.rows();
  LATENTKV_ASSIGN(const int bits, packed.code_bits(parts.cols(), packed.rows(), {2, 3, 4, 8}));
  LATENTKV_TRY(packed.expect("I32", {packed.rows(), rows}));
  LATENTKV_ASSIGN(const StoredArray stored_scales, parts.stored("scales"));
  const std::int64_t count = stored_scales.rows();
  LATENTKV_ASSIGN(const std::vector<float> scales, stored_scales.scales({count, rows}));
  LATENTKV_ASSIGN(const std::vector<int> groups, parts.groups(stored_scales, count, "g_idx"));
  LATENTKV_ASSIGN(const StoredArray stored_zeros, parts.stored("qzeros"));
  LATENTKV_TRY(stored_zeros.expect("I32", {count, words_for(rows, bits)}));
  const PackedCodes codes = packed.codes_along_columns(bits);
  const std::vector<std::uint8_t> zeros = gptq_zeros(stored_zeros, rows, bits, zero_offset);
  return dequantised(parts, [&](std::int64_t row, std::int64_t col) {
    const std::int64_t group = groups[col] * rows + row;
    return static_cast<float>(codes.at(row, col) - zeros[group]) * scales[group];
  });
}

/// MLX's affine groups: code * scale + bias. `weight` is U32 [N, K * b / 32], and `scales` and
/// `biases` are [N, G]. All three may have a leading axis of heads.
inline Result<Tensor> dequantise_mlx(MatrixParts& parts) {
  LATENTKV_ASSIGN(const StoredArray packed, parts.stored("weight"));
  LATENTKV_ASSIGN(const int bits,
                  packed.code_bits(parts.cols(), packed.cols(), {2, 3, 4, 5, 6, 8}));
  LATENTKV_TRY(packed.expect("U32", parts.shape_with_cols(packed.cols())));
  LATENTKV_ASSIGN(const StoredArray stored_scales, parts.stored("scales"));
  LATENTKV_ASSIGN(const StoredArray stored_biases, parts.stored("biases"));
  const std::int64_t count = stored_scales.cols();
  const TensorShape shape = parts.shape_with_cols(count);
  LATENTKV_ASSIGN(const std::vector<float> scales, stored_scales.scales(shape));
  LATENTKV_ASSIGN(const std::vector<float> biases, stored_biases.scales(shape));
  LATENTKV_ASSIGN(const std::vector<int> groups, parts.groups(stored_scales, count));
  const PackedCodes codes = packed.codes_along_rows(bits);
  return dequantised(parts, [&](std::int64_t row, std::int64_t col) {
    const std::int64_t group = row * count + groups[col];
    return static_cast<float>(codes.at(row, col)) * scales[group] + biases[group];
  });
}

}  // namespace latentkv::detail
