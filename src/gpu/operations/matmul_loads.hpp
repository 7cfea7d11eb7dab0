// How the matmul kernels read eight neighbouring values of a matrix in any stored type.
#pragma once

#include <cstdint>

#include "gpu/primitives.hpp"
#include "latentkv/core/views.hpp"

namespace latentkv::detail::gpu {

struct Floatx8 {
  Float4 halves[2];

  constexpr float& operator[](int index) { return halves[index / 4][index % 4]; }
};

/// Loads eight values as f32. `address` is aligned to their size, or to 16 bytes if that is less.
template <class Gpu>
LATENTKV_DEVICE Floatx8 load_aligned_vec(DType type, const void* address) {
  Floatx8 values;
  if (type == DType::f32) {
    values.halves[0] = Gpu::load(static_cast<const Float4*>(address));
    values.halves[1] = Gpu::load(static_cast<const Float4*>(address) + 1);
  } else if (dtype_bytes(type) == 2) {
    const Vec16B pairs = Gpu::load(static_cast<const Vec16B*>(address));
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kVecValues; ++index) {
      values[index] = type == DType::f16 ? unpack<Gpu, DType::f16>(pairs[index / 2], index % 2)
                                         : unpack<Gpu, DType::bf16>(pairs[index / 2], index % 2);
    }
  } else {
    const auto words = Gpu::load(static_cast<const Vector<std::uint32_t, 2>*>(address));
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kVecValues; ++index) {
      const auto code = static_cast<std::uint8_t>(words[index / 4] >> (index % 4 * 8));
      values[index] = type == DType::fp8_e4m3 ? e4m3_to_float(code) : e4m3fnuz_to_float(code);
    }
  }
  return values;
}

/// How many of the eight values from [row, col] lie inside `matrix`. It may be negative.
constexpr int values_in_vec(const WeightView& matrix, int row, int col) {
  return row < matrix.rows ? min(matrix.cols - col, kVecValues) : 0;
}

/// Whether the eight values from [row, col] exist, share a scale, and suit `load_aligned_vec`.
LATENTKV_DEVICE bool is_aligned_vec(const WeightView& matrix, int row, int col) {
  const int alignment = min(kVecValues * dtype_bytes(matrix.dtype), kVecBytes);
  const bool has_one_scale =
      matrix.scales == nullptr ||
      (matrix.first_col + col) % matrix.block_cols + kVecValues <= matrix.block_cols;
  return values_in_vec(matrix, row, col) == kVecValues && has_one_scale &&
         is_aligned(matrix.at(row, col), alignment);
}

/// Dequantises value `index` of the eight from [row, col]. It is zero outside the matrix.
LATENTKV_DEVICE float load_one_of_vec(const WeightView& matrix, int row, int col, int index) {
  if (index >= values_in_vec(matrix, row, col)) return 0;
  return load_element(matrix.dtype, matrix.at(row, col), index) * matrix.scale_at(row, col + index);
}

}  // namespace latentkv::detail::gpu
