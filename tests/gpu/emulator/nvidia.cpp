#include "cuda/kernels.hpp"
#include "emulator/hopper.hpp"
#include "emulator/runtime.hpp"
#include "gpu/device_backend.hpp"

namespace latentkv::emulator {

Result<BackendPtr> open_nvidia(int device) {
  using Kernels = detail::gpu::CudaKernels<EmulatedGpu<Arch::nvidia>>;
  return detail::gpu::DeviceBackend<Api<Arch::nvidia>, Kernels>::open(device);
}

}  // namespace latentkv::emulator
