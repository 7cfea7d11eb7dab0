// A matmul on matrix cores, in f16 or bf16. Accumulates in f32.
//
// A block loads a tile of weights and a tile of inputs into shared memory. Values of the compute
// type are copied; others are dequantised and rounded on the way, so weights stay in their stored
// type. Each warp computes 16 output columns for all the tile's tokens. Results are
// batch-invariant.
#pragma once

#include <cmath>
#include <cstdint>

#include "gpu/mma.hpp"
#include "gpu/operations/matmul_loads.hpp"
#include "gpu/operations/matmul_tile.hpp"

namespace latentkv::detail::gpu {

/// One product of an MmaMatmulKernel.
template <class Gpu>
struct MmaProduct {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * Gpu::kLanes;
  static constexpr int kTokenBlocks = 4;
  static constexpr int kTokens = kTokenBlocks * kMmaSize;
  static constexpr int kColumns = kWarps * kMmaSize;
  static constexpr int kDepth = 128;
  /// Rows are padded by 16 bytes, so that neighbouring rows start in different banks.
  static constexpr int kDepthStride = kDepth + kVecValues;
  static constexpr int kColumnStride = kColumns + kVecValues;
  using Tile = MatmulTile<kTokens, kColumns>;
  using Accumulator = typename WarpMma<Gpu>::Accumulator;

  struct Shared {
    /// [kColumns, kDepthStride]; transposed, [kDepth, kColumnStride].
    std::uint16_t weights[max(kColumns * kDepthStride, kDepth* kColumnStride)];
    std::uint16_t inputs[kTokens][kDepthStride];
    float inverse_rms[kTokens];
  };

  ProductArgs args;
  std::int64_t tiles = 0;
  DType type = DType::bf16;  ///< The compute type.
  /// Unless null, the inputs pass through an RMSNorm with these weights. Their rows then consist of
  /// whole, aligned vectors.
  const float* norm_weight = nullptr;
  float norm_epsilon = 0;

  static constexpr MmaProduct of(const ProductArgs& product, DType compute_type) {
    return {product, Tile::count(product), compute_type};
  }

  /// The whole block calls it. Each step reloads the arguments, as CDNA has too few scalar
  /// registers to hold them.
  LATENTKV_DEVICE void compute(std::int64_t index) const {
    const Tile tile = Tile::at(args, index);
    if (norm_weight != nullptr) {
      compute_inverse_rms(tile);
      Gpu::barrier();
    }
    Accumulator acc[kTokenBlocks] = {};
    for (int inner = 0; inner < Gpu::reload(args).input_width();) {
      Gpu::reload(*this).stage_weights(tile, inner);
      Gpu::reload(*this).stage_inputs(tile, inner);
      if constexpr (Gpu::kArch == Arch::nvidia) {
        Gpu::cp_async_commit();
        Gpu::template cp_async_wait<0>();
      }
      Gpu::barrier();
      const int depth = min(Gpu::reload(args).input_width() - inner, kDepth);
      Gpu::reload(*this).accumulate(tile.tokens, depth, acc);
      Gpu::barrier();
      inner += depth;
    }
    Gpu::reload(*this).epilogue(tile, acc);
  }

 private:
  /// This many neighbouring lanes load one token's inputs.
  static constexpr int kLanesPerToken = kDepth / kVecValues;

  static LATENTKV_DEVICE Shared& shared() {
    return *reinterpret_cast<Shared*>(Gpu::shared_memory());
  }
  /// Reloaded, so that the lane masks that depend on it are not all held across the loops.
  static LATENTKV_DEVICE int thread() { return Gpu::reload(Gpu::thread()); }
  static LATENTKV_DEVICE int lane() { return thread() % Gpu::kLanes; }
  static LATENTKV_DEVICE int warp_column() { return thread() / Gpu::kLanes * kMmaSize; }

  /// The tile's inputs, as a matrix [tokens, input width].
  LATENTKV_DEVICE WeightView input_matrix(const Tile& tile) const {
    return {args.input.at(tile.first_token, tile.head), args.input.dtype, args.input.token_stride,
            tile.tokens, args.input_width()};
  }

  LATENTKV_DEVICE void compute_inverse_rms(const Tile& tile) const {
    const WeightView inputs = input_matrix(tile);
    for (int first = 0; first < tile.tokens; first += kThreads / kLanesPerToken) {
      const int token = first + thread() / kLanesPerToken;
      float squares = 0;
      for (int col = thread() % kLanesPerToken * kVecValues;
           token < tile.tokens && col < inputs.cols; col += kDepth) {
        Floatx8 values = load_aligned_vec<Gpu>(inputs.dtype, inputs.at(token, col));
        LATENTKV_GPU_UNROLL
        for (int index = 0; index < kVecValues; ++index) {
          squares += values[index] * values[index];
        }
      }
      const float mean =
          warp_reduce_sum<Gpu, kLanesPerToken>(squares) / static_cast<float>(inputs.cols);
      if (thread() % kLanesPerToken == 0) {
        shared().inverse_rms[token] = 1 / std::sqrt(mean + norm_epsilon);
      }
    }
  }

