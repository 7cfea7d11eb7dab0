#include "instantiate.cuh"
#include "kernels.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE_MMA(Heads128Rows16);
LATENTKV_INSTANTIATE_MMA(Heads128Rows128);

}  // namespace latentkv::detail::gpu
