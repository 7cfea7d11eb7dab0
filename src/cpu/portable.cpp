#define LATENTKV_TARGET LATENTKV_TARGET_PORTABLE

#include "instruction_sets.hpp"
#include "latentkv/kernels/cpu_templates.hpp"

namespace latentkv::detail {

BackendPtr make_portable_backend(const Executor& executor) {
  return instantiate_cpu_backend<>(executor);
}

}  // namespace latentkv::detail
