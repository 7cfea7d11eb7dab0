#include "graph_runners.hpp"

namespace latentkv::cli {

Result<GraphRunnerPtr> make_graph_runner(const std::string& backend) {
#ifdef LATENTKV_HAS_CUDA
  if (backend == "cuda") return conformance::make_cuda_graph_runner();
#endif
#ifdef LATENTKV_HAS_HIP
  if (backend == "hip") return conformance::make_hip_graph_runner();
#endif
  return Status(StatusCode::unsupported, "this build has no graph runner for " + backend);
}

}  // namespace latentkv::cli
