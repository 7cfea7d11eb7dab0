#include "instantiate.cuh"
#include "kernels.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE_MMA(HeadDim256Rows32);

}  // namespace latentkv::detail::gpu
