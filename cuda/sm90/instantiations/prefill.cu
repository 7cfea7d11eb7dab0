#include "instantiations/instantiate.cuh"
#include "sm90/prefill_kernel.hpp"
#include "sm90/primitives.cuh"

namespace latentkv::detail::gpu {

template const void* entry_point<sm90::WgmmaPrefillKernel<Hopper, sm90::Prefill128, DType::bf16>>();
template const void* entry_point<sm90::WgmmaPrefillKernel<Hopper, sm90::Prefill128, DType::f16>>();
template const void* entry_point<sm90::WgmmaPrefillKernel<Hopper, sm90::Prefill192, DType::bf16>>();
template const void* entry_point<sm90::WgmmaPrefillKernel<Hopper, sm90::Prefill192, DType::f16>>();
template const void* entry_point<sm90::WgmmaPrefillKernel<Hopper, sm90::Prefill256, DType::bf16>>();
template const void* entry_point<sm90::WgmmaPrefillKernel<Hopper, sm90::Prefill256, DType::f16>>();

}  // namespace latentkv::detail::gpu
