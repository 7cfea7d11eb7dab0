// Lets clang-tidy read the CUDA back end. Clang 19's own CUDA headers do not know CUDA 13, so the
// runtime is included as plain C++, and the few device names that the back end uses are added.
#include <__clang_cuda_builtin_vars.h>
#include <cuda_runtime.h>
#include <stdlib.h>  // Clang's own <new> calls malloc and free.

#undef __device__
#undef __global__
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __grid_constant__
#define __CUDACC__

template <class T>
__device__ T __shfl_xor_sync(unsigned, T, int);
__device__ size_t __cvta_generic_to_shared(const void*);
__device__ float log2f(float);
__device__ float fmaf(float, float, float);
__device__ int __shfl_sync(unsigned, int, int);
__device__ int __any_sync(unsigned, int);
__device__ unsigned __reduce_or_sync(unsigned, unsigned);
