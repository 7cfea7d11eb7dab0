// The kernel that runs a FusedOps in one launch: matmuls on matrix cores, and beside them the small
// row operations that do not depend on them (horizontal fusion).
#pragma once

#include <cstdint>

#include "gpu/operations/batch_setup.hpp"
#include "gpu/operations/cache_access.hpp"
#include "gpu/operations/mma_matmul.hpp"
#include "gpu/operations/transform.hpp"

namespace latentkv::detail::gpu {

/// Every member may be left empty. Rows are dealt from the first block on and tiles from the last
/// block back, so that the two run side by side where the grid has room for both.
template <class Gpu>
struct MmaMatmulKernel {
  using Product = MmaProduct<Gpu>;
  using Shared = typename Product::Shared;
  static constexpr int kThreads = Product::kThreads;
  static_assert(kThreads >= kRowThreads);

  Product products[FusedOps::kMaxProducts];
  WriteKernel<Gpu> write;
  TransformKernel<Gpu> transform;
  PaddingKernel<Gpu> padding;

  /// The blocks that would each have one tile, or one row for each of their warps.
  constexpr std::int64_t useful_blocks() const {
    const std::int64_t rows = max(write.tokens * write.cache.num_head_rows(), transform.rows());
    std::int64_t blocks = max<std::int64_t>(ceil_div(rows, Warp<Gpu>::kInBlock), padding.blocks());
    for (const Product& product : products) {
      blocks += product.tiles;
    }
    return blocks;
  }

  LATENTKV_DEVICE void operator()() const {
    std::int64_t tile = Gpu::blocks() - 1 - Gpu::block();
    LATENTKV_GPU_NO_UNROLL
    for (int index = 0; index < FusedOps::kMaxProducts; ++index) {
      for (; tile < Gpu::reload(*this).products[index].tiles; tile += Gpu::blocks()) {
        Gpu::reload(*this).products[index].compute(tile);
      }
      tile -= Gpu::reload(*this).products[index].tiles;
    }
    if (Gpu::uniform(Gpu::thread() / kRowThreads) != 0) return;
    Gpu::reload(*this).padding();
    Gpu::reload(*this).transform();
    // It comes last because it needs all of CDNA's scalar registers.
    Gpu::reload(*this).write();
  }
};

}  // namespace latentkv::detail::gpu
