#include "emulator/runtime.hpp"
#include "gpu/device_backend.hpp"

namespace latentkv::emulator {

Result<BackendPtr> open_cdna(int device) {
  return detail::gpu::DeviceBackend<Api<Family::cdna>>::open(device);
}

}  // namespace latentkv::emulator
