#include "gpu/attention/combine_kernel.hpp"
#include "gpu/attention/invariant_combine_kernel.hpp"
#include "gpu/attention/schedule_kernel.hpp"
#include "gpu/attention/simt_kernel.hpp"
#include "instantiate.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE(ScheduleKernel);
LATENTKV_INSTANTIATE(SimtKernel);
LATENTKV_INSTANTIATE(CombineKernel);
LATENTKV_INSTANTIATE(InvariantCombineKernel);

}  // namespace latentkv::detail::gpu
