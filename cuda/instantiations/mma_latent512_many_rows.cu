#include "instantiate.cuh"
#include "kernels.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE_MMA(Latent512Rows64);

}  // namespace latentkv::detail::gpu
