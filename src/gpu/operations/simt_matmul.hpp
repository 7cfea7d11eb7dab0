// A matmul in f32, for every type of weights and activations.
//
// A block dequantises a tile of weights into shared memory, once for all the tile's tokens. A
// thread accumulates one slice of K for one output column, and the epilogue adds up the slices. The
// order of summation depends only on the weights' shape, so results are batch-invariant.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/operations/matmul_tile.hpp"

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

/// Dequantises eight values from [row, col] of `matrix` to target[0], target[step] and so on.
/// Values outside the matrix are zero. With a step of 1, `target` is aligned to 16 bytes.
template <class Gpu>
LATENTKV_DEVICE void stage_vec(const WeightView& matrix, int row, int col, float* target,
                               int step) {
  const int count = row < matrix.rows ? min(matrix.cols - col, kVecValues) : 0;
  const int alignment = min(kVecValues * dtype_bytes(matrix.dtype), kVecBytes);
  const bool has_one_scale =
      matrix.scales == nullptr ||
      (matrix.first_col + col) % matrix.block_cols + kVecValues <= matrix.block_cols;
  if (count < kVecValues || !has_one_scale || !is_aligned(matrix.at(row, col), alignment)) {
    LATENTKV_GPU_NO_UNROLL
    for (int index = 0; index < kVecValues; ++index, target += step) {
      *target = index >= count ? 0
                               : load_element(matrix.dtype, matrix.at(row, col), index) *
                                     matrix.scale_at(row, col + index);
    }
    return;
  }

  Floatx8 values = load_aligned_vec<Gpu>(matrix.dtype, matrix.at(row, col));
  const float scale = matrix.scale_at(row, col);
  LATENTKV_GPU_UNROLL
  for (int index = 0; index < kVecValues; ++index) {
    values[index] *= scale;
  }
  if (step == 1) {
    *reinterpret_cast<Floatx8*>(target) = values;
    return;
  }
  LATENTKV_GPU_UNROLL
  for (int index = 0; index < kVecValues; ++index, target += step) {
    *target = values[index];
  }
}

template <class Gpu>
struct SimtMatmulKernel {
  static constexpr int kThreads = 256;
  static constexpr int kTokens = 16;
  static constexpr int kColumns = 32;
  static constexpr int kDepth = 128;
  static constexpr int kSlices = kThreads / kColumns;
  static constexpr int kSliceDepth = kDepth / kSlices;
  /// The padding puts neighbouring columns' weights in different banks.
  static constexpr int kWeightStride = kDepth + 4;
  using Tile = MatmulTile<kTokens, kColumns>;

  struct Shared {
    /// [kColumns, kWeightStride]. The epilogue reuses it as [kSlices, kTokens, kColumns].
    float weights[kColumns * kWeightStride];
    float inputs[kTokens][kDepth];
  };
  static_assert(kSlices * kTokens <= kWeightStride);

  ProductArgs args;

  /// Each step reloads the arguments, as CDNA has too few scalar registers to hold them.
  LATENTKV_DEVICE void operator()() const {
    Shared& shared = *reinterpret_cast<Shared*>(Gpu::shared_memory());
    for (std::int64_t index = Gpu::block(); index < Tile::count(Gpu::reload(args));
         index += Gpu::blocks()) {
      const Tile tile = Tile::at(Gpu::reload(args), index);
      float acc[kTokens] = {};
      for (int step = 0; step < ceil_div(Gpu::reload(args).input_width(), kDepth); ++step) {
        Gpu::reload(*this).stage_weights(tile, step * kDepth, shared);
        Gpu::reload(*this).stage_inputs(tile, step * kDepth, shared);
        Gpu::barrier();
        accumulate(shared, Gpu::reload(tile.tokens), acc);
        Gpu::barrier();
      }
      Gpu::reload(*this).reduce_slices(tile, acc, shared.weights);
    }
  }

 private:
  /// Neighbouring threads load neighbouring values of a stored row, transposed or not.
  LATENTKV_DEVICE void stage_weights(const Tile& tile, int inner, Shared& shared) const {
    const bool transposed = args.transposed;
    const int row_width = transposed ? kColumns : kDepth;
    for (int value = Gpu::thread() * kVecValues; value < kColumns * kDepth;
         value += kThreads * kVecValues) {
      const int row = value / row_width;
      const int col = value % row_width;
      const int offset = transposed ? col * kWeightStride + row : row * kWeightStride + col;
      stage_vec<Gpu>(tile.weights(args), (transposed ? inner : tile.first_column) + row,
                     (transposed ? tile.first_column : inner) + col, shared.weights + offset,
                     transposed ? kWeightStride : 1);
    }
  }

  LATENTKV_DEVICE void stage_inputs(const Tile& tile, int inner, Shared& shared) const {
    static_assert(kTokens * kDepth == kThreads * kVecValues);
    const int token = Gpu::thread() * kVecValues / kDepth;
    const int col = Gpu::thread() * kVecValues % kDepth;
    if (token >= tile.tokens) return;
    const WeightView row = WeightView::dense(args.input.at(tile.first_token + token, tile.head),
                                             args.input.dtype, 1, args.input_width());
    stage_vec<Gpu>(row, 0, inner + col, &shared.inputs[token][col], 1);
  }

  static LATENTKV_DEVICE void accumulate(const Shared& shared, int tokens, float (&acc)[kTokens]) {
    const int first = Gpu::thread() / kColumns * kSliceDepth;
    const int weight_row = Gpu::thread() % kColumns * kWeightStride;
    for (int inner = first; inner < first + kSliceDepth; inner += 4) {
      const Float4 weights = *reinterpret_cast<const Float4*>(&shared.weights[weight_row + inner]);
      LATENTKV_GPU_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        if (token >= tokens) continue;
        const Float4 inputs = *reinterpret_cast<const Float4*>(&shared.inputs[token][inner]);
        LATENTKV_GPU_UNROLL
        for (int index = 0; index < 4; ++index) {
          acc[token] += weights[index] * inputs[index];
        }
      }
    }
  }

  LATENTKV_DEVICE void reduce_slices(const Tile& tile, const float (&acc)[kTokens],
                                     float* partial) const {
    const int thread = Gpu::reload(Gpu::thread());
    const int column = thread % kColumns;
    const int own_slice = thread / kColumns;
    const auto place = [column](int slice, int token) {
      return (slice * kTokens + token) * kColumns + column;
    };
    LATENTKV_GPU_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      partial[place(own_slice, token)] = acc[token];
    }
    Gpu::barrier();
    for (int token = own_slice; token < tile.tokens; token += kSlices) {
      float sum = 0;
      for (int slice = 0; slice < kSlices; ++slice) {
        sum += partial[place(slice, token)];
      }
      tile.template epilogue<Gpu>(args, token, column, sum);
    }
    Gpu::barrier();
  }
};

}  // namespace latentkv::detail::gpu
