#include <cuda_runtime_api.h>

#define LATENTKV_VENDOR(name) cuda##name
#include "conformance/vendor_recorder.hpp"

namespace latentkv::conformance {

Result<RecorderPtr> make_cuda_recorder() {
  return VendorRecorder<>::create();
}

}  // namespace latentkv::conformance
