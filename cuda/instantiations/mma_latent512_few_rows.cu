#include "instantiate.cuh"
#include "kernels.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE_MMA(Latent512Rows16);
LATENTKV_INSTANTIATE_MMA(Latent512Rows32);

}  // namespace latentkv::detail::gpu
