#include "instantiate.hpp"
#include "kernels.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE_MMA(Latent256AnyRows);
LATENTKV_INSTANTIATE_MMA(Latent512FewRows);
LATENTKV_INSTANTIATE_MMA(Latent512ManyRows);

}  // namespace latentkv::detail::gpu
