#include <cstdlib>
#include <string>

#include "gpu/device_backend.hpp"
#include "kernels.hpp"
#include "latentkv/cuda.hpp"
#include "runtime.cuh"

namespace latentkv {

Result<BackendPtr> cuda_backend(int device) {
  using namespace detail::gpu;
  constexpr int kMinComputeCapability = 80;
  LATENTKV_ASSIGN(const auto found, Device<CudaApi>::open(device));
  const std::string& chip = found.chip().architecture;
  if (std::atoi(chip.c_str() + chip.find('_') + 1) < kMinComputeCapability) {
    return detail::unsupported("cuda device ", device, " is an ", chip, ", expected sm_",
                               kMinComputeCapability, " or later");
  }
  return DeviceBackend<CudaApi, CudaKernels<Nvidia>>::open(device);
}

}  // namespace latentkv
