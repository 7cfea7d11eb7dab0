#include <string_view>

#include "gpu/device_backend.hpp"
#include "kernels.hpp"
#include "latentkv/hip.hpp"
#include "runtime.hpp"

namespace latentkv {
namespace {

template <detail::gpu::Family Kind>
Result<BackendPtr> open_family(int device) {
  using namespace detail::gpu;
  return DeviceBackend<HipApi<Kind>, HipKernels<Amd<Kind>>>::open(device);
}

}  // namespace

Result<BackendPtr> hip_backend(int device) {
  using namespace detail::gpu;
  LATENTKV_ASSIGN(const auto found, Device<HipApi<Family::cdna>>::open(device));
  const std::string_view chip = found.chip().architecture;
  // Some releases of HIP end the process when asked for a kernel that the binary lacks.
  constexpr std::string_view kBuilt = LATENTKV_HIP_ARCHITECTURES;
  if (kBuilt.find(chip) == std::string_view::npos) {
    return detail::unsupported("hip device ", device, " is a ", chip,
                               ", expected one that this build has kernels for: ", kBuilt);
  }
  if (chip.starts_with("gfx11")) return open_family<Family::rdna3>(device);
  return open_family<Family::cdna>(device);
}

}  // namespace latentkv
