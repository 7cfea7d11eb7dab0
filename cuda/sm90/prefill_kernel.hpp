// Attention with separate values on Hopper: expanded MLA prefill, and MHA and GQA with many rows.
//
// It is warp-specialised like FlashAttention-3. One warpgroup loads Q, K and V
// (prefill_producer.hpp). Two consumer warpgroups have 64 query rows each and take turns on the
// tensor cores, so that one's softmax overlaps the other's wgmmas (prefill_consumer.hpp).
#pragma once

#include <string>

#include "prefill_consumer.hpp"
#include "prefill_producer.hpp"

namespace latentkv::detail::gpu::sm90 {

template <class Gpu, class Tiling, DType Type>
struct WgmmaPrefillKernel {
  using Storage = typename Tiling::Storage;
  static constexpr int kThreads = (1 + Tiling::kConsumers) * kWarpgroupThreads;
  static constexpr int kRows = Tiling::kRows;
  static constexpr int kKeys = Tiling::kKeys;

  KernelArgs args;

  static std::string name() {
    return concat("wgmma-", Tiling::kQkDim, "/", Tiling::kValue, "-", kRows, "x", kKeys);
  }

  LATENTKV_DEVICE void operator()() const {
    using Producer = PrefillProducer<Gpu, Tiling>;
    using Consumer = PrefillConsumer<Gpu, Tiling, Type>;
    if (Gpu::thread() == 0) {
      Storage& shared = Tiling::template storage<Gpu>();
      init(shared.query_barriers);
      for (int stage = 0; stage < Tiling::kStages; ++stage) {
        init(shared.key_barriers[stage]);
        init(shared.value_barriers[stage]);
      }
    }
    Gpu::barrier();

    const int warpgroup = Gpu::broadcast(Gpu::thread() / kWarpgroupThreads);
    if (warpgroup == 0) {
      Gpu::template warpgroup_reg_dealloc<Producer::kRegisters>();
      Producer(args).run();
    } else {
      Gpu::template warpgroup_reg_alloc<Consumer::kRegisters>();
      Consumer(args, warpgroup - 1).run();
    }
  }

 private:
  static LATENTKV_DEVICE void init(typename Tiling::Barriers& barriers) {
    Gpu::mbarrier_init(&barriers.full, kWarpgroupThreads);
    Gpu::mbarrier_init(&barriers.empty, Tiling::kConsumers * kWarpgroupThreads);
  }
};

}  // namespace latentkv::detail::gpu::sm90
