// The few calls of the CUDA driver for which the runtime has no equivalent. They are looked up at
// run time, so that a program which links the back end still starts on a machine without a driver.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

namespace latentkv::detail::gpu {

/// The driver's error codes have the numbers of the runtime's.
struct CudaDriver {
  decltype(&cuDeviceGet) get_device = nullptr;
  decltype(&cuDevicePrimaryCtxRetain) retain_context = nullptr;
  decltype(&cuDevicePrimaryCtxRelease_v2) release_context = nullptr;
  decltype(&cuCtxPushCurrent_v2) push_context = nullptr;
  decltype(&cuCtxPopCurrent_v2) pop_context = nullptr;
  bool is_loaded = false;

  /// The runtime must have initialised the driver, as cudaGetDeviceCount does.
  static const CudaDriver& get() {
    static const CudaDriver driver = load();
    return driver;
  }

 private:
  static CudaDriver load() {
    CudaDriver driver;
    void* const library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    driver.is_loaded = library != nullptr && find(library, "cuDeviceGet", driver.get_device) &&
                       find(library, "cuDevicePrimaryCtxRetain", driver.retain_context) &&
                       find(library, "cuDevicePrimaryCtxRelease_v2", driver.release_context) &&
                       find(library, "cuCtxPushCurrent_v2", driver.push_context) &&
                       find(library, "cuCtxPopCurrent_v2", driver.pop_context);
    return driver;
  }

  template <class Function>
  static bool find(void* library, const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  }
};

}  // namespace latentkv::detail::gpu
