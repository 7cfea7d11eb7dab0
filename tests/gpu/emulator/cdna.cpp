#include "emulator/runtime.hpp"
#include "gpu/device_backend.hpp"
#include "hip/kernels.hpp"

namespace latentkv::emulator {

Result<BackendPtr> open_cdna(int device) {
  using Kernels = detail::gpu::HipKernels<EmulatedGpu<Family::cdna>>;
  return detail::gpu::DeviceBackend<Api<Family::cdna>, Kernels>::open(device);
}

}  // namespace latentkv::emulator
