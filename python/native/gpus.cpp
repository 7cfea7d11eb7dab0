#include "gpus.hpp"

#include "latentkv/cuda.hpp"
#include "latentkv/hip.hpp"

namespace latentkv::python {

std::vector<std::string> gpu_names() {
  std::vector<std::string> names;
#ifdef LATENTKV_HAS_CUDA
  names.emplace_back("cuda");
#endif
#ifdef LATENTKV_HAS_HIP
  names.emplace_back("hip");
#endif
  return names;
}

Result<BackendPtr> open_gpu(const std::string& name, [[maybe_unused]] int device,
                            [[maybe_unused]] const std::string& instruction_set) {
#ifdef LATENTKV_HAS_CUDA
  if (name == "cuda") return cuda_backend({.device = device, .instruction_set = instruction_set});
#endif
#ifdef LATENTKV_HAS_HIP
  if (name == "hip") return hip_backend(device);
#endif
  return detail::unsupported("this build has no ", name,
                             " back end: install latentkv again where that toolkit is found");
}

}  // namespace latentkv::python
