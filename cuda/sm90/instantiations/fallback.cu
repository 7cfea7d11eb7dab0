#include "instantiations/instantiate.cuh"
#include "kernels.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE_MMA(Latent512Rows16Of64);
LATENTKV_INSTANTIATE_MMA(Latent512Rows32Of64);
LATENTKV_INSTANTIATE_MMA(HeadDim256Rows32Of128);

}  // namespace latentkv::detail::gpu
