#include "emulator/runtime.hpp"
#include "gpu/device_backend.hpp"
#include "hip/kernels.hpp"

namespace latentkv::emulator {

Result<BackendPtr> open_generic(int device) {
  using Kernels = detail::gpu::HipKernels<EmulatedGpu<Arch::generic>>;
  return detail::gpu::DeviceBackend<Api<Arch::generic>, Kernels>::open(device);
}

}  // namespace latentkv::emulator
