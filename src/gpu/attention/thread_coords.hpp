// Which rows, columns and keys a thread of the matrix kernel works on.
#pragma once

#include "gpu/attention/softmax.hpp"
#include "gpu/mma.hpp"

namespace latentkv::detail::gpu {

/// Each part of a step makes its own, so that none stays in registers.
template <class Gpu, class Tiling>
class ThreadRole {
 public:
  LATENTKV_DEVICE int lane() const { return static_cast<int>(thread_ % Gpu::kLanes); }
  LATENTKV_DEVICE int slice() const { return static_cast<int>(warp() % Tiling::kSlices); }
  /// The first row of one of this warp's row blocks.
  LATENTKV_DEVICE int first_row(int block) const {
    const unsigned group = Tiling::kRows == Tiling::kWarpRows ? 0 : warp() / Tiling::kSlices;
    return static_cast<int>(group) * Tiling::kWarpRows + block * kBlock;
  }
  /// One of this lane's rows in a block of sums.
  LATENTKV_DEVICE int sum_row(int block, int index) const {
    return first_row(block) + Matrix<Gpu>::row(lane(), index);
  }

  LATENTKV_DEVICE int softmax_row() const { return static_cast<int>(thread_ / kLanesPerRow); }
  LATENTKV_DEVICE int row_lane() const { return static_cast<int>(thread_ % kLanesPerRow); }
  /// A lane has four positions of each key block: this is the key of its logit `index`.
  LATENTKV_DEVICE int key_of(int index) const {
    return index / 4 * kBlock + Matrix<Gpu>::column_at(row_lane() * 4 + index % 4);
  }

 private:
  LATENTKV_DEVICE unsigned warp() const { return thread_ / Gpu::kLanes; }

  unsigned thread_ = Gpu::anew(Gpu::thread());
};

}  // namespace latentkv::detail::gpu
