// A weight product on matrix cores, for 16-bit inputs and weights of one type. Sums are f32.
//
// A block copies a tile of weights and of inputs into shared memory as they are stored. Each warp
// then has 16 output columns, for all the tile's tokens. Results are batch-invariant.
#pragma once

#include <cstdint>

#include "gpu/mma.hpp"
#include "gpu/operations/matmul_tile.hpp"

namespace latentkv::detail::gpu {

/// Copies a run of 16-bit values to shared memory, with zeros from value `count` on. `source` may
/// have any alignment.
template <class Gpu>
LATENTKV_DEVICE void copy_run(const void* source, int count, std::uint16_t* target) {
  if (count >= kRunValues && is_aligned(source, kUnitBytes)) {
    Unit* const unit = reinterpret_cast<Unit*>(target);
    if constexpr (Gpu::kFamily == Family::nvidia) {
      Gpu::copy_async(unit, static_cast<const Unit*>(source), /*wanted=*/true);
    } else {
      Gpu::store(unit, Gpu::load(static_cast<const Unit*>(source)));
    }
    return;
  }
  LATENTKV_GPU_NO_UNROLL
  for (int index = 0; index < kRunValues; ++index) {
    target[index] = index < count ? read_unaligned<std::uint16_t>(source, index) : std::uint16_t{0};
  }
}

template <class Gpu>
struct MatrixProductKernel {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * Gpu::kLanes;
  static constexpr int kTokenBlocks = 4;
  static constexpr int kTokens = kTokenBlocks * kBlock;
  static constexpr int kColumns = kWarps * kBlock;
  static constexpr int kDepth = 128;
  /// Rows are padded by one run, which puts neighbouring ones in different banks.
  static constexpr int kDepthStride = kDepth + kRunValues;
  static constexpr int kColumnStride = kColumns + kRunValues;
  using Tile = ProductTile<kTokens, kColumns>;
  using Sums = typename Matrix<Gpu>::Sums;

  struct Shared {
    /// [kColumns, kDepthStride]; transposed, [kDepth, kColumnStride].
    std::uint16_t weights[most(kColumns * kDepthStride, kDepth* kColumnStride)];
    std::uint16_t inputs[kTokens][kDepthStride];
  };

  ProductArgs args;

  static constexpr bool suits(const ProductArgs& product) {
    const WeightView& weights = product.weights;
    return dtype_bytes(weights.dtype) == 2 && weights.dtype == product.input.dtype &&
           weights.scales == nullptr;
  }

  LATENTKV_DEVICE void operator()() const {
    Shared& shared = *reinterpret_cast<Shared*>(Gpu::shared_memory());
    for (std::int64_t index = Gpu::block(); index < Tile::count(args); index += Gpu::blocks()) {
      const Tile tile = Tile::at(args, index);
      Sums sums[kTokenBlocks] = {};
      for (int step = 0; step < ceil_div(args.input_width(), kDepth); ++step) {
        stage_weights(tile, step * kDepth, shared);
        stage_inputs(tile, step * kDepth, shared);
        if constexpr (Gpu::kFamily == Family::nvidia) {
          Gpu::commit_copies();
          Gpu::template wait_copies<0>();
        }
        Gpu::barrier();
        accumulate(shared, tile.tokens, least(args.input_width() - step * kDepth, kDepth), sums);
        Gpu::barrier();
      }
      write_sums(tile, sums);
    }
  }

 private:
  static LATENTKV_DEVICE int lane() { return Gpu::thread() % Gpu::kLanes; }
  static LATENTKV_DEVICE int warp_column() { return Gpu::thread() / Gpu::kLanes * kBlock; }

  LATENTKV_DEVICE void stage_weights(const Tile& tile, int inner, Shared& shared) const {
    const WeightView& weights = tile.weights;
    const int row_width = args.transposed ? kColumns : kDepth;
    const int first_row = args.transposed ? inner : tile.first_column;
    const int first_col = args.transposed ? tile.first_column : inner;
    for (int value = Gpu::thread() * kRunValues; value < kColumns * kDepth;
         value += kThreads * kRunValues) {
      const int row = value / row_width;
      const int col = value % row_width;
      const int count = row < weights.rows - first_row ? weights.cols - first_col - col : 0;
      const int offset = row * (row_width + kRunValues) + col;
      copy_run<Gpu>(count > 0 ? weights.at(first_row + row, first_col + col) : nullptr, count,
                    &shared.weights[offset]);
    }
  }

  /// Rows beyond the tile's tokens keep what they held, which reaches only sums that nobody writes.
  LATENTKV_DEVICE void stage_inputs(const Tile& tile, int inner, Shared& shared) const {
    for (int value = Gpu::thread() * kRunValues; value < tile.tokens * kDepth;
         value += kThreads * kRunValues) {
      const int token = value / kDepth;
      const int col = value % kDepth;
      const int count = args.input_width() - inner - col;
      copy_run<Gpu>(
          count > 0 ? args.input.at(tile.first_token + token, tile.head, inner + col) : nullptr,
          count, &shared.inputs[token][col]);
    }
  }

  LATENTKV_DEVICE void accumulate(const Shared& shared, int tokens, int depth,
                                  Sums (&sums)[kTokenBlocks]) const {
    using Cores = Matrix<Gpu>;
    for (int inner = 0; inner < depth; inner += kBlock) {
      const int along_columns = inner * kColumnStride + warp_column();
      const int along_depth = warp_column() * kDepthStride + inner;
      const auto weights =
          args.transposed
              ? Cores::load_transposed(&shared.weights[along_columns], kColumnStride, lane())
              : Cores::load(&shared.weights[along_depth], kDepthStride, lane());
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kTokenBlocks; ++block) {
        const int first_token = block * kBlock;
        if (first_token >= tokens) continue;
        const auto inputs = Cores::load(&shared.inputs[first_token][inner], kDepthStride, lane());
        if (args.input.dtype == DType::f16) {
          Cores::template multiply<DType::f16>(sums[block], inputs, weights);
        } else {
          Cores::template multiply<DType::bf16>(sums[block], inputs, weights);
        }
      }
    }
  }

  LATENTKV_DEVICE void write_sums(const Tile& tile, const Sums (&sums)[kTokenBlocks]) const {
    using Cores = Matrix<Gpu>;
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kTokenBlocks; ++block) {
      LATENTKV_GPU_UNROLL
      for (int row = 0; row < Cores::kLaneRows; ++row) {
        LATENTKV_GPU_UNROLL
        for (int index = 0; index < Cores::kLaneColumns; ++index) {
          const int token = block * kBlock + Cores::row(lane(), row);
          const int column =
              warp_column() + Cores::column_at(Cores::first_position(lane()) + index);
          tile.template finish<Gpu>(args, token, column, sums[block].at[row][index]);
        }
      }
    }
  }
};

}  // namespace latentkv::detail::gpu
