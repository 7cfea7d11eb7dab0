#include "instantiate.hpp"
#include "kernels.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE_MMA(Heads128FewRows);
LATENTKV_INSTANTIATE_MMA(Heads128ManyRows);
LATENTKV_INSTANTIATE_MMA(Heads256AnyRows);

}  // namespace latentkv::detail::gpu
