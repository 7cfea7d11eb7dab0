#include "emulator/runtime.hpp"
#include "gpu/device_backend.hpp"
#include "hip/kernels.hpp"

namespace latentkv::emulator {

Result<BackendPtr> open_cdna(int device) {
  using Kernels = detail::gpu::HipKernels<EmulatedGpu<Arch::cdna>>;
  return detail::gpu::DeviceBackend<Api<Arch::cdna>, Kernels>::open(device);
}

}  // namespace latentkv::emulator
