// A weight product in f32, for every type of weights and activations.
//
// A block decodes a tile of weights into shared memory, once for all the tile's tokens. A thread
// sums one slice of the depth for one output column, and the slices are added up at the end. The
// order of a sum depends on the weights' shape alone, so results are batch-invariant.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/operations/matmul_tile.hpp"

namespace latentkv::detail::gpu {

struct FloatRun {
  Float4 halves[2];

  constexpr float& operator[](int index) { return halves[index / 4][index % 4]; }
};

/// A whole run at an address that is aligned to its size, or to 16 bytes.
template <class Gpu>
LATENTKV_DEVICE FloatRun load_aligned_run(DType type, const void* address) {
  FloatRun run;
  if (type == DType::f32) {
    run.halves[0] = Gpu::load(static_cast<const Float4*>(address));
    run.halves[1] = Gpu::load(static_cast<const Float4*>(address) + 1);
  } else if (dtype_bytes(type) == 2) {
    const Unit pairs = Gpu::load(static_cast<const Unit*>(address));
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kRunValues; ++index) {
      run[index] = type == DType::f16 ? unpack<Gpu, DType::f16>(pairs[index / 2], index % 2)
                                      : unpack<Gpu, DType::bf16>(pairs[index / 2], index % 2);
    }
  } else {
    const auto words = Gpu::load(static_cast<const Vector<std::uint32_t, 2>*>(address));
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kRunValues; ++index) {
      const auto code = static_cast<std::uint8_t>(words[index / 4] >> (index % 4 * 8));
      run[index] = type == DType::fp8_e4m3 ? e4m3_to_float(code) : e4m3fnuz_to_float(code);
    }
  }
  return run;
}

/// Decodes the run from [row, col] of `matrix` to target[0], target[step] and so on. What lies
/// outside the matrix is zero. With a step of 1, `target` is aligned to 16 bytes.
template <class Gpu>
LATENTKV_DEVICE void stage_run(const WeightView& matrix, int row, int col, float* target,
                               int step) {
  const int count = row < matrix.rows ? least(matrix.cols - col, kRunValues) : 0;
  const int alignment = least(kRunValues * dtype_bytes(matrix.dtype), kUnitBytes);
  const bool has_one_scale =
      matrix.scales == nullptr ||
      (matrix.first_col + col) % matrix.block_cols + kRunValues <= matrix.block_cols;
  if (count < kRunValues || !has_one_scale || !is_aligned(matrix.at(row, col), alignment)) {
    LATENTKV_GPU_NO_UNROLL
    for (int index = 0; index < kRunValues; ++index, target += step) {
      *target = index >= count ? 0
                               : load_element(matrix.dtype, matrix.at(row, col), index) *
                                     matrix.scale_at(row, col + index);
    }
    return;
  }

  FloatRun run = load_aligned_run<Gpu>(matrix.dtype, matrix.at(row, col));
  const float scale = matrix.scale_at(row, col);
  LATENTKV_GPU_UNROLL
  for (int index = 0; index < kRunValues; ++index) {
    run[index] *= scale;
  }
  if (step == 1) {
    *reinterpret_cast<FloatRun*>(target) = run;
    return;
  }
  LATENTKV_GPU_UNROLL
  for (int index = 0; index < kRunValues; ++index, target += step) {
    *target = run[index];
  }
}

template <class Gpu>
struct PlainProductKernel {
  static constexpr int kThreads = 256;
  static constexpr int kTokens = 16;
  static constexpr int kColumns = 32;
  static constexpr int kDepth = 128;
  static constexpr int kSlices = kThreads / kColumns;
  static constexpr int kSliceDepth = kDepth / kSlices;
  /// The padding puts neighbouring columns' weights in different banks.
  static constexpr int kWeightStride = kDepth + 4;
  using Tile = ProductTile<kTokens, kColumns>;

  struct Shared {
    /// [kColumns, kWeightStride], and after the last step the sums [kSlices, kTokens, kColumns].
    float weights[kColumns * kWeightStride];
    float inputs[kTokens][kDepth];
  };
  static_assert(kSlices * kTokens <= kWeightStride);

  ProductArgs args;

  LATENTKV_DEVICE void operator()() const {
    Shared& shared = *reinterpret_cast<Shared*>(Gpu::shared_memory());
    for (std::int64_t index = Gpu::block(); index < Tile::count(args); index += Gpu::blocks()) {
      const Tile tile = Tile::at(args, index);
      float sums[kTokens] = {};
      for (int step = 0; step < ceil_div(args.input_width(), kDepth); ++step) {
        stage_weights(tile, step * kDepth, shared);
        stage_inputs(tile, step * kDepth, shared);
        Gpu::barrier();
        accumulate(shared, tile.tokens, sums);
        Gpu::barrier();
      }
      add_up_slices(tile, sums, shared.weights);
    }
  }

 private:
  /// Neighbouring threads take neighbouring runs of a stored row, whichever way that lies.
  LATENTKV_DEVICE void stage_weights(const Tile& tile, int inner, Shared& shared) const {
    const bool transposed = args.transposed;
    const int row_width = transposed ? kColumns : kDepth;
    for (int value = Gpu::thread() * kRunValues; value < kColumns * kDepth;
         value += kThreads * kRunValues) {
      const int row = value / row_width;
      const int col = value % row_width;
      const int offset = transposed ? col * kWeightStride + row : row * kWeightStride + col;
      stage_run<Gpu>(tile.weights, (transposed ? inner : tile.first_column) + row,
                     (transposed ? tile.first_column : inner) + col, shared.weights + offset,
                     transposed ? kWeightStride : 1);
    }
  }

  LATENTKV_DEVICE void stage_inputs(const Tile& tile, int inner, Shared& shared) const {
    static_assert(kTokens * kDepth == kThreads * kRunValues);
    const int token = Gpu::thread() * kRunValues / kDepth;
    const int col = Gpu::thread() * kRunValues % kDepth;
    if (token >= tile.tokens) return;
    const WeightView row = WeightView::dense(args.input.at(tile.first_token + token, tile.head),
                                             args.input.dtype, 1, args.input_width());
    stage_run<Gpu>(row, 0, inner + col, &shared.inputs[token][col], 1);
  }

  static LATENTKV_DEVICE void accumulate(const Shared& shared, int tokens, float (&sums)[kTokens]) {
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
          sums[token] += weights[index] * inputs[index];
        }
      }
    }
  }

  LATENTKV_DEVICE void add_up_slices(const Tile& tile, const float (&sums)[kTokens],
                                     float* partial) const {
    const int column = Gpu::thread() % kColumns;
    const int own_slice = Gpu::thread() / kColumns;
    const auto place = [column](int slice, int token) {
      return (slice * kTokens + token) * kColumns + column;
    };
    LATENTKV_GPU_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      partial[place(own_slice, token)] = sums[token];
    }
    Gpu::barrier();
    for (int token = own_slice; token < tile.tokens; token += kSlices) {
      float sum = 0;
      for (int slice = 0; slice < kSlices; ++slice) {
        sum += partial[place(slice, token)];
      }
      tile.template finish<Gpu>(args, token, column, sum);
    }
    Gpu::barrier();
  }
};

}  // namespace latentkv::detail::gpu
