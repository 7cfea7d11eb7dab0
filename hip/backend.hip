// This file has no device code, so the compiler's pass for each chip skips it.
#ifndef __HIP_DEVICE_COMPILE__

#include <string_view>

#include "chips.hpp"
#include "gpu/device_backend.hpp"
#include "kernels.hpp"
#include "latentkv/hip.hpp"
#include "runtime.hpp"

namespace latentkv {
namespace {

using detail::gpu::Arch;

constexpr std::string_view kBuilt = LATENTKV_HIP_ARCHITECTURES;

/// Opens the back end of the chip's architecture. Only the architectures of `kBuilt` are
/// instantiated.
template <Arch Kind, Arch... Others>
Result<BackendPtr> open_arch(int device, std::string_view chip) {
  using namespace detail::gpu;
  if constexpr (has_arch(kBuilt, Kind)) {
    // Some releases of HIP end the process when asked for a kernel that the binary lacks.
    if (arch_of(chip) == Kind && has_chip(kBuilt, chip)) {
      return DeviceBackend<HipApi<Kind>, HipKernels<Amd<Kind>>>::open(device);
    }
  }
  if constexpr (sizeof...(Others) > 0) {
    return open_arch<Others...>(device, chip);
  } else {
    return detail::unsupported("hip device ", device, " is a ", chip,
                               ", expected one that this build has kernels for: ", kBuilt,
                               " (add it to LATENTKV_HIP_ARCHITECTURES if that is set, "
                               "and otherwise to GPU_TARGETS)");
  }
}

}  // namespace

Result<BackendPtr> hip_backend(int device) {
  using namespace detail::gpu;
  LATENTKV_ASSIGN(const auto found, Device<HipApi<Arch::generic>>::open(device));
  return open_arch<Arch::cdna, Arch::rdna3, Arch::rdna4, Arch::generic>(device,
                                                                        found.chip().architecture);
}

}  // namespace latentkv

#endif
