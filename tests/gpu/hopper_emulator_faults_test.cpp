// The alarms of the emulator's Hopper primitives, on the smallest kernels that raise them.
#include "gpu/hopper_emulator.hpp"

namespace latentkv::emulator::tiny_kernels {
namespace {

using detail::gpu::Operand;
using detail::gpu::Vec16B;

template <class A = std::uint64_t>
void start_wgmma(float (&acc)[32], const A& a = kFirstTile, std::uint64_t b = kFirstTile) {
  Gpu::wgmma_fence();
  Gpu::wgmma<DType::bf16, false>(acc, a, b, false);
  Gpu::wgmma_commit();
}

void run_wgmma(std::uint64_t b = kFirstTile) {
  float acc[32];
  start_wgmma(acc, kFirstTile, b);
  Gpu::wgmma_wait<0>();
}

std::uint64_t* new_mbarrier(int arrivals) {
  auto* const barrier = shared<std::uint64_t>(16 << 10);
  if (Gpu::thread() == 0) Gpu::mbarrier_init(barrier, arrivals);
  Gpu::barrier();
  return barrier;
}

void copy_zeros() {
  Gpu::copy_async(shared<Vec16B>() + Gpu::thread(), nullptr, false);
}

TEST_CASE("the emulator reports races on shared memory, byte by byte") {
  check_passes(64, [](int thread) { Gpu::store(shared<char>(thread), 'x'); });
  check_fault(64, "race", [](int thread) { Gpu::store(shared<char>(thread % 63), 'x'); });
  const auto exchange = [](int distance, bool syncs) {
    return [=](int thread) {
      Gpu::store(shared<int>() + thread, thread);
      if (syncs) Gpu::named_barrier_sync(1 + thread / 32, 32);
      Gpu::load(shared<int>() + (thread ^ distance));
    };
  };
  check_passes(64, exchange(1, true));
  check_fault(64, "race", exchange(1, false));
  check_fault(64, "race", exchange(32, true));
  check_fault(64, "race", [](int thread) {
    Gpu::ldmatrix<false>(shared<Vec16B>() + thread);
    Gpu::stmatrix(shared<Vec16B>() + (thread ^ 32), {});
  });
  check_fault(64, "race", [](int thread) {
    std::uint64_t* const barrier = new_mbarrier(1);
    if (thread == 0) {
      Gpu::mbarrier_arrive(barrier);
      Gpu::store(shared<int>(), 1);
    }
    Gpu::mbarrier_wait(barrier, 0);
    Gpu::load(shared<int>());
  });
}

TEST_CASE("the emulator reports a copy that is used before its wait") {
  check_fault(32, "between the copy_async", [](int thread) {
    copy_zeros();
    Gpu::cp_async_commit();
    Gpu::cp_async_wait<1>();
    Gpu::load(shared<Vec16B>() + thread);
  });
  check_fault(32, "between the copy_async", [](int /*thread*/) {
    std::uint64_t* const barrier = new_mbarrier(32);
    copy_zeros();
    Gpu::cp_async_mbarrier_arrive(barrier);
    Gpu::mbarrier_arrive(barrier);
    Gpu::barrier();
    Gpu::load(shared<Vec16B>());
  });
  check_fault(32, "copy in flight", [](int /*thread*/) { copy_zeros(); });
}

TEST_CASE("an emulated wgmma needs a proxy fence anywhere on the path from a write") {
  enum Place { before_write, writer, intermediate, bystander, reader_before_wait, reader };
  const auto fenced_at = [](Place place) {
    return [place](int thread) {
      const auto fence_if = [place](Place here) {
        if (here == place) Gpu::fence_async_proxy();
      };
      if (thread >= kWarpgroup + 32) {
        fence_if(before_write);
        Gpu::store(shared<Vec16B>() + thread % 32, {});
        fence_if(writer);
        Gpu::named_barrier_arrive(1, 64);
      } else if (thread >= kWarpgroup) {
        Gpu::named_barrier_sync(1, 64);
        fence_if(intermediate);
        Gpu::named_barrier_arrive(2, kWarpgroup + 32);
        fence_if(bystander);
      } else {
        fence_if(reader_before_wait);
        Gpu::named_barrier_sync(2, kWarpgroup + 32);
        fence_if(reader);
        run_wgmma();
      }
    };
  };
  for (const Place place : {writer, intermediate, reader}) {
    check_passes(kWarpgroup + 64, fenced_at(place));
  }
  for (const Place place : {before_write, bystander, reader_before_wait}) {
    check_fault(kWarpgroup + 64, "no fence_async_proxy", fenced_at(place));
  }
}

TEST_CASE("the emulator reports changes to a wgmma's operands before its wait") {
  const auto store_during_wgmma = [](int offset) {
    return [offset](int thread) {
      float acc[32];
      start_wgmma(acc);
      Gpu::barrier();
      if (thread == 0) Gpu::store(shared<int>(offset), 1);
      Gpu::wgmma_wait<0>();
    };
  };
  check_fault(kWarpgroup, "between a wgmma", store_during_wgmma(16));
  check_passes(kWarpgroup, store_during_wgmma(32));
  check_fault(kWarpgroup, "race", [](int thread) {
    run_wgmma();
    if (thread == 0) Gpu::store(shared<int>(), 1);  // The other warps may still be reading.
  });
  check_fault(kWarpgroup, "accumulator changes", [](int thread) {
    float acc[32];
    start_wgmma(acc);
    acc[5] *= static_cast<float>(thread + 2);
    Gpu::wgmma_wait<0>();
  });
  check_fault(kWarpgroup, "register operand changes", [](int /*thread*/) {
    float acc[32];
    Operand<4> a{};
    start_wgmma(acc, a);
    a.words[3] = 1;
    Gpu::wgmma_wait<0>();
  });
}

TEST_CASE("the emulator reports malformed wgmmas") {
  check_fault(kWarpgroup, "no wgmma_fence", [](int /*thread*/) {
    float acc[32];
    start_wgmma(acc);
    Gpu::wgmma<DType::bf16, false>(acc, kFirstTile, kFirstTile, true);
  });
  check_fault(kWarpgroup, "wgmma in flight", [](int /*thread*/) {
    float acc[32];
    Gpu::wgmma_fence();
    Gpu::wgmma<DType::bf16, false>(acc, kFirstTile, kFirstTile, false);
    Gpu::wgmma_wait<0>();  // Without a commit, this waits for nothing.
  });
  check_fault(kWarpgroup, "different descriptors",
              [](int thread) { run_wgmma(kFirstTile + thread % 2); });
  check_fault(kWarpgroup, "warps of a warpgroup differ",
              [](int thread) { run_wgmma(kFirstTile + thread / 64); });
  check_fault(kWarpgroup, "swizzle pattern", [](int /*thread*/) { run_wgmma(kFirstTile + 8); });
  check_fault(kWarpgroup, "outside shared memory",
              [](int /*thread*/) { run_wgmma(kFirstTile + 0x900); });
  check_fault(kWarpgroup, "only some lanes", [](int thread) {
    if (thread != 3) run_wgmma();
  });
}

TEST_CASE("the emulator reports deadlocks and misused barriers") {
  check_fault(64, "deadlock in mbarrier_wait", [](int /*thread*/) {
    std::uint64_t* const barrier = new_mbarrier(65);
    Gpu::mbarrier_arrive(barrier);
    Gpu::mbarrier_wait(barrier, 0);
  });
  check_fault(32, "deadlock in a loop of mbarrier_test", [](int /*thread*/) {
    std::uint64_t* const barrier = new_mbarrier(1);
    while (!Gpu::any(Gpu::mbarrier_test(barrier, 0))) {
    }
  });
  check_fault(64, "previous phase", [](int /*thread*/) { Gpu::mbarrier_arrive(new_mbarrier(32)); });
  check_fault(32, "mbarrier_init",
              [](int /*thread*/) { Gpu::mbarrier_wait(shared<std::uint64_t>(), 1); });
  check_fault(32, "overwritten", [](int thread) {
    std::uint64_t* const barrier = new_mbarrier(32);
    if (thread == 0) Gpu::store(barrier, std::uint64_t{0});
    Gpu::barrier();
    Gpu::mbarrier_arrive(barrier);
  });
  check_fault(64, "deadlock in barrier", [](int thread) {
    if (thread < 32) Gpu::barrier();
  });
  check_fault(64, "deadlock in named_barrier_sync",
              [](int /*thread*/) { Gpu::named_barrier_sync(1, 96); });
  check_fault(64, "left over", [](int /*thread*/) { Gpu::named_barrier_arrive(1, 96); });
  check_fault(128, "too many arrivals", [](int /*thread*/) { Gpu::named_barrier_sync(1, 64); });
  check_fault(64, "different thread counts",
              [](int thread) { Gpu::named_barrier_sync(1, thread < 32 ? 64 : 96); });
  check_fault(32, "invalid id", [](int /*thread*/) { Gpu::named_barrier_sync(16, 32); });
}

template <int Producer, int Consumer>
void share_registers(int thread) {
  if (thread < kWarpgroup) return Gpu::warpgroup_reg_dealloc<Producer>();
  Gpu::warpgroup_reg_alloc<Consumer>();
}

TEST_CASE("the emulator checks register counts against the block's pool") {
  check_passes(3 * kWarpgroup, share_registers<24, 240>);
  check_fault(3 * kWarpgroup, "pool", share_registers<32, 240>);
  check_fault(3 * kWarpgroup, "multiple of 8", share_registers<36, 232>);
  check_fault(3 * kWarpgroup, "wrong way", share_registers<24, 160>);
}

}  // namespace
}  // namespace latentkv::emulator::tiny_kernels
