#include "recorders.hpp"

namespace latentkv::cli {

Result<RecorderPtr> make_recorder(const std::string& backend) {
#ifdef LATENTKV_HAS_CUDA
  if (backend == "cuda") return conformance::make_cuda_recorder();
#endif
#ifdef LATENTKV_HAS_HIP
  if (backend == "hip") return conformance::make_hip_recorder();
#endif
  return Status(StatusCode::unsupported, "this build has no graph recorder for " + backend);
}

}  // namespace latentkv::cli
