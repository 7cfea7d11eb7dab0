#include "instantiations/instantiate.cuh"
#include "kernels.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE_MMA(Heads256Rows128);

}  // namespace latentkv::detail::gpu
