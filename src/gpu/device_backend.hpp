// The Backend of every GPU. A vendor supplies its runtime as `Api` (device.hpp), and its attention
// kernels as a KernelList (attention/kernel_list.hpp).
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "gpu/attention/device_attention.hpp"
#include "gpu/device.hpp"
#include "gpu/operations/batch_setup.hpp"
#include "gpu/operations/cache_access.hpp"
#include "gpu/operations/cache_copy.hpp"
#include "gpu/operations/chunk_setup.hpp"
#include "gpu/operations/compressed_kv.hpp"
#include "gpu/operations/matmul.hpp"
#include "gpu/operations/merge.hpp"
#include "gpu/operations/top_k.hpp"
#include "gpu/operations/transform.hpp"
#include "latentkv/detail/attention/check_arguments.hpp"
#include "latentkv/detail/attention/layer_backend.hpp"

namespace latentkv::detail::gpu {

template <class Api, class AttentionKernels>
class DeviceBackend final : public DeviceLayerBackend {
 public:
  static Result<BackendPtr> open(int ordinal) {
    LATENTKV_ASSIGN(DeviceProperties chip, Device<Api>::read_properties(ordinal));
    return open(ordinal, std::move(chip));
  }

  static Result<BackendPtr> open(int ordinal, DeviceProperties chip) {
    LATENTKV_ASSIGN(Device<Api> device, Device<Api>::open(ordinal, std::move(chip)));
    using Gpu = typename Api::Gpu;
    // Attention's main kernel is loaded by its plan.
    const Status loaded = device.template load<
        ScheduleKernel<Gpu>, CombineKernel<Gpu>, WriteKernel<Gpu>, ScalePlaneWriteKernel<Gpu>,
        GatherKernel<Gpu>, CopyKernel<Gpu>, MergeKernel<Gpu>, TransformKernel<Gpu>,
        SimtMatmulKernel<Gpu>, TokenMetadataKernel<Gpu>, PaddingKernel<Gpu>, TopKKernel<Gpu>,
        TopKMergeKernel<Gpu>, WindowIndicesKernel<Gpu>, CompressKernel<Gpu>,
        InvariantCombineKernel<Gpu>, ChunkSetupKernel<Gpu>, ChunkOverflowKernel<Gpu>>();
    LATENTKV_TRY(loaded);
    if constexpr (Gpu::kArch != Arch::generic) {
      LATENTKV_TRY(device.template load<MmaMatmulKernel<Gpu>>());
    }
    return BackendPtr(std::make_shared<DeviceBackend>(std::move(device)));
  }

  explicit DeviceBackend(Device<Api> device)
      : device_(std::move(device)),
        name_(concat(Api::kName, "-", device_.chip().architecture,
                     device_.chip().uses_wgmma ? "-wgmma" : "")) {}

  std::string_view name() const override { return name_; }
  int threads() const override { return 1; }

  Result<Buffer> allocate(std::size_t bytes) const override { return device_.allocate(bytes); }

  Status upload(std::span<const std::byte> host, std::span<std::byte> target,
                Stream stream) const override {
    LATENTKV_TRY(check_bytes("target", target, host.size()));
    return device_.copy(target.data(), host.data(), host.size(), stream);
  }

  Status download(std::span<const std::byte> source, std::span<std::byte> host,
                  Stream stream) const override {
    LATENTKV_TRY(check_bytes("host", host, source.size()));
    return device_.copy(host.data(), source.data(), source.size(), stream);
  }

  Status write_cache(const CacheView& cache, std::span<const std::int64_t> slots,
                     const TokenRows<InputView>& rows, Stream stream) const override {
    return gpu::write_cache(device_, cache, slots, rows, stream);
  }

  Status write_latents(const CacheView& cache, std::span<const std::int64_t> slots,
                       const LatentRows& rows, Stream stream) const override {
    return gpu::write_latents(device_, cache, slots, rows, stream);
  }

  Status gather_cache(const CacheView& cache, std::span<const std::int64_t> slots,
                      const TokenRows<OutputView>& rows, Stream stream) const override {
    return gpu::gather_cache(device_, cache, slots, rows, stream);
  }

  Status copy_cache(const CacheView& source, std::span<const std::int64_t> from,
                    const CacheView& target, std::span<const std::int64_t> to,
                    Stream stream) const override {
    return gpu::copy_cache(device_, source, from, target, to, stream);
  }

  Status merge_states(const MergeArgs& args, Stream stream) const override {
    return gpu::merge_states(device_, args, stream);
  }

  Status transform_rows(const TransformArgs& args, Stream stream) const override {
    return gpu::transform_rows(device_, args, stream);
  }

  Status multiply(const ProductArgs& args, Stream stream) const override {
    return gpu::multiply(device_, args, stream);
  }

 private:
  Result<std::shared_ptr<const AttentionKernel>> make_kernel(
      const AttentionShape& shape, const PlanOptions& options) const override {
    LATENTKV_ASSIGN(MainKernel main, make_main_kernel(device_, {device_.chip(), shape, options},
                                                      AttentionKernels{}));
    return DeviceAttention<Api>::create(device_, shape, options, std::move(main));
  }

  Status check_address(std::string_view name, const void* address) const override {
    return device_.check_accessible({{name, address}});
  }

  Status prepare_token_metadata(const TokenMetadataArgs& setup, Stream stream) const override {
    return gpu::prepare_token_metadata(device_, setup, stream);
  }

  Status cache_latents(const LatentWrite& write, Stream stream) const override {
    return gpu::cache_latents(device_, write, stream);
  }

  Status run_fused(const FusedOps& ops, Stream stream) const override {
    return gpu::run_fused(*this, device_, ops, stream);
  }

  Status set_up_chunk(const ChunkSetup& setup, Stream stream) const override {
    return gpu::set_up_chunk(device_, setup, stream);
  }

  Status mark_overflow(const ChunkOverflow& overflow, Stream stream) const override {
    return gpu::mark_overflow(device_, overflow, stream);
  }

  Status build_window_indices(const WindowIndicesArgs& args, Stream stream) const override {
    return gpu::build_window_indices(device_, args, stream);
  }

  Status compress(const CompressArgs& args, Stream stream) const override {
    return gpu::compress(device_, args, stream);
  }

  std::size_t top_k_workspace_bytes(const TopKShape& shape) const override {
    return gpu::top_k_workspace_bytes(shape);
  }

  Status indexer_top_k(const TopKArgs& args, std::span<std::byte> workspace,
                       Stream stream) const override {
    return gpu::indexer_top_k(device_, args, workspace, stream);
  }

  Device<Api> device_;
  std::string name_;
};

}  // namespace latentkv::detail::gpu
