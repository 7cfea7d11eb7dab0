// Compiles a kernel into the file that names it, so that the kernels build in parallel.
#pragma once

#include "primitives.hpp"

namespace latentkv::detail::gpu {

/// Each chip's code object holds the kernels of every Arch; those of other architectures are traps.
/// The arguments are read in place, because taking the parameter's address would copy them to the
/// thread's stack.
template <class Gpu, class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads)
    run_kernel([[maybe_unused]] const Kernel kernel) {
  if constexpr (Gpu::kIsTargetArch) {
    (*(const Kernel*)__builtin_amdgcn_kernarg_segment_ptr())();
  } else {
    __builtin_trap();
  }
}

template <class Gpu, class Kernel>
const void* entry_point() {
  return reinterpret_cast<const void*>(run_kernel<Gpu, Kernel>);
}

using Cdna = Amd<Arch::cdna>;
using Rdna3 = Amd<Arch::rdna3>;
using Rdna4 = Amd<Arch::rdna4>;
using GenericAmd = Amd<Arch::generic>;

}  // namespace latentkv::detail::gpu

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.

/// Instantiates `Kernel<Gpu>` for every architecture with matrix instructions.
#define LATENTKV_INSTANTIATE_WITH_MMA(Kernel)               \
  template const void* entry_point<Cdna, Kernel<Cdna>>();   \
  template const void* entry_point<Rdna3, Kernel<Rdna3>>(); \
  template const void* entry_point<Rdna4, Kernel<Rdna4>>()

/// Instantiates `Kernel<Gpu>` for every architecture.
#define LATENTKV_INSTANTIATE(Kernel)     \
  LATENTKV_INSTANTIATE_WITH_MMA(Kernel); \
  template const void* entry_point<GenericAmd, Kernel<GenericAmd>>()

#define LATENTKV_INSTANTIATE_MMA_FOR(Gpu, tiling)                                               \
  template const void* entry_point<Gpu, MmaKernel<Gpu, HipTilings<Gpu>::tiling, DType::f16>>(); \
  template const void* entry_point<Gpu, MmaKernel<Gpu, HipTilings<Gpu>::tiling, DType::bf16>>()

/// Instantiates the MMA kernel for a member of HipTilings, in f16 and bf16.
#define LATENTKV_INSTANTIATE_MMA(tiling)       \
  LATENTKV_INSTANTIATE_MMA_FOR(Cdna, tiling);  \
  LATENTKV_INSTANTIATE_MMA_FOR(Rdna3, tiling); \
  LATENTKV_INSTANTIATE_MMA_FOR(Rdna4, tiling)

// NOLINTEND(bugprone-macro-parentheses)
