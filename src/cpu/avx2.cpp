#define LATENTKV_TARGET LATENTKV_TARGET_AVX2

#include "avx2f32_backend.hpp"
#include "common_widths.hpp"
#include "instruction_sets.hpp"

namespace latentkv::detail {

BackendPtr make_avx2_backend(const Executor& executor) {
  return make_backend_for_common_widths(executor);
}

// In this unit, so that the two back ends share all their kernels.
BackendPtr make_avx2f32_backend(const Executor& executor) {
  return make_backend_for_common_widths<Avx2F32Backend>(executor);
}

}  // namespace latentkv::detail
