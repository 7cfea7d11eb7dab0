// The HIP runtime, as src/gpu/device.hpp calls it.
#pragma once

#include <hip/hip_runtime.h>

#include <cstddef>
#include <string>
#include <string_view>

#include "gpu/device.hpp"
#include "primitives.hpp"

namespace latentkv::detail::gpu {

/// The __global__ function that runs `Kernel`. A file in instantiations/ must define it.
template <class Gpu, class Kernel>
const void* entry_point();

/// The runtime calls that do not depend on the chip architecture.
struct HipRuntime {
  static constexpr std::string_view kName = "hip";
  static constexpr int kOutOfMemory = hipErrorOutOfMemory;

  /// Also clears the error, so that the engine's next hipGetLastError does not report it.
  static std::string describe(int error) {
    static_cast<void>(hipGetLastError());
    return hipGetErrorString(static_cast<hipError_t>(error));
  }

  static int count_devices(int* count) {
    const hipError_t error = hipGetDeviceCount(count);
    if (error != hipErrorNoDevice) return error;
    static_cast<void>(hipGetLastError());
    *count = 0;
    return hipSuccess;
  }

  static int current_device(int* device) { return hipGetDevice(device); }

  /// Choosing a HIP device only sets a variable of the thread, so no context is held.
  static int retain_context(int /*device*/, void** /*context*/) { return hipSuccess; }
  static int release_context(int /*device*/) { return hipSuccess; }
  static int enter_device(int device, void* /*context*/) { return hipSetDevice(device); }
  static int leave_device(int previous) { return hipSetDevice(previous); }

  static int read_properties(int device, DeviceProperties* chip) {
    hipDeviceProp_t properties{};
    const hipError_t error = hipGetDeviceProperties(&properties, device);
    const std::string name = properties.gcnArchName;  // Such as "gfx90a:sramecc+:xnack-".
    *chip = {name.substr(0, name.find(':')), properties.multiProcessorCount,
             static_cast<int>(properties.sharedMemPerBlock), properties.pageableMemoryAccess != 0};
    return error;
  }

  static int allocate(void** address, std::size_t bytes) { return hipMalloc(address, bytes); }
  static int release(void* address) { return hipFree(address); }
  static int clear(void* address, std::size_t bytes) { return hipMemset(address, 0, bytes); }

  static int copy(void* target, const void* source, std::size_t bytes, void* stream) {
    return hipMemcpyAsync(target, source, bytes, hipMemcpyDefault,
                          static_cast<hipStream_t>(stream));
  }

  static int synchronize(void* stream) {
    return hipStreamSynchronize(static_cast<hipStream_t>(stream));
  }

  static int pointer_kind([[maybe_unused]] const void* address, MemoryKind* kind) {
#if HIP_VERSION_MAJOR >= 6
    hipPointerAttribute_t attributes{};
    const hipError_t error = hipPointerGetAttributes(&attributes, address);
    *kind = attributes.type == hipMemoryTypeHost ? MemoryKind::pinned : MemoryKind::device;
    if (attributes.type == hipMemoryTypeUnregistered) *kind = MemoryKind::pageable;
    return error;
#else
    // Earlier releases have no type for pageable memory, so no address is refused.
    *kind = MemoryKind::device;
    return hipSuccess;
#endif
  }
};

template <Arch Kind>
struct HipApi : HipRuntime {
  using Gpu = Amd<Kind>;

  template <class Kernel>
  static int load() {
    hipFuncAttributes attributes{};
    return hipFuncGetAttributes(&attributes, symbol<Kernel>());
  }

  /// A block may have all of the chip's shared memory without asking.
  template <class Kernel>
  static int set_max_dynamic_shared(int /*bytes*/) {
    return hipSuccess;
  }

  template <class Kernel>
  static int max_active_blocks(int shared_bytes, int* blocks) {
    return hipOccupancyMaxActiveBlocksPerMultiprocessor(blocks, symbol<Kernel>(), Kernel::kThreads,
                                                        shared_bytes);
  }

  template <class Kernel>
  static int launch(Kernel kernel, int blocks, int shared_bytes, void* stream) {
    void* arguments[] = {&kernel};
    return hipLaunchKernel(symbol<Kernel>(), dim3(blocks), dim3(Kernel::kThreads), arguments,
                           shared_bytes, static_cast<hipStream_t>(stream));
  }

 private:
  template <class Kernel>
  static const void* symbol() {
    return entry_point<Gpu, Kernel>();
  }
};

}  // namespace latentkv::detail::gpu
