#include <string>
#include <vector>

#include "gpu/device_backend.hpp"
#include "instruction_sets.hpp"
#include "kernels.hpp"
#include "latentkv/cuda.hpp"
#include "runtime.cuh"

namespace latentkv {
namespace {

#ifdef LATENTKV_HAS_SM90
constexpr bool kHasSm90 = true;
using Kernels = detail::gpu::CudaKernels<detail::gpu::Nvidia>;
#else
constexpr bool kHasSm90 = false;
using Kernels = detail::gpu::Sm80Kernels<detail::gpu::Nvidia>;
#endif

}  // namespace

Result<std::vector<std::string>> cuda_instruction_sets(int device) {
  using namespace detail::gpu;
  LATENTKV_ASSIGN(const DeviceProperties chip, Device<CudaApi>::read_properties(device));
  return instruction_sets_of(chip, kHasSm90);
}

Result<BackendPtr> cuda_backend(const CudaOptions& options) {
  using namespace detail::gpu;
  LATENTKV_ASSIGN(const DeviceProperties found, Device<CudaApi>::read_properties(options.device));
  LATENTKV_ASSIGN(const DeviceProperties chip,
                  choose_instruction_set(found, kHasSm90, options.instruction_set));
  return DeviceBackend<CudaApi, Kernels>::open(options.device, chip);
}

Result<BackendPtr> cuda_backend(int device) {
  return cuda_backend(CudaOptions{.device = device});
}

}  // namespace latentkv
