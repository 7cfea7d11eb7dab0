// The shipped AVX-512 kernels, over SIMDe's software intrinsics.
#define LATENTKV_EMULATED_INTRINSICS

#include "simde_gaps.hpp"
// The intrinsics have to be declared first.
#include "latentkv/kernels/cpu_templates.hpp"

latentkv::Result<latentkv::BackendPtr> backend_under_test() {
  return latentkv::instantiate_cpu_backend<latentkv::KernelWidths<512, 64, 512>>();
}
