// Lets the GPU kernels call the library's scalar definitions. A constexpr function needs no
// annotation.
#pragma once

#if defined(__HIP_DEVICE_COMPILE__)
// A call on an AMD chip would put the arguments that it takes by reference on the thread's stack.
#define LATENTKV_HOST_DEVICE __attribute__((host, device, always_inline))
#elif defined(__CUDACC__) || defined(__HIP__)
#define LATENTKV_HOST_DEVICE __attribute__((host)) __attribute__((device))
#else
#define LATENTKV_HOST_DEVICE
#endif
