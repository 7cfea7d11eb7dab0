// Backend::multiply and the layers' FusedOps on a GPU. The architecture and the types alone choose
// the kernel.
#pragma once

#include "gpu/operations/fused_matmul.hpp"
#include "gpu/operations/simt_matmul.hpp"
#include "latentkv/detail/attention/check_operations.hpp"
#include "latentkv/detail/attention/layer_backend.hpp"

namespace latentkv::detail::gpu {

/// Every tile of a product repeats a fused norm's work, which beyond this many tokens costs more
/// than a launch.
inline constexpr int kMaxTokensOfFusedNorm = 512;

template <class Api>
Status check_matmul(const Device<Api>& device, const ProductArgs& args) {
  LATENTKV_TRY(check_matmul_args(args));
  if (args.tokens == 0) return {};
  return device.check_accessible({{"weights", args.weights.data},
                                  {"weights.scales", args.weights.scales},
                                  {"input", args.input.data},
                                  {"output", args.output.data},
                                  {"bias", address_of(args.bias)}});
}

/// Whether the only product's loader can apply the input norm.
inline bool can_fuse_norm(const FusedOps& ops) {
  const TransformArgs& norm = ops.input_norm;
  if (norm.tokens == 0 || ops.products.size() != 1) return false;
  // The two ways round differently, so batch invariance needs the same one at every token count.
  if (norm.tokens > kMaxTokensOfFusedNorm && !ops.batch_invariant) return false;
  const ProductArgs& product = ops.products.front();
  const bool is_whole_input =
      norm.input.data == product.input.data && norm.width == product.input_width();
  return is_whole_input && is_aligned(product.input.data, kVecBytes) &&
         (norm.width | product.input.token_stride) % kVecValues == 0;
}

template <class Api>
Status run_on_matrix_cores(const Device<Api>& device, const FusedOps& ops, Stream stream) {
  using Kernel = MmaMatmulKernel<typename Api::Gpu>;
  Kernel kernel{};
  LATENTKV_TRY(check_range("the count of fused products", std::ssize(ops.products), 0,
                           FusedOps::kMaxProducts));
  for (std::size_t index = 0; index < ops.products.size(); ++index) {
    LATENTKV_TRY(check_matmul(device, ops.products[index]));
    kernel.products[index] = Kernel::Product::of(ops.products[index], ops.compute_type);
  }
  if (can_fuse_norm(ops)) {
    kernel.products[0].norm_weight = static_cast<const float*>(ops.input_norm.norm.weight.data);
    kernel.products[0].norm_epsilon = ops.input_norm.norm.epsilon;
  } else if (ops.input_norm.tokens > 0) {
    LATENTKV_TRY(transform_rows(device, ops.input_norm, stream));
  }
  if (!ops.write.slots.empty()) {
    if (has_scale_plane(ops.write.cache->layout.format())) {
      LATENTKV_TRY(cache_latents(device, ops.write, stream));
    } else {
      kernel.write = latent_write_kernel<typename Api::Gpu>(ops.write);
    }
  }
  kernel.transform.args = ops.transform;
  kernel.padding.args = ops.padding;
  return device.launch(kernel, device.grid_size_for(kernel.useful_blocks()),
                       sizeof(typename Kernel::Shared), stream);
}

template <class Api>
Status multiply(const Device<Api>& device, const ProductArgs& args, Stream stream) {
  using Gpu = typename Api::Gpu;
  if constexpr (Gpu::kArch != Arch::generic) {
    // Matrix cores take only what needs no rounding.
    const DType type = args.weights.dtype;
    if (dtype_bytes(type) == 2 && type == args.input.dtype && args.weights.scales == nullptr) {
      FusedOps ops{.products = {&args, 1}};
      ops.compute_type = type;
      return run_on_matrix_cores(device, ops, stream);
    }
  }
  using Kernel = SimtMatmulKernel<Gpu>;
  LATENTKV_TRY(check_matmul(device, args));
  return device.launch(Kernel{args}, device.grid_size_for(Kernel::Tile::count(args)),
                       sizeof(typename Kernel::Shared), stream);
}

/// `backend` is the one of `device`.
template <class Api>
Status run_fused(const LayerBackend& backend, const Device<Api>& device, const FusedOps& ops,
                 Stream stream) {
  using Gpu = typename Api::Gpu;
  if constexpr (Gpu::kArch != Arch::generic) {
    if (ops.compute_type != DType::f32) return run_on_matrix_cores(device, ops, stream);
  }
  LATENTKV_TRY(backend.run_unfused(ops, stream));
  const PaddingKernel<Gpu> padding{ops.padding};
  return device.launch(padding, device.grid_size_for(padding.blocks()), 0, stream);
}

}  // namespace latentkv::detail::gpu
