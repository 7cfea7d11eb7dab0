// Warp-wide and block-wide cooperation for the operations' kernels.
#pragma once

#include <bit>
#include <cstdint>

#include "gpu/device.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv::detail::gpu {

/// The block size of a kernel that gives each row to a warp.
inline constexpr int kRowThreads = 128;

/// A warp as a thread group (detail/core/thread_group.hpp). The grid's warps stride
/// over the rows.
template <class Gpu>
struct Warp {
  static constexpr int kInBlock = kRowThreads / Gpu::kLanes;

  constexpr int rank() const { return lane; }
  constexpr int size() const { return Gpu::kLanes; }
  LATENTKV_DEVICE float max(float value) const { return warp_reduce_max<Gpu>(value); }

  LATENTKV_DEVICE double sum(double value) const {
    for (int mask = 1; mask < Gpu::kLanes; mask *= 2) {
      const auto bits = std::bit_cast<std::uint64_t>(value);
      const std::uint64_t low = Gpu::shuffle_xor(static_cast<std::uint32_t>(bits), mask);
      const std::uint64_t high = Gpu::shuffle_xor(static_cast<std::uint32_t>(bits >> 32), mask);
      value += std::bit_cast<double>(high << 32 | low);
    }
    return value;
  }

  static LATENTKV_DEVICE Warp this_warp() { return of(Gpu::thread(), Gpu::blocks()); }

  /// As `this_warp`, but nothing that depends on it is hoisted out of a loop.
  static LATENTKV_DEVICE Warp reloaded() {
    return of(Gpu::reload(Gpu::thread()), Gpu::reload(Gpu::blocks()));
  }

  static LATENTKV_DEVICE Warp of(int thread, int blocks) {
    return {thread % Gpu::kLanes, std::int64_t{Gpu::block()} * kInBlock + thread / Gpu::kLanes,
            std::int64_t{blocks} * kInBlock};
  }

  int lane;
  std::int64_t first_row;
  std::int64_t row_step;
};

/// Queues a kernel of `kRowThreads` with a warp for each of `rows`, or as many as fill the chip.
template <class Api, class Kernel>
Status launch_warp_per_row(const Device<Api>& device, const Kernel& kernel, std::int64_t rows,
                           Stream stream) {
  const int blocks = device.grid_size_for(ceil_div(rows, Warp<typename Api::Gpu>::kInBlock));
  return device.launch(kernel, blocks, 0, stream);
}

/// The sum over a block of `Threads`, returned to every thread. `warp_sums` is shared memory with
/// an entry for each warp, and may be reused on return.
template <class Gpu, int Threads>
LATENTKV_DEVICE int block_reduce_sum(int value, int* warp_sums) {
  value = warp_reduce_sum<Gpu>(value);
  if (Gpu::thread() % Gpu::kLanes == 0) warp_sums[Gpu::thread() / Gpu::kLanes] = value;
  Gpu::barrier();
  int sum = 0;
  for (int warp = 0; warp < Threads / Gpu::kLanes; ++warp) {
    sum += warp_sums[warp];
  }
  Gpu::barrier();
  return sum;
}

}  // namespace latentkv::detail::gpu
