#include "program/gpus.hpp"

#include "latentkv/cuda.hpp"
#include "latentkv/hip.hpp"
#include "program/messages.hpp"

namespace latentkv::cli {

Result<BackendPtr> make_gpu_backend(const std::string& name,
                                    [[maybe_unused]] const std::string& instruction_set) {
#ifdef LATENTKV_HAS_CUDA
  if (name == "cuda") return cuda_backend({.instruction_set = instruction_set});
#endif
#ifdef LATENTKV_HAS_HIP
  if (name == "hip") return hip_backend();
#endif
  return unsupported("this build has no ", name, " back end: configure it with -DLATENTKV_",
                     name == "cuda" ? "CUDA" : "HIP", "=ON");
}

Result<std::vector<std::string>> gpu_instruction_sets([[maybe_unused]] const std::string& name) {
#ifdef LATENTKV_HAS_CUDA
  if (name == "cuda") return cuda_instruction_sets();
#endif
  return std::vector<std::string>();
}

}  // namespace latentkv::cli
