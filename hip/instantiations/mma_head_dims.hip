#include "instantiate.hpp"
#include "kernels.hpp"

namespace latentkv::detail::gpu {

LATENTKV_INSTANTIATE_MMA(HeadDim128FewRows);
LATENTKV_INSTANTIATE_MMA(HeadDim128ManyRows);
LATENTKV_INSTANTIATE_MMA(HeadDim256AnyRows);

}  // namespace latentkv::detail::gpu
