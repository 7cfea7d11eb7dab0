// The primitives that the GPU kernels are written over. A kernel is a template on a `Gpu`: a struct
// of static functions that CUDA, HIP and the tests' emulator each supply.
//
//   kArch, kLanes            The kind of matrix instruction, and the warp size: 32 or 64.
//   thread(), block()        threadIdx.x and blockIdx.x. blocks() is gridDim.x.
//   shared_memory()          Dynamic shared memory, aligned to 16 bytes.
//   barrier()                __syncthreads().
//   shuffle_xor(v, mask)     The 32-bit `v` of lane (lane ^ mask). The whole warp must call it.
//   load(p), store(p, v)     *p, aligned to sizeof(*p). The emulator checks and counts these.
//   prefetch(p)              A hint to fetch the cache line at `p` into L2.
//   reload(x)                Returns `x`, an int or part of the kernel's arguments, but hides its
//                            value from the compiler. What depends on it is then recomputed here,
//                            not hoisted and held in registers.
//   uniform(i)               Returns `i`, which all active lanes share, and tells the compiler so.
//   scheduling_barrier()     Keeps the compiler from moving later loads above this point.
//   exp2(x), log2(x)
//   pack<Type>(low, high)    Two floats, rounded to nearest even in f16 or bf16.
//   f16_to_f32(bits)         Converts the f16 in the low 16 bits.
//
// A `Gpu` also has the instructions that its architecture's WarpMma needs (mma.hpp), and on NVIDIA:
//
//   copy_async(to, from, b)  cp.async of 16 bytes. If `b` is false it writes zeros, without a read.
//   cp_async_commit()        cp.async.commit_group.
//   cp_async_wait<N>()       cp.async.wait_group N.
//
// A kernel is a trivially copyable struct of its arguments, with `kThreads` and a const
// `operator()` that every thread runs.
#pragma once

#include <cstdint>

#include "latentkv/core/dtype.hpp"

#if defined(__CUDACC__) || defined(__HIP__)
#define LATENTKV_DEVICE __attribute__((device)) __attribute__((always_inline)) inline
/// Arrays stay in registers only if every loop over them is unrolled.
#define LATENTKV_GPU_UNROLL _Pragma("unroll")
#define LATENTKV_GPU_NO_UNROLL _Pragma("unroll 1")
#else
#define LATENTKV_DEVICE inline
#define LATENTKV_GPU_UNROLL
#define LATENTKV_GPU_NO_UNROLL
#endif

namespace latentkv::detail::gpu {

/// `generic` is any AMD chip whose matrix instructions, if it has any, the kernels do not use.
enum class Arch { nvidia, cdna, rdna3, rdna4, generic };

/// Values that one instruction loads or stores.
template <class T, int Count>
struct alignas(sizeof(T) * Count) Vector {
  T items[Count];

  constexpr T& operator[](int index) { return items[index]; }
  constexpr const T& operator[](int index) const { return items[index]; }
};

/// The widest access.
inline constexpr int kVecBytes = 16;
/// The f16 or bf16 values in one such access.
inline constexpr int kVecValues = 8;
using Vec16B = Vector<std::uint32_t, 4>;
using Float4 = Vector<float, 4>;

// These take values: device code cannot bind std::min's references to host constants.
template <class T>
constexpr T min(T first, T second) {
  return second < first ? second : first;
}

template <class T>
constexpr T max(T first, T second) {
  return first < second ? second : first;
}

LATENTKV_HOST_DEVICE inline bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

/// The sum over each group of `Lanes` neighbouring lanes, with the same bits in all of them.
template <class Gpu, int Lanes = Gpu::kLanes, class T>
LATENTKV_DEVICE T warp_reduce_sum(T value) {
  LATENTKV_GPU_UNROLL
  for (int mask = 1; mask < Lanes; mask *= 2) {
    value += Gpu::shuffle_xor(value, mask);
  }
  return value;
}

template <class Gpu, int Lanes = Gpu::kLanes, class T>
LATENTKV_DEVICE T warp_reduce_max(T value) {
  LATENTKV_GPU_UNROLL
  for (int mask = 1; mask < Lanes; mask *= 2) {
    value = max(value, Gpu::shuffle_xor(value, mask));
  }
  return value;
}

/// Half `index` (0 is the low one) of a word of two f16 or bf16 values.
template <class Gpu, DType Type>
LATENTKV_DEVICE float unpack(std::uint32_t pair, int index) {
  const std::uint32_t bits = index == 0 ? pair : pair >> 16;
  if constexpr (Type == DType::f16) return Gpu::f16_to_f32(bits);
  return bf16_to_float(static_cast<std::uint16_t>(bits));
}

/// An f32, f16 or bf16 element of a view.
template <class Gpu>
LATENTKV_DEVICE float load_float(DType type, const void* row, int column) {
  if (type == DType::f32) return Gpu::load(static_cast<const float*>(row) + column);
  const std::uint16_t bits = Gpu::load(static_cast<const std::uint16_t*>(row) + column);
  return type == DType::f16 ? Gpu::f16_to_f32(bits) : bf16_to_float(bits);
}

/// `type` is f16 or bf16.
template <class Gpu>
LATENTKV_DEVICE std::uint32_t pack_as(DType type, float low, float high) {
  if (type == DType::f16) return Gpu::template pack<DType::f16>(low, high);
  return Gpu::template pack<DType::bf16>(low, high);
}

template <class Gpu>
LATENTKV_DEVICE void store_float(DType type, void* row, int column, float value) {
  if (type == DType::f32) return Gpu::store(static_cast<float*>(row) + column, value);
  Gpu::store(static_cast<std::uint16_t*>(row) + column,
             static_cast<std::uint16_t>(pack_as<Gpu>(type, value, 0)));
}

}  // namespace latentkv::detail::gpu
