// The CUDA runtime, as src/gpu/device.hpp calls it.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <string>
#include <string_view>

#include "driver.hpp"
#include "gpu/device.hpp"
#include "sm90/primitives.cuh"

namespace latentkv::detail::gpu {

/// The __global__ function that runs `Kernel`. A file in instantiations/ must define it.
template <class Kernel>
const void* entry_point();

struct CudaApi {
  using Gpu = Nvidia;
  using HopperGpu = Hopper;
  static constexpr std::string_view kName = "cuda";
  static constexpr int kOutOfMemory = cudaErrorMemoryAllocation;

  /// Also clears the error, so that the engine's next cudaGetLastError does not report it.
  static std::string describe(int error) {
    static_cast<void>(cudaGetLastError());
    if (error == cudaErrorInsufficientDriver) {
      return concat("the NVIDIA driver is missing, or older than CUDA ", CUDART_VERSION / 1000);
    }
    return cudaGetErrorString(static_cast<cudaError_t>(error));
  }

  static int count_devices(int* count) { return cudaGetDeviceCount(count); }
  static int current_device(int* device) { return cudaGetDevice(device); }

  /// The device's primary context, which is the one that the runtime uses.
  static int retain_context(int ordinal, void** context) {
    const CudaDriver& driver = CudaDriver::get();
    if (!driver.is_loaded) return cudaErrorInsufficientDriver;
    CUdevice device = 0;
    CUcontext primary = nullptr;
    CUresult error = driver.get_device(&device, ordinal);
    if (error == CUDA_SUCCESS) error = driver.retain_context(&primary, device);
    *context = primary;
    return error;
  }

  static int release_context(int ordinal) {
    CUdevice device = 0;
    const CUresult error = CudaDriver::get().get_device(&device, ordinal);
    return error != CUDA_SUCCESS ? error : CudaDriver::get().release_context(device);
  }

  /// The runtime follows the context on top of the thread's stack. Going back with cudaSetDevice
  /// would create a context on the previous device, which for a new thread is device 0.
  static int enter_device(int /*ordinal*/, void* context) {
    return CudaDriver::get().push_context(static_cast<CUcontext>(context));
  }

  static int leave_device(int /*previous*/) {
    CUcontext popped = nullptr;
    return CudaDriver::get().pop_context(&popped);
  }

  static int read_properties(int device, DeviceProperties* chip) {
    cudaDeviceProp properties{};
    const cudaError_t error = cudaGetDeviceProperties(&properties, device);
    *chip = {concat("sm_", properties.major, properties.minor), properties.multiProcessorCount,
             static_cast<int>(properties.sharedMemPerBlockOptin),
             properties.pageableMemoryAccess != 0};
    return error;
  }

  static int allocate(void** address, std::size_t bytes) { return cudaMalloc(address, bytes); }
  static int release(void* address) { return cudaFree(address); }
  static int clear(void* address, std::size_t bytes) { return cudaMemset(address, 0, bytes); }

  static int copy(void* target, const void* source, std::size_t bytes, void* stream) {
    return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault,
                           static_cast<cudaStream_t>(stream));
  }

  static int synchronize(void* stream) {
    return cudaStreamSynchronize(static_cast<cudaStream_t>(stream));
  }

  static int pointer_kind(const void* address, MemoryKind* kind) {
    cudaPointerAttributes attributes{};
    const cudaError_t error = cudaPointerGetAttributes(&attributes, address);
    *kind = attributes.type == cudaMemoryTypeHost ? MemoryKind::pinned : MemoryKind::device;
    if (attributes.type == cudaMemoryTypeUnregistered) *kind = MemoryKind::pageable;
    return error;
  }

  template <class Kernel>
  static int load() {
    cudaFuncAttributes attributes{};
    return cudaFuncGetAttributes(&attributes, entry_point<Kernel>());
  }

  template <class Kernel>
  static int set_max_dynamic_shared(int bytes) {
    return cudaFuncSetAttribute(entry_point<Kernel>(), cudaFuncAttributeMaxDynamicSharedMemorySize,
                                bytes);
  }

  template <class Kernel>
  static int max_active_blocks(int shared_bytes, int* blocks) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, entry_point<Kernel>(),
                                                         Kernel::kThreads, shared_bytes);
  }

  template <class Kernel>
  static int launch(Kernel kernel, int blocks, int shared_bytes, void* stream) {
    void* arguments[] = {&kernel};
    return cudaLaunchKernel(entry_point<Kernel>(), dim3(blocks), dim3(Kernel::kThreads), arguments,
                            shared_bytes, static_cast<cudaStream_t>(stream));
  }
};

}  // namespace latentkv::detail::gpu
