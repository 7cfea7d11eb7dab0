#include <cuda_runtime_api.h>

#define LATENTKV_VENDOR(name) cuda##name
#include "conformance/vendor_graph_runner.hpp"

namespace latentkv::conformance {

Result<GraphRunnerPtr> make_cuda_graph_runner() {
  return VendorGraphRunner<>::create();
}

}  // namespace latentkv::conformance
