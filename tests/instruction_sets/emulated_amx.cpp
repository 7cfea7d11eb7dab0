// The shipped AMX kernels, over software tile registers and SIMDe's intrinsics.
#define LATENTKV_EMULATED_INTRINSICS
#define LATENTKV_TARGET LATENTKV_TARGET_AVX512_VNNI

#include "emulated_amx.hpp"

#include "simde_gaps.hpp"
// The instructions have to be declared first.
#include "cpu/amx_backend.hpp"

bool latentkv::detail::request_amx_permission() {
  return true;
}

latentkv::Result<latentkv::BackendPtr> backend_under_test() {
  return latentkv::BackendPtr(new latentkv::detail::AmxBackend<>({}));
}
