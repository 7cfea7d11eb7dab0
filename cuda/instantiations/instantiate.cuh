// Compiles a kernel into the file that names it, so that the kernels build in parallel.
#pragma once

#include "primitives.cuh"

namespace latentkv::detail::gpu {

/// As a grid constant the arguments are read in place, and never copied to a thread's stack.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    run_kernel(const __grid_constant__ Kernel kernel) {
  kernel();
}

template <class Kernel>
const void* entry_point() {
  return reinterpret_cast<const void*>(run_kernel<Kernel>);
}

}  // namespace latentkv::detail::gpu

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.

/// Instantiates `Kernel<Nvidia>`.
#define LATENTKV_INSTANTIATE(Kernel) template const void* entry_point<Kernel<Nvidia>>()

/// Instantiates the MMA kernel for a member of CudaTilings, in f16 and bf16.
#define LATENTKV_INSTANTIATE_MMA(tiling)                                                          \
  template const void* entry_point<MmaKernel<Nvidia, CudaTilings<Nvidia>::tiling, DType::f16>>(); \
  template const void* entry_point<MmaKernel<Nvidia, CudaTilings<Nvidia>::tiling, DType::bf16>>()

// NOLINTEND(bugprone-macro-parentheses)
