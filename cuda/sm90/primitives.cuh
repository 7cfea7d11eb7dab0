// Hopper's instructions, in PTX for sm_90a. The kernels of this folder use them beside those of
// src/gpu/primitives.hpp. Addresses are generic pointers into shared memory.
#pragma once

#include <cstdint>

#include "../primitives.cuh"
#include "wgmma.cuh"

namespace latentkv::detail::gpu {

struct Hopper : Nvidia {
  using Nvidia::shared_offset;

  /// Dynamic shared memory, aligned for the 128-byte swizzle.
  static LATENTKV_DEVICE std::byte* shared_memory() {
    extern __shared__ __attribute__((aligned(1024))) std::byte swizzled_memory[];
    return swizzled_memory;
  }

  // Warp-wide. Every lane must make each call.

  /// Lane 0's `value`. The compiler then knows that it is warp-uniform.
  static LATENTKV_DEVICE int broadcast(int value) { return __shfl_sync(kAllLanes, value, 0); }
  static LATENTKV_DEVICE bool any(bool value) { return __any_sync(kAllLanes, value) != 0; }
  static LATENTKV_DEVICE std::uint32_t reduce_or(std::uint32_t value) {
    return __reduce_or_sync(kAllLanes, value);
  }

  /// The inverse of ldmatrix<false>.
  static LATENTKV_DEVICE void stmatrix(void* row, const Operand<4>& a) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_offset(row)), "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]),
                   "r"(a.words[3])
                 : "memory");
  }

  /// Converts two E4M3 codes to two f16 values, exactly. The low byte becomes the low half.
  static LATENTKV_DEVICE std::uint32_t e4m3_to_f16(std::uint16_t codes) {
    std::uint32_t pair = 0;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
  }

  // Barriers.

  static LATENTKV_DEVICE void mbarrier_init(std::uint64_t* barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(shared_offset(barrier)), "r"(arrivals)
                 : "memory");
  }

  /// Arrives, and releases this thread's earlier accesses.
  static LATENTKV_DEVICE void mbarrier_arrive(std::uint64_t* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
                 :
                 : "r"(shared_offset(barrier))
                 : "memory");
  }

  /// Keeps the barrier's phase open until this thread's earlier cp.async copies have landed. This
  /// does not count as the thread's arrival.
  static LATENTKV_DEVICE void cp_async_mbarrier_arrive(std::uint64_t* barrier) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];"
                 :
                 : "r"(shared_offset(barrier))
                 : "memory");
  }

  /// Whether the phase with this parity has completed. On a new barrier, parity 1 has.
  static LATENTKV_DEVICE bool mbarrier_test(std::uint64_t* barrier, int parity) {
    std::uint32_t completed = 0;
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "selp.b32 %0, 1, 0, done;\n"
        "}"
        : "=r"(completed)
        : "r"(shared_offset(barrier)), "r"(parity)
        : "memory");
    return completed != 0;
  }

  /// Waits until `mbarrier_test` would pass.
  static LATENTKV_DEVICE void mbarrier_wait(std::uint64_t* barrier, int parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "retry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n"
        "}"
        :
        : "r"(shared_offset(barrier)), "r"(parity)
        : "memory");
  }

  /// Keeps ptxas from moving a later wgmma_wait above earlier arithmetic, as it does within a basic
  /// block. This ends the block with a wait for a phase that must already have completed.
  static LATENTKV_DEVICE void end_basic_block(std::uint64_t* barrier, int completed_parity) {
    mbarrier_wait(barrier, completed_parity);
  }

  /// Waits at barrier `id` (1 to 15) until `threads` threads have synced or arrived there.
  static LATENTKV_DEVICE void named_barrier_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" : : "r"(id), "r"(threads) : "memory");
  }

  static LATENTKV_DEVICE void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" : : "r"(id), "r"(threads) : "memory");
  }

  /// Must lie between a store or cp.async to shared memory and a wgmma that reads it.
  static LATENTKV_DEVICE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
  }

  // Warpgroup-wide. All 128 threads must make each call.

  /// Sets each thread's register count, which starts at the kernel's own.
  template <int Registers>
  static LATENTKV_DEVICE void warpgroup_reg_alloc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(Registers));
  }

  template <int Registers>
  static LATENTKV_DEVICE void warpgroup_reg_dealloc() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(Registers));
  }

  /// Must precede a batch of wgmmas whose registers other instructions have touched.
  static LATENTKV_DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
  }

  /// Starts acc (64 x N) = A (64 x 16) * B (16 x N), plus acc if `accumulate`. N is 2 * Count. `a`
  /// is a shared memory descriptor, K-major, or an Operand<4>. `b` is a descriptor: K-major, or
  /// N-major if `TransposedB`.
  template <DType Type, bool TransposedB, int Count, class A>
  static LATENTKV_DEVICE void wgmma(float (&acc)[Count], const A& a, std::uint64_t b,
                                    bool accumulate) {
    sm90::wgmma<Type, TransposedB>(acc, a, b, accumulate);
  }

  static LATENTKV_DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
  }

  template <int MaxPending>
  static LATENTKV_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(MaxPending) : "memory");
  }

  /// Keeps the front end from moving an access to `acc` across this point. ptxas tracks wgmma
  /// registers by itself.
  template <int Count>
  static LATENTKV_DEVICE void warpgroup_fence_operand(float (&acc)[Count]) {
    LATENTKV_GPU_UNROLL
    for (float& element : acc) {
      asm volatile("" : "+f"(element) : : "memory");
    }
  }
};

}  // namespace latentkv::detail::gpu
