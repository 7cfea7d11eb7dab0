#include "instantiations/instantiate.cuh"
#include "sm90/absorbed_kernel.hpp"
#include "sm90/primitives.cuh"

namespace latentkv::detail::gpu {

template const void*
entry_point<sm90::WgmmaAbsorbedKernel<Hopper, CacheFormat::bf16, DType::bf16>>();
template const void* entry_point<sm90::WgmmaAbsorbedKernel<Hopper, CacheFormat::f16, DType::f16>>();

}  // namespace latentkv::detail::gpu
