#include <hip/hip_runtime_api.h>

#define LATENTKV_VENDOR(name) hip##name
#include "conformance/vendor_graph_runner.hpp"

namespace latentkv::conformance {

Result<GraphRunnerPtr> make_hip_graph_runner() {
  return VendorGraphRunner<>::create();
}

}  // namespace latentkv::conformance
