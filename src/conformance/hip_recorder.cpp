#include <hip/hip_runtime_api.h>

#define LATENTKV_VENDOR(name) hip##name
#include "conformance/vendor_recorder.hpp"

namespace latentkv::conformance {

Result<RecorderPtr> make_hip_recorder() {
  return VendorRecorder<>::create();
}

}  // namespace latentkv::conformance
