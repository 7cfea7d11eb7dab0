#include "program/gpus.hpp"

#include "latentkv/cuda.hpp"
#include "latentkv/hip.hpp"
#include "program/messages.hpp"

namespace latentkv::cli {

Result<BackendPtr> make_gpu_backend(const std::string& name) {
#ifdef LATENTKV_HAS_CUDA
  if (name == "cuda") return cuda_backend();
#endif
#ifdef LATENTKV_HAS_HIP
  if (name == "hip") return hip_backend();
#endif
  return unsupported("this build has no ", name, " back end: configure it with -DLATENTKV_",
                     name == "cuda" ? "CUDA" : "HIP", "=ON");
}

}  // namespace latentkv::cli
