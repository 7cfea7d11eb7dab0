// The primitives of cuda/sm90/primitives.cuh, on the emulator.
//
// Every access to shared memory is checked against the happens-before order (sm90/races.hpp). An
// access that could overlap a cp.async or a wgmma is thus a fault, in whichever order the warps
// ran.
#pragma once

#include <cstdint>

#include "emulator/gpu.hpp"
#include "emulator/sm90/barriers.hpp"
#include "emulator/sm90/block.hpp"
#include "emulator/sm90/races.hpp"
#include "emulator/sm90/wgmma.hpp"

namespace latentkv::emulator {

struct EmulatedHopper : EmulatedGpu<Arch::nvidia> {
  static std::uint32_t shared_offset(const void* address, Site site = Site::here()) {
    return sm90::shared_offset(address, site) + sm90::kSharedBase;
  }

  // The primitives of every NVIDIA chip that access shared memory or order such accesses.

  static void barrier(Site site = Site::here()) {
    if (sm90::keeps("barrier", site)) sm90::block_barrier(site);
  }

  template <class T>
  static T load(const T* address, Site site = Site::here()) {
    sm90::check_access(sm90::Access::load, address, sizeof(T), site);
    return EmulatedGpu::load(address, site);
  }

  template <class T>
  static void store(T* address, T value, Site site = Site::here()) {
    sm90::check_access(sm90::Access::store, address, sizeof(T), site);
    EmulatedGpu::store(address, value, site);
  }

  static void copy_async(void* target, const void* source, bool wanted, Site site = Site::here()) {
    sm90::copy_async(target, wanted ? source : nullptr, site);
  }
  static void cp_async_commit() { sm90::cp_async_commit(); }
  template <int MaxPending>
  static void cp_async_wait(Site site = Site::here()) {
    if (sm90::keeps("cp_async_wait", site)) sm90::cp_async_wait(MaxPending);
  }

  template <bool Transposed>
  static Operand<4> ldmatrix(const void* row, Site site = Site::here()) {
    sm90::check_access(sm90::Access::ldmatrix, row, detail::gpu::kVecBytes, site);
    return EmulatedGpu::ldmatrix<Transposed>(row, site);
  }

  // Warp-wide.

  static int broadcast(int value, Site site = Site::here()) { return sm90::broadcast(value, site); }
  static bool any(bool value, Site site = Site::here()) {
    return reduce_or(value ? 1 : 0, site) != 0;
  }
  static std::uint32_t reduce_or(std::uint32_t value, Site site = Site::here()) {
    return sm90::reduce_or(value, site);
  }
  static void stmatrix(void* row, const Operand<4>& a, Site site = Site::here()) {
    sm90::stmatrix(row, a.words, site);
  }

  static std::uint32_t e4m3_to_f16(std::uint16_t codes, Site /*site*/ = Site::here()) {
    return pack<DType::f16>(detail::e4m3_to_float(static_cast<std::uint8_t>(codes)),
                            detail::e4m3_to_float(static_cast<std::uint8_t>(codes >> 8)));
  }

  // Barriers.

  static void mbarrier_init(std::uint64_t* barrier, int arrivals, Site site = Site::here()) {
    sm90::mbarrier_init(barrier, arrivals, site);
  }
  static void mbarrier_arrive(std::uint64_t* barrier, Site site = Site::here()) {
    if (sm90::keeps("mbarrier_arrive", site)) sm90::mbarrier_arrive(barrier, site);
  }
  static void cp_async_mbarrier_arrive(std::uint64_t* barrier, Site site = Site::here()) {
    if (sm90::keeps("cp_async_mbarrier_arrive", site))
      sm90::cp_async_mbarrier_arrive(barrier, site);
  }
  static bool mbarrier_test(std::uint64_t* barrier, int parity, Site site = Site::here()) {
    return sm90::mbarrier_test(barrier, parity, site);
  }
  static void mbarrier_wait(std::uint64_t* barrier, int parity, Site site = Site::here()) {
    if (sm90::keeps("mbarrier_wait", site)) sm90::mbarrier_wait(barrier, parity, site);
  }

  static void end_basic_block(std::uint64_t* barrier, int completed_parity,
                              Site site = Site::here()) {
    if (!sm90::mbarrier_test(barrier, completed_parity, site)) {
      grid::fail("end_basic_block on a phase that is not known to have completed", site);
    }
  }

  static void named_barrier_sync(int id, int threads, Site site = Site::here()) {
    if (sm90::keeps("named_barrier_sync", site)) sm90::named_barrier(id, threads, true, site);
  }
  static void named_barrier_arrive(int id, int threads, Site site = Site::here()) {
    if (sm90::keeps("named_barrier_arrive", site)) sm90::named_barrier(id, threads, false, site);
  }

  static void fence_async_proxy(Site site = Site::here()) {
    if (sm90::keeps("fence_async_proxy", site)) sm90::races::fence_async_proxy(thread());
  }

  // Warpgroup-wide.

  template <int Registers>
  static void warpgroup_reg_alloc(Site site = Site::here()) {
    sm90::set_registers(Registers, /*increases=*/true, site);
  }
  template <int Registers>
  static void warpgroup_reg_dealloc(Site site = Site::here()) {
    sm90::set_registers(Registers, /*increases=*/false, site);
  }

  static void wgmma_fence(Site site = Site::here()) {
    if (sm90::keeps("wgmma_fence", site)) sm90::wgmma_fence(site);
  }

  template <DType Type, bool TransposedB, int Count>
  static void wgmma(float (&acc)[Count], std::uint64_t a, std::uint64_t b, bool accumulate,
                    Site site = Site::here()) {
    sm90::wgmma({{Type, TransposedB, 2 * Count, a, b, accumulate}, acc, nullptr, false, site});
  }

  /// `a` must live, unchanged, until the wait that retires this wgmma.
  template <DType Type, bool TransposedB, int Count>
  static void wgmma(float (&acc)[Count], const Operand<4>& a, std::uint64_t b, bool accumulate,
                    Site site = Site::here()) {
    sm90::wgmma({{Type, TransposedB, 2 * Count, 0, b, accumulate}, acc, a.words, true, site});
  }

  /// Nothing can change a temporary, so its address is not watched.
  template <DType Type, bool TransposedB, int Count>
  static void wgmma(float (&acc)[Count], const Operand<4>&& a, std::uint64_t b, bool accumulate,
                    Site site = Site::here()) {
    sm90::wgmma({{Type, TransposedB, 2 * Count, 0, b, accumulate}, acc, a.words, false, site});
  }

  static void wgmma_commit(Site site = Site::here()) { sm90::wgmma_commit(site); }

  template <int MaxPending>
  static void wgmma_wait(Site site = Site::here()) {
    if (sm90::keeps("wgmma_wait", site)) sm90::wgmma_wait(MaxPending, site);
  }

  template <int Count>
  static void warpgroup_fence_operand(float (&/*acc*/)[Count], Site /*site*/ = Site::here()) {}
};

}  // namespace latentkv::emulator
