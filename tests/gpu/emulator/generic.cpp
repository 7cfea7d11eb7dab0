#include "emulator/runtime.hpp"
#include "gpu/device_backend.hpp"
#include "hip/kernels.hpp"

namespace latentkv::emulator {

Result<BackendPtr> open_plain(int device) {
  using Kernels = detail::gpu::HipKernels<EmulatedGpu<Family::plain>>;
  return detail::gpu::DeviceBackend<Api<Family::plain>, Kernels>::open(device);
}

}  // namespace latentkv::emulator
