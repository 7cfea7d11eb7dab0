#include "gpu/operations/cache_access.hpp"
#include "gpu/operations/cache_copy.hpp"
#include "instantiate.cuh"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE(WriteKernel);
LATENTKV_INSTANTIATE(ScalePlaneWriteKernel);
LATENTKV_INSTANTIATE(GatherKernel);
LATENTKV_INSTANTIATE(CopyKernel);

}  // namespace latentkv::detail::gpu
