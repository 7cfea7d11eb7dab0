// Absorbed MLA on Hopper, for a latent of 512 and a rope part of 64 or 0.
//
// A block has three warpgroups, and a pipeline of three stages of 64 rows. Each KV split passes its
// queries through the pipeline, and then its key tiles.
//
//   QK (absorbed_qk.hpp)  Holds Q in registers, because reading it from shared memory for every
//                         tile would exceed that memory's bandwidth. Computes the logits and the
//                         softmax, and stores P over the tile's 64 rope columns.
//   PV (absorbed_pv.hpp)  Two warpgroups, each with 256 output columns. They multiply P with the
//                         latent, and then refill the stage (absorbed_loader.hpp).
//
// There are no registers left for a producer warpgroup.
#pragma once

#include <string>

#include "absorbed_pv.hpp"
#include "absorbed_qk.hpp"

namespace latentkv::detail::gpu::sm90 {

template <class Gpu, CacheFormat Format, DType Type>
struct WgmmaAbsorbedKernel {
  using Storage = AbsorbedStorage;
  static constexpr int kThreads = Storage::kQkThreads + Storage::kPvThreads;
  static constexpr int kRows = Storage::kRows;
  static constexpr int kKeys = Storage::kRows;

  KernelArgs args;

  static std::string name() {
    return concat("wgmma-", Storage::kLatent, "+", kPanelColumns, "-", kRows, "x", kKeys);
  }

  LATENTKV_DEVICE void operator()() const {
    using Qk = AbsorbedQk<Gpu, Type>;
    using Pv = AbsorbedPv<Gpu, Format, Type>;
    Storage& shared = Storage::get<Gpu>();
    if (Gpu::thread() == 0) {
      for (int stage = 0; stage < Storage::kStages; ++stage) {
        Gpu::mbarrier_init(&shared.full_barriers[stage], Storage::kPvThreads);
        Gpu::mbarrier_init(&shared.qk_done[stage], Storage::kQkThreads);
      }
      Gpu::store(&shared.next_work, TileScheduler<Gpu>(args.schedule, /*kv_heads=*/1).position());
      LATENTKV_GPU_NO_UNROLL
      for (unsigned number = 0; number < 2; ++number) {
        Qk::queue_split(args, number);
      }
    }
    Gpu::barrier();

    const int warpgroup = Gpu::broadcast(Gpu::thread() / kWarpgroupThreads);
    if (warpgroup == 0) {
      Gpu::template warpgroup_reg_alloc<Qk::kRegisters>();
      Qk(args).run();
    } else {
      Gpu::template warpgroup_reg_dealloc<Pv::kRegisters>();
      Pv(args, warpgroup - 1).run();
    }
  }
};

}  // namespace latentkv::detail::gpu::sm90
