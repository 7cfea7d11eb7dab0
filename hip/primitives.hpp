// The primitives of src/gpu/primitives.hpp, on Clang's AMDGPU builtins. HIP's own
// headers for 16-bit floats differ too much between ROCm releases to be of use.
#pragma once

#include <hip/hip_runtime.h>

#include <cstddef>
#include <cstdint>

#include "chips.hpp"
#include "gpu/mma.hpp"

namespace latentkv::detail::gpu {

template <class T, int Count>
using ExtVector = T __attribute__((ext_vector_type(Count)));

template <Arch Kind>
struct Amd {
  static constexpr Arch kArch = Kind;
  /// A generic chip's wave may have 32 or 64 lanes. Each half of a wave of 64 then acts as a warp.
  static constexpr int kLanes = Kind == Arch::cdna ? 64 : 32;

  /// Whether this pass of the compiler makes code for a chip of the architecture.
#ifdef __HIP_DEVICE_COMPILE__
  static constexpr bool kIsTargetArch = Kind == arch_of(__amdgcn_processor__);
#else
  static constexpr bool kIsTargetArch = false;
#endif

  static LATENTKV_DEVICE int thread() {
    return static_cast<int>(__builtin_amdgcn_workitem_id_x());
  }
  static LATENTKV_DEVICE int block() {
    return static_cast<int>(__builtin_amdgcn_workgroup_id_x());
  }
  static LATENTKV_DEVICE int blocks() {
    return static_cast<int>(__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x());
  }

  static LATENTKV_DEVICE std::byte* shared_memory() {
    extern __shared__ Vec16B block_memory[];
    return reinterpret_cast<std::byte*>(block_memory);
  }

  static LATENTKV_DEVICE void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  }

  /// ds_bpermute addresses lanes in bytes, four to a lane.
  template <class T>
  static LATENTKV_DEVICE T shuffle_xor(T value, int mask) {
    const int source = (lane_in_wave() ^ mask) * 4;
    return __builtin_bit_cast(T,
                              __builtin_amdgcn_ds_bpermute(source, __builtin_bit_cast(int, value)));
  }

  template <class T>
  static LATENTKV_DEVICE T load(const T* address) {
    return *address;
  }

  template <class T>
  static LATENTKV_DEVICE void store(T* address, T value) {
    *address = value;
  }

  /// These chips have no prefetch instruction.
  static LATENTKV_DEVICE void prefetch(const void* /*address*/) {}

  static LATENTKV_DEVICE int reload(int value) {
    asm volatile("" : "+v"(value));
    return value;
  }

  template <class Arguments>
  static LATENTKV_DEVICE const Arguments& reload(const Arguments& arguments) {
    // Only a C-style cast changes the address space.
    auto* address = (const Arguments __attribute__((address_space(4)))*)&arguments;
    asm volatile("" : "+s"(address));
    return *(const Arguments*)address;
  }

  static LATENTKV_DEVICE int uniform(int value) {
    return __builtin_amdgcn_readfirstlane(value);
  }

  static LATENTKV_DEVICE void scheduling_barrier() {
    __builtin_amdgcn_sched_barrier(0);
  }

  static LATENTKV_DEVICE float exp2(float value) {
    return __builtin_exp2f(value);
  }
  static LATENTKV_DEVICE float log2(float value) {
    return __builtin_log2f(value);
  }

  template <DType Type>
  static LATENTKV_DEVICE std::uint32_t pack(float low, float high) {
    if constexpr (Type == DType::f16) {
      const ExtVector<_Float16, 2> pair = {static_cast<_Float16>(opaque(low)),
                                           static_cast<_Float16>(opaque(high))};
      return __builtin_bit_cast(std::uint32_t, pair);
    }
    return float_to_bf16(low) | std::uint32_t{float_to_bf16(high)} << 16;
  }

  static LATENTKV_DEVICE float f16_to_f32(std::uint32_t bits) {
    return __builtin_bit_cast(_Float16, static_cast<std::uint16_t>(bits));
  }

  /// c += a * b, in the instruction's own layout.
  template <DType Type, int Words, int Count>
  static LATENTKV_DEVICE void multiply_add(const Operand<Words>& a, const Operand<Words>& b,
                                           float (&c)[Count]) {
    using Element = std::conditional_t<Type == DType::f16, _Float16, short>;
    using Elements = ExtVector<Element, 2 * Words>;
    ExtVector<float, Count> acc;
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < Count; ++index) {
      acc[index] = c[index];
    }
    acc = instruction<Type>(__builtin_bit_cast(Elements, a), __builtin_bit_cast(Elements, b), acc);
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < Count; ++index) {
      c[index] = acc[index];
    }
  }

 private:
  static LATENTKV_DEVICE int lane_in_wave() {
    if constexpr (Kind == Arch::generic) {
      // Clang 17 and 18 lack the builtin for the wave size, and Clang 22 lacks the macro.
      return static_cast<int>(__builtin_amdgcn_workitem_id_x() % static_cast<unsigned>(warpSize));
    }
    return thread() % kLanes;
  }

  /// Keeps the compiler from fusing a multiplication with the conversion to f16. The fused form
  /// rounds once, and the other back ends round twice.
  static LATENTKV_DEVICE float opaque(float value) {
    asm("" : "+v"(value));
    return value;
  }

  template <DType Type, class Elements, class Accumulator>
  static LATENTKV_DEVICE Accumulator instruction(Elements a, Elements b, Accumulator c) {
    if constexpr (Kind == Arch::cdna && Type == DType::f16) {
      return __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0);
    } else if constexpr (Kind == Arch::cdna) {
      return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0);
    } else if constexpr (Kind == Arch::rdna4 && Type == DType::f16) {
      return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c);
    } else if constexpr (Kind == Arch::rdna4) {
      return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c);
    } else if constexpr (Type == DType::f16) {
      return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c);
    } else {
      return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c);
    }
  }
};

}  // namespace latentkv::detail::gpu
