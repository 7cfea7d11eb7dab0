// A matmul in f32, for every type of weights and activations.
//
// A block dequantises a tile of weights into shared memory, once for all the tile's tokens. A
// thread accumulates one split of K for one output column, and the epilogue adds up the splits. The
// order of summation depends only on the weights' shape, so results are batch-invariant.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/operations/matmul_loads.hpp"
#include "gpu/operations/matmul_tile.hpp"

namespace latentkv::detail::gpu {

/// Dequantises eight values from [row, col] of `matrix` to target[0], target[step] and so on.
/// Values outside the matrix are zero. With a step of 1, `target` is aligned to 16 bytes.
template <class Gpu>
LATENTKV_DEVICE void stage_vec(const WeightView& matrix, int row, int col, float* target,
                               int step) {
  if (!is_aligned_vec(matrix, row, col)) {
    LATENTKV_GPU_NO_UNROLL
    for (int index = 0; index < kVecValues; ++index, target += step) {
      *target = load_one_of_vec(matrix, row, col, index);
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
  static constexpr int kSplits = kThreads / kColumns;
  static constexpr int kSplitDepth = kDepth / kSplits;
  /// The padding puts neighbouring columns' weights in different banks.
  static constexpr int kWeightStride = kDepth + 4;
  using Tile = MatmulTile<kTokens, kColumns>;

  struct Shared {
    /// [kColumns, kWeightStride]. The epilogue reuses it as [kSplits, kTokens, kColumns].
    float weights[kColumns * kWeightStride];
    float inputs[kTokens][kDepth];
  };
  static_assert(kSplits * kTokens <= kWeightStride);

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
      Gpu::reload(*this).reduce_splits(tile, acc, shared.weights);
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
    const int first = Gpu::thread() / kColumns * kSplitDepth;
    const int weight_row = Gpu::thread() % kColumns * kWeightStride;
    for (int inner = first; inner < first + kSplitDepth; inner += 4) {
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

  LATENTKV_DEVICE void reduce_splits(const Tile& tile, const float (&acc)[kTokens],
                                     float* partial) const {
    const int thread = Gpu::reload(Gpu::thread());
    const int column = thread % kColumns;
    const int own_split = thread / kColumns;
    const auto place = [column](int split, int token) {
      return (split * kTokens + token) * kColumns + column;
    };
    LATENTKV_GPU_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      partial[place(own_split, token)] = acc[token];
    }
    Gpu::barrier();
    for (int token = own_split; token < tile.tokens; token += kSplits) {
      float sum = 0;
      for (int split = 0; split < kSplits; ++split) {
        sum += partial[place(split, token)];
      }
      tile.template epilogue<Gpu>(args, token, column, sum);
    }
    Gpu::barrier();
  }
};

}  // namespace latentkv::detail::gpu
