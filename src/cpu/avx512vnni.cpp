#define LATENTKV_TARGET LATENTKV_TARGET_AVX512_VNNI

#include "common_widths.hpp"
#include "instruction_sets.hpp"

#ifdef LATENTKV_BUILD_AMX
#include "amx_backend.hpp"
#endif

namespace latentkv::detail {

BackendPtr make_avx512vnni_backend(const Executor& executor) {
  return make_backend_for_common_widths(executor);
}

#ifdef LATENTKV_BUILD_AMX
// In this unit, so that the two back ends share all their other kernels.
BackendPtr make_amx_backend(const Executor& executor) {
  return make_backend_for_common_widths<AmxBackend>(executor);
}
#endif

}  // namespace latentkv::detail
