#define LATENTKV_TARGET LATENTKV_TARGET_AVX512

#include "common_widths.hpp"
#include "instruction_sets.hpp"

namespace latentkv::detail {

BackendPtr make_avx512_backend(const Executor& executor) {
  return make_backend_for_common_widths(executor);
}

}  // namespace latentkv::detail
