#include "emulator/runtime.hpp"
#include "gpu/device_backend.hpp"

namespace latentkv::emulator {

Result<BackendPtr> open_nvidia(int device) {
  return detail::gpu::DeviceBackend<Api<Family::nvidia>>::open(device);
}

}  // namespace latentkv::emulator
