// A matmul on matrix cores, for inputs and weights of the same 16-bit type. Accumulates in f32.
//
// A block copies a tile of weights and a tile of inputs into shared memory, unconverted. Each warp
// computes 16 output columns for all the tile's tokens. Results are batch-invariant.
#pragma once

#include <cstdint>

#include "gpu/mma.hpp"
#include "gpu/operations/matmul_tile.hpp"

namespace latentkv::detail::gpu {

/// Copies eight 16-bit values to shared memory, with zeros from value `count` on. `source` may have
/// any alignment.
template <class Gpu>
LATENTKV_DEVICE void copy_vec(const void* source, int count, std::uint16_t* target) {
  if (count >= kVecValues && is_aligned(source, kVecBytes)) {
    Vec16B* const vec = reinterpret_cast<Vec16B*>(target);
    if constexpr (Gpu::kArch == Arch::nvidia) {
      Gpu::copy_async(vec, static_cast<const Vec16B*>(source), /*wanted=*/true);
    } else {
      Gpu::store(vec, Gpu::load(static_cast<const Vec16B*>(source)));
    }
    return;
  }
  LATENTKV_GPU_NO_UNROLL
  for (int index = 0; index < kVecValues; ++index) {
    target[index] = index < count ? read_unaligned<std::uint16_t>(source, index) : std::uint16_t{0};
  }
}

template <class Gpu>
struct MmaMatmulKernel {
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
  };

  ProductArgs args;

  static constexpr bool supports(const ProductArgs& product) {
    const WeightView& weights = product.weights;
    return dtype_bytes(weights.dtype) == 2 && weights.dtype == product.input.dtype &&
           weights.scales == nullptr;
  }

  LATENTKV_DEVICE void operator()() const {
    Shared& shared = *reinterpret_cast<Shared*>(Gpu::shared_memory());
    for (std::int64_t index = Gpu::block(); index < Tile::count(args); index += Gpu::blocks()) {
      const Tile tile = Tile::at(args, index);
      Accumulator acc[kTokenBlocks] = {};
      for (int step = 0; step < ceil_div(args.input_width(), kDepth); ++step) {
        stage_weights(tile, step * kDepth, shared);
        stage_inputs(tile, step * kDepth, shared);
        if constexpr (Gpu::kArch == Arch::nvidia) {
          Gpu::commit_copies();
          Gpu::template wait_copies<0>();
        }
        Gpu::barrier();
        accumulate(shared, tile.tokens, min(args.input_width() - step * kDepth, kDepth), acc);
        Gpu::barrier();
      }
      epilogue(tile, acc);
    }
  }

 private:
  static LATENTKV_DEVICE int lane() { return Gpu::thread() % Gpu::kLanes; }
  static LATENTKV_DEVICE int warp_column() { return Gpu::thread() / Gpu::kLanes * kMmaSize; }

  LATENTKV_DEVICE void stage_weights(const Tile& tile, int inner, Shared& shared) const {
    const WeightView weights = tile.weights(args);
    const int row_width = args.transposed ? kColumns : kDepth;
    const int first_row = args.transposed ? inner : tile.first_column;
    const int first_col = args.transposed ? tile.first_column : inner;
    for (int value = Gpu::thread() * kVecValues; value < kColumns * kDepth;
         value += kThreads * kVecValues) {
      const int row = value / row_width;
      const int col = value % row_width;
      const int count = row < weights.rows - first_row ? weights.cols - first_col - col : 0;
      const int offset = row * (row_width + kVecValues) + col;
      copy_vec<Gpu>(count > 0 ? weights.at(first_row + row, first_col + col) : nullptr, count,
                    &shared.weights[offset]);
    }
  }

  /// Rows beyond the tile's tokens keep stale data, which reaches only outputs that are not stored.
  LATENTKV_DEVICE void stage_inputs(const Tile& tile, int inner, Shared& shared) const {
    for (int value = Gpu::thread() * kVecValues; value < tile.tokens * kDepth;
         value += kThreads * kVecValues) {
      const int token = value / kDepth;
      const int col = value % kDepth;
      const int count = args.input_width() - inner - col;
      copy_vec<Gpu>(
          count > 0 ? args.input.at(tile.first_token + token, tile.head, inner + col) : nullptr,
          count, &shared.inputs[token][col]);
    }
  }

  LATENTKV_DEVICE void accumulate(const Shared& shared, int tokens, int depth,
                                  Accumulator (&acc)[kTokenBlocks]) const {
    using Mma = WarpMma<Gpu>;
    for (int inner = 0; inner < depth; inner += kMmaSize) {
      const int along_columns = inner * kColumnStride + warp_column();
      const int along_depth = warp_column() * kDepthStride + inner;
      const auto weights =
          args.transposed
              ? Mma::load_transposed(&shared.weights[along_columns], kColumnStride, lane())
              : Mma::load(&shared.weights[along_depth], kDepthStride, lane());
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kTokenBlocks; ++block) {
        const int first_token = block * kMmaSize;
        if (first_token >= tokens) continue;
        const auto inputs = Mma::load(&shared.inputs[first_token][inner], kDepthStride, lane());
        if (args.input.dtype == DType::f16) {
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
