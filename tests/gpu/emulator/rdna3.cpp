#include "emulator/runtime.hpp"
#include "gpu/device_backend.hpp"

namespace latentkv::emulator {

Result<BackendPtr> open_rdna3(int device) {
  return detail::gpu::DeviceBackend<Api<Family::rdna3>>::open(device);
}

}  // namespace latentkv::emulator
