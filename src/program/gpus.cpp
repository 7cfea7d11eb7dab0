#include "program/gpus.hpp"

#include "latentkv/cuda.hpp"
#include "latentkv/hip.hpp"

namespace latentkv::cli {
namespace {

Status not_built(const std::string& name) {
  return detail::unsupported("this build has no ", name, " back end: configure it with -DLATENTKV_",
                             name == "cuda" ? "CUDA" : "HIP", "=ON");
}

}  // namespace

Result<BackendPtr> make_gpu_backend(const std::string& name) {
#ifdef LATENTKV_HAS_CUDA
  if (name == "cuda") return cuda_backend();
#endif
#ifdef LATENTKV_HAS_HIP
  if (name == "hip") return hip_backend();
#endif
  return not_built(name);
}

Result<RecorderPtr> make_recorder(const std::string& name) {
#ifdef LATENTKV_HAS_CUDA
  if (name == "cuda") return conformance::make_cuda_recorder();
#endif
#ifdef LATENTKV_HAS_HIP
  if (name == "hip") return conformance::make_hip_recorder();
#endif
  return not_built(name);
}

}  // namespace latentkv::cli
