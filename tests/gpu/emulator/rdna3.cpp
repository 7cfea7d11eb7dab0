#include "emulator/runtime.hpp"
#include "gpu/device_backend.hpp"
#include "hip/kernels.hpp"

namespace latentkv::emulator {

Result<BackendPtr> open_rdna3(int device) {
  using Kernels = detail::gpu::HipKernels<EmulatedGpu<Arch::rdna3>>;
  return detail::gpu::DeviceBackend<Api<Arch::rdna3>, Kernels>::open(device);
}

}  // namespace latentkv::emulator