  /// Stores the eight values from [row, col] of `matrix` in the compute type, with zeros outside
  /// the matrix. `normalises` applies the norm.
  LATENTKV_DEVICE void stage_vec(const WeightView& matrix, int row, int col, bool normalises,
                                 std::uint16_t* target) const {
    Vec16B* const vec = reinterpret_cast<Vec16B*>(target);
    if (values_in_vec(matrix, row, col) <= 0) return Gpu::store(vec, Vec16B{});
    if (!is_aligned_vec(matrix, row, col)) {
      LATENTKV_GPU_NO_UNROLL
      for (int index = 0; index < kVecValues; ++index) {
        store_float<Gpu>(type, target, index, load_one_of_vec(matrix, row, col, index));
      }
      return;
    }
    const void* const source = matrix.at(row, col);
    if (matrix.dtype == type && matrix.scales == nullptr && !normalises) {
      if constexpr (Gpu::kArch == Arch::nvidia) {
        return Gpu::copy_async(vec, static_cast<const Vec16B*>(source), /*wanted=*/true);
      } else {
        return Gpu::store(vec, Gpu::load(static_cast<const Vec16B*>(source)));
      }
    }
    Floatx8 values = load_aligned_vec<Gpu>(matrix.dtype, source);
    const float scale = normalises ? shared().inverse_rms[row] : matrix.scale_at(row, col);
    Vec16B rounded;
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kVecValues; ++index) {
      values[index] *= scale;
      if (normalises) values[index] *= norm_weight[col + index];
      if (index % 2 == 1) rounded[index / 2] = pack_as<Gpu>(type, values[index - 1], values[index]);
    }
    Gpu::store(vec, rounded);
  }

  LATENTKV_DEVICE void stage_weights(const Tile& tile, int inner) const {
    const int row_width = args.transposed ? kColumns : kDepth;
    const int first_row = args.transposed ? inner : tile.first_column;
    const int first_col = args.transposed ? tile.first_column : inner;
    const int col = thread() * kVecValues % row_width;
    LATENTKV_GPU_NO_UNROLL
    for (int row = thread() * kVecValues / row_width; row < kColumns * kDepth / row_width;
         row += kThreads * kVecValues / row_width) {
      const int offset = row * (row_width + kVecValues) + col;
      const MmaProduct& own = Gpu::reload(*this);
      own.stage_vec(tile.weights(own.args), first_row + row, first_col + col, /*normalises=*/false,
                    &shared().weights[offset]);
    }
  }

  /// Rows beyond the tile's tokens keep stale data, which reaches only outputs that are not stored.
  LATENTKV_DEVICE void stage_inputs(const Tile& tile, int inner) const {
    const int col = thread() % kLanesPerToken * kVecValues;
    LATENTKV_GPU_NO_UNROLL
    for (int token = thread() / kLanesPerToken; token < tile.tokens;
         token += kThreads / kLanesPerToken) {
      const MmaProduct& own = Gpu::reload(*this);
      own.stage_vec(own.input_matrix(tile), token, inner + col, own.norm_weight != nullptr,
                    &shared().inputs[token][col]);
    }
  }

  LATENTKV_DEVICE void accumulate(int tokens, int depth, Accumulator (&acc)[kTokenBlocks]) const {
    using Mma = WarpMma<Gpu>;
    for (int inner = 0; inner < depth; inner += kMmaSize) {
      const int along_columns = inner * kColumnStride + warp_column();
      const int along_depth = warp_column() * kDepthStride + inner;
      const auto weights =
          args.transposed
              ? Mma::load_transposed(&shared().weights[along_columns], kColumnStride, lane())
              : Mma::load(&shared().weights[along_depth], kDepthStride, lane());
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kTokenBlocks; ++block) {
        const int first_token = block * kMmaSize;
        if (first_token >= tokens) continue;
        const auto inputs = Mma::load(&shared().inputs[first_token][inner], kDepthStride, lane());
        if (type == DType::f16) {
          Mma::template multiply<DType::f16>(acc[block], inputs, weights);
        } else {
          Mma::template multiply<DType::bf16>(acc[block], inputs, weights);
        }
      }
    }
  }

  LATENTKV_DEVICE void epilogue(const Tile& tile, const Accumulator (&acc)[kTokenBlocks]) const {
    using Mma = WarpMma<Gpu>;
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kTokenBlocks; ++block) {
      LATENTKV_GPU_UNROLL
      for (int row = 0; row < Mma::kLaneRows; ++row) {
        LATENTKV_GPU_UNROLL
        for (int index = 0; index < Mma::kLaneColumns; ++index) {
          const int token = block * kMmaSize + Mma::row(lane(), row);
          const int column = warp_column() + Mma::column_at(Mma::first_position(lane()) + index);
          tile.template epilogue<Gpu>(args, token, column, acc[block].at[row][index]);
        }
      }
    }
  }
};

}  // namespace latentkv::detail::gpu
