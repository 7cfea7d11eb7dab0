#include "emulator/runtime.hpp"
#include "gpu/device_backend.hpp"
#include "hip/kernels.hpp"

namespace latentkv::emulator {

Result<BackendPtr> open_rdna4(int device) {
  using Kernels = detail::gpu::HipKernels<EmulatedGpu<Arch::rdna4>>;
  return detail::gpu::DeviceBackend<Api<Arch::rdna4>, Kernels>::open(device);
}

}  // namespace latentkv::emulator
