#include "instantiate.cuh"
#include "kernels.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE_MMA(HeadDim128Rows16);
LATENTKV_INSTANTIATE_MMA(HeadDim128Rows128);

}  // namespace latentkv::detail::gpu
