// A ring of shared memory stages between a producer and a consumer, guarded by mbarriers.
#pragma once

#include <cstdint>

#include "gpu/primitives.hpp"

namespace latentkv::detail::gpu::sm90 {

/// A position in the ring. Producer and consumer each step through the same positions.
template <int Stages>
struct PipelineState {
  int stage = 0;
  int parity = 0;  ///< Of the mbarrier phase that belongs to this position.

  constexpr void advance() {
    if (++stage < Stages) return;
    stage = 0;
    parity ^= 1;
  }

  constexpr int previous_stage() const { return stage == 0 ? Stages - 1 : stage - 1; }
};

/// Arrives at a stage's `full` barrier, whose phase then completes once the copies have landed.
template <class Gpu>
LATENTKV_DEVICE void arrive_after_copies(std::uint64_t* full) {
  Gpu::cp_async_mbarrier_arrive(full);
  Gpu::mbarrier_arrive(full);
}

}  // namespace latentkv::detail::gpu::sm90
