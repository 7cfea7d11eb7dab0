// Which rows, columns and keys a thread of the MMA kernel works on.
#pragma once

#include "gpu/attention/softmax.hpp"
#include "gpu/mma.hpp"

namespace latentkv::detail::gpu {

/// Each phase of the main loop recomputes these from the thread index, to save registers.
template <class Gpu, class Tiling>
class ThreadCoords {
 public:
  LATENTKV_DEVICE int lane() const { return static_cast<int>(thread_ % Gpu::kLanes); }
  LATENTKV_DEVICE int slice() const { return static_cast<int>(warp() % Tiling::kSlices); }
  /// The first row of one of this warp's row blocks.
  LATENTKV_DEVICE int first_row(int block) const {
    const unsigned group = Tiling::kRows == Tiling::kWarpRows ? 0 : warp() / Tiling::kSlices;
    return static_cast<int>(group) * Tiling::kWarpRows + block * kMmaSize;
  }
  /// The row of one of this lane's accumulators.
  LATENTKV_DEVICE int acc_row(int block, int index) const {
    return first_row(block) + WarpMma<Gpu>::row(lane(), index);
  }

  LATENTKV_DEVICE int softmax_row() const { return static_cast<int>(thread_ / kLanesPerRow); }
  LATENTKV_DEVICE int row_lane() const { return static_cast<int>(thread_ % kLanesPerRow); }
  /// The key, within the tile, of this lane's logit `index`. A lane has four of every 16 keys.
  LATENTKV_DEVICE int key_of(int index) const {
    return index / 4 * kMmaSize + WarpMma<Gpu>::column_at(row_lane() * 4 + index % 4);
  }

 private:
  LATENTKV_DEVICE unsigned warp() const { return thread_ / Gpu::kLanes; }

  unsigned thread_ = Gpu::reload(Gpu::thread());
};

}  // namespace latentkv::detail::gpu
