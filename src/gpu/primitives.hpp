// What the GPU kernels are written over. A kernel is a template on a `Gpu`: a struct of static
// functions that CUDA, HIP and the tests' emulator each supply.
//
//   kFamily, kLanes         The matrix instructions, and the threads of a warp: 32 or 64.
//   thread(), block(), blocks()
//   shared_memory()         The block's, aligned to 16 bytes. Its size is given at the launch.
//   barrier()               Orders the block's accesses to shared and to global memory.
//   shuffle_xor(v, mask)    Lane (lane ^ mask)'s 32-bit `v`. Every lane of the warp must call it.
//   load(p), store(p, v)    *p, aligned to sizeof(*p). The emulator checks and counts these.
//   prefetch(p)             A hint that the cache line at `p` will be read.
//   anew(i), anew(arguments) The int, or the part of the kernel's arguments, unchanged; but the
//   compiler
//                           may not work out earlier, and hold in registers, what follows from it.
//   keep_order()            Keeps the compiler from starting later loads before this point.
//   exp2(x), log2(x)
//   pack<Type>(low, high)   Two floats, rounded to nearest even in f16 or bf16.
//   widen_f16(bits)         The f16 in the low 16 bits.
//
// It also has the instructions that its family's Matrix needs (matrix.hpp), and on NVIDIA:
//
//   copy_async(to, from, b) A Unit from global to shared memory. Unless `b`, zeros, and no read.
//   commit_copies()         Closes this thread's group of copies.
//   wait_copies<N>()        Until at most its N newest groups are under way.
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

enum class Family { nvidia, cdna, rdna3 };

/// Values that one instruction loads or stores.
template <class T, int Count>
struct alignas(sizeof(T) * Count) Vector {
  T items[Count];

  constexpr T& operator[](int index) { return items[index]; }
  constexpr const T& operator[](int index) const { return items[index]; }
};

/// The widest access.
inline constexpr int kUnitBytes = 16;
using Unit = Vector<std::uint32_t, 4>;
using Float4 = Vector<float, 4>;

// By value, as device code cannot bind std::min's references to the host's constants.
template <class T>
constexpr T least(T first, T second) {
  return second < first ? second : first;
}

template <class T>
constexpr T most(T first, T second) {
  return first < second ? second : first;
}

LATENTKV_HOST_DEVICE inline bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

/// The sum over each run of `Lanes` neighbouring lanes, with the same bits in all of them.
template <class Gpu, int Lanes = Gpu::kLanes, class T>
LATENTKV_DEVICE T sum_of_lanes(T value) {
  LATENTKV_GPU_UNROLL
  for (int mask = 1; mask < Lanes; mask *= 2) {
    value += Gpu::shuffle_xor(value, mask);
  }
  return value;
}

template <class Gpu, int Lanes = Gpu::kLanes, class T>
LATENTKV_DEVICE T largest_of_lanes(T value) {
  LATENTKV_GPU_UNROLL
  for (int mask = 1; mask < Lanes; mask *= 2) {
    value = most(value, Gpu::shuffle_xor(value, mask));
  }
  return value;
}

/// Half `index` (0 is the low one) of a word of two f16 or bf16 values.
template <class Gpu, DType Type>
LATENTKV_DEVICE float unpack(std::uint32_t pair, int index) {
  const std::uint32_t bits = index == 0 ? pair : pair >> 16;
  if constexpr (Type == DType::f16) return Gpu::widen_f16(bits);
  return bf16_to_float(static_cast<std::uint16_t>(bits));
}

/// An f32, f16 or bf16 element of a view.
template <class Gpu>
LATENTKV_DEVICE float load_float(DType type, const void* row, int column) {
  if (type == DType::f32) return Gpu::load(static_cast<const float*>(row) + column);
  const std::uint16_t bits = Gpu::load(static_cast<const std::uint16_t*>(row) + column);
  return type == DType::f16 ? Gpu::widen_f16(bits) : bf16_to_float(bits);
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
