// Backend::multiply on a GPU. The architecture and the types alone choose the kernel.
#pragma once

#include "gpu/operations/collectives.hpp"
#include "gpu/operations/mma_matmul.hpp"
#include "gpu/operations/simt_matmul.hpp"
#include "latentkv/detail/attention/check_operations.hpp"

namespace latentkv::detail::gpu {

template <class Kernel, class Api>
Status launch_matmul(const Device<Api>& device, const ProductArgs& args, Stream stream) {
  const int blocks = device.blocks_for(Kernel::Tile::count(args));
  return device.launch(Kernel{args}, blocks, sizeof(typename Kernel::Shared), stream);
}

template <class Api>
Status multiply(const Device<Api>& device, const ProductArgs& args, Stream stream) {
  using Gpu = typename Api::Gpu;
  LATENTKV_TRY(check_product(args));
  if (args.tokens == 0) return {};
  LATENTKV_TRY(device.check_accessible({{"weights", args.weights.data},
                                        {"weights.scales", args.weights.scales},
                                        {"input", args.input.data},
                                        {"output", args.output.data},
                                        {"bias", address_of(args.bias)}}));
  if constexpr (Gpu::kArch != Arch::generic) {
    using OnMatrixCores = MmaMatmulKernel<Gpu>;
    if (OnMatrixCores::supports(args)) return launch_matmul<OnMatrixCores>(device, args, stream);
  }
  return launch_matmul<SimtMatmulKernel<Gpu>>(device, args, stream);
}

}  // namespace latentkv::detail::gpu
