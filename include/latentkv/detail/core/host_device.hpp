// Lets the GPU kernels call the library's scalar definitions. A constexpr function needs no
// annotation.
#pragma once

#if defined(__CUDACC__) || defined(__HIP__)
#define LATENTKV_HOST_DEVICE __attribute__((host)) __attribute__((device))
#else
#define LATENTKV_HOST_DEVICE
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
/// Defined while a GPU compiler compiles device code, and not in its host pass.
#define LATENTKV_DEVICE_PASS
#endif
