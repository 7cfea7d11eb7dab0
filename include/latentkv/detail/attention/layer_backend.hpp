// What every back end offers the layers, beyond the public calls of Backend.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "latentkv/attention/backend.hpp"
#include "latentkv/detail/attention/layer_operations.hpp"

namespace latentkv::detail {

/// Backend's only direct subclass. These calls check no extent and no index.
class LayerBackend : public Backend {
 public:
  virtual Status prepare_token_metadata(const TokenMetadataArgs& setup, Stream stream) const = 0;
  /// `write_latents` without its checks.
  virtual Status cache_latents(const LatentWrite& write, Stream stream) const = 0;
  virtual Status build_window_indices(const WindowIndicesArgs& args, Stream stream) const = 0;
  virtual Status compress(const CompressArgs& args, Stream stream) const = 0;
  /// The size of `indexer_top_k`'s workspace, at any alignment.
  virtual std::size_t top_k_workspace_bytes(const TopKShape& shape) const = 0;
  virtual Status indexer_top_k(const TopKArgs& args, std::span<std::byte> workspace,
                               Stream stream) const = 0;

  /// Runs the operations one after another, in f32. It leaves out the padding.
  Status run_unfused(const FusedOps& ops, Stream stream) const {
    if (ops.input_norm.tokens > 0) LATENTKV_TRY(transform_rows(ops.input_norm, stream));
    for (ProductArgs product : ops.products) {
      product.batch_invariant = ops.batch_invariant;
      LATENTKV_TRY(multiply(product, stream));
    }
    if (ops.transform.tokens > 0) LATENTKV_TRY(transform_rows(ops.transform, stream));
    return ops.write.slots.empty() ? Status() : cache_latents(ops.write, stream);
  }

 protected:
  LayerBackend() : Backend(BackendKey()) {}
};

/// Every back end whose `is_device()` is true.
class DeviceLayerBackend : public LayerBackend {
 public:
  bool is_device() const final { return true; }

  /// Refuses an array that the device cannot reach. Null passes.
  virtual Status check_address(std::string_view name, const void* address) const = 0;
  virtual Status run_fused(const FusedOps& ops, Stream stream) const = 0;
  virtual Status set_up_chunk(const ChunkSetup& setup, Stream stream) const = 0;
  virtual Status mark_overflow(const ChunkOverflow& overflow, Stream stream) const = 0;
};

}  // namespace latentkv::detail
