// The primitives of src/gpu/primitives.hpp, in PTX for sm_80 and later.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/mma.hpp"

namespace latentkv::detail::gpu {

struct Nvidia {
  static constexpr Arch kArch = Arch::nvidia;
  static constexpr int kLanes = 32;

  static LATENTKV_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
  static LATENTKV_DEVICE int block() { return static_cast<int>(blockIdx.x); }
  static LATENTKV_DEVICE int blocks() { return static_cast<int>(gridDim.x); }

  static LATENTKV_DEVICE std::byte* shared_memory() {
    extern __shared__ Vec16B block_memory[];
    return reinterpret_cast<std::byte*>(block_memory);
  }

  static LATENTKV_DEVICE void barrier() { __syncthreads(); }

  template <class T>
  static LATENTKV_DEVICE T shuffle_xor(T value, int mask) {
    return __shfl_xor_sync(kAllLanes, value, mask);
  }

  template <class T>
  static LATENTKV_DEVICE T load(const T* address) {
    return *address;
  }

  template <class T>
  static LATENTKV_DEVICE void store(T* address, T value) {
    *address = value;
  }

  /// With a source size of 0 nothing is read, and the target is filled with zeros.
  static LATENTKV_DEVICE void copy_async(Vec16B* target, const Vec16B* source, bool wanted) {
    const int source_bytes = wanted ? kVecBytes : 0;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_offset(target)), "l"(source), "r"(source_bytes)
                 : "memory");
  }

  static LATENTKV_DEVICE void cp_async_commit() {
    asm volatile("cp.async.commit_group;" : : : "memory");
  }

  template <int MaxPending>
  static LATENTKV_DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" : : "n"(MaxPending) : "memory");
  }

  static LATENTKV_DEVICE void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
  }

  static LATENTKV_DEVICE int reload(int value) {
    asm volatile("" : "+r"(value));
    return value;
  }

  /// Nothing needs reloading: instructions read kernel arguments straight from the constant bank.
  template <class Arguments>
  static LATENTKV_DEVICE const Arguments& reload(const Arguments& arguments) {
    return arguments;
  }

  static LATENTKV_DEVICE int uniform(int value) { return value; }

  /// Not needed: ptxas already limits hoisted loads by register pressure.
  static LATENTKV_DEVICE void scheduling_barrier() {}

  static LATENTKV_DEVICE float exp2(float value) {
    float power = 0;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value));
    return power;
  }

  static LATENTKV_DEVICE float log2(float value) { return log2f(value); }

  /// The instruction's first source becomes the high half.
  template <DType Type>
  static LATENTKV_DEVICE std::uint32_t pack(float low, float high) {
    std::uint32_t pair = 0;
    if constexpr (Type == DType::f16) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }

  static LATENTKV_DEVICE float f16_to_f32(std::uint32_t bits) {
    float value = 0;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<std::uint16_t>(bits)));
    return value;
  }

  template <bool Transposed>
  static LATENTKV_DEVICE Operand<4> ldmatrix(const void* row) {
    Operand<4> d;
    if constexpr (Transposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(d.words[0]), "=r"(d.words[1]), "=r"(d.words[2]), "=r"(d.words[3])
                   : "r"(shared_offset(row))
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(d.words[0]), "=r"(d.words[1]), "=r"(d.words[2]), "=r"(d.words[3])
                   : "r"(shared_offset(row))
                   : "memory");
    }
    return d;
  }

  template <DType Type>
  static LATENTKV_DEVICE Float4 mma(const Operand<4>& a, const Operand<2>& b, Float4 c) {
    if constexpr (Type == DType::f16) {
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[0]),
            "r"(b.words[1]));
    } else {
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[0]),
            "r"(b.words[1]));
    }
    return c;
  }

 protected:
  static constexpr unsigned kAllLanes = 0xFFFFFFFF;

  static LATENTKV_DEVICE std::uint32_t shared_offset(const void* address) {
    return static_cast<std::uint32_t>(__cvta_generic_to_shared(address));
  }
};

}  // namespace latentkv::detail::gpu
