#include "instantiations/instantiate.cuh"
#include "sm90/absorbed_kernel.hpp"
#include "sm90/primitives.cuh"

namespace latentkv::detail::gpu {

template const void*
entry_point<sm90::WgmmaAbsorbedKernel<Hopper, CacheFormat::fp8, DType::bf16>>();
template const void* entry_point<sm90::WgmmaAbsorbedKernel<Hopper, CacheFormat::fp8, DType::f16>>();
template const void*
entry_point<sm90::WgmmaAbsorbedKernel<Hopper, CacheFormat::fp8_block, DType::bf16>>();
template const void*
entry_point<sm90::WgmmaAbsorbedKernel<Hopper, CacheFormat::fp8_v4, DType::bf16>>();

}  // namespace latentkv::detail::gpu
