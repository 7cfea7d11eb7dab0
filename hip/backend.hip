#include <string_view>

#include "gpu/device_backend.hpp"
#include "latentkv/hip.hpp"
#include "runtime.hpp"

namespace latentkv {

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
  if (chip.starts_with("gfx11")) return DeviceBackend<HipApi<Family::rdna3>>::open(device);
  return DeviceBackend<HipApi<Family::cdna>>::open(device);
}

}  // namespace latentkv
