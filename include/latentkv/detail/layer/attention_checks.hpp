// Checks of an attention call's arrays that read none of them, for the layers and LatentAttention.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "latentkv/detail/attention/check_step.hpp"
#include "latentkv/detail/attention/layer_backend.hpp"
#include "latentkv/detail/cache/part.hpp"

namespace latentkv::detail {

/// An array by its name. An empty one has no address.
struct NamedArray {
  NamedArray(std::string_view its_name, const void* data) : name(its_name), address(data) {}

  template <class T>
  NamedArray(std::string_view its_name, std::span<T> array)
      : NamedArray(its_name, array.empty() ? nullptr : array.data()) {}

  std::string_view name;
  const void* address;
};

inline Status check_addresses(const DeviceLayerBackend& device,
                              std::initializer_list<NamedArray> arrays) {
  for (const NamedArray& array : arrays) {
    LATENTKV_TRY(device.check_address(array.name, array.address));
  }
  return {};
}

inline Status check_cache_addresses(const DeviceLayerBackend& device, const CacheView& cache,
                                    const PageTableView& table) {
  const auto if_present = [](const CachePart& part) {
    return part.width > 0 ? part.plane.data : nullptr;
  };
  return check_addresses(device, {{"cache.key", cache.key.data},
                                  {"cache.rope", if_present(CachePart::rope(cache))},
                                  {"cache.value", if_present(CachePart::value(cache))},
                                  {"cache.scales", CachePart::key(cache).scales.data},
                                  {"page_table.pages", table.pages()},
                                  {"page_table.offsets", table.offsets()}});
}

/// Checks the size and the address of each array that a mask of `kind` reads for `tokens` queries.
inline Status check_device_mask(const DeviceLayerBackend& device, MaskKind kind,
                                const MaskData& mask, std::int64_t tokens) {
  const auto check = [&](const NamedArray& array, std::size_t size, std::int64_t needed) {
    LATENTKV_TRY(check_size(array.name, size, needed));
    return device.check_address(array.name, array.address);
  };
  if (accepts_draft_mask(kind) && !mask.drafts.empty()) {
    LATENTKV_TRY(check({"mask.drafts", mask.drafts}, mask.drafts.size(), tokens));
  }
  if (kind == MaskKind::ranges)
    return check({"mask.ranges", mask.ranges}, mask.ranges.size(), tokens);
  if (kind == MaskKind::tree) return check({"mask.tree", mask.tree}, mask.tree.size(), tokens);
  if (kind != MaskKind::sparse) return {};
  if (!mask.sparse_lengths.empty()) {
    LATENTKV_TRY(
        check({"mask.sparse_lengths", mask.sparse_lengths}, mask.sparse_lengths.size(), tokens));
  }
  return check({"mask.sparse_slots", mask.sparse_slots}, mask.sparse_slots.size(),
               tokens * mask.sparse_width);
}

/// Checks what a device reads to attend for `tokens` queries, except for the queries themselves.
inline Status check_device_batch(const DeviceLayerBackend& device, MaskKind kind,
                                 const CacheView& cache, const Batch& batch, const MaskData& mask,
                                 int tokens) {
  LATENTKV_TRY(check_range("max_total_kv_length", batch.max_total_kv_length, 0,
                           std::int64_t{kMaxCount} * kMaxKvLength));
  LATENTKV_TRY(check_addresses(device, {{"query_offsets", batch.query_offsets}}));
  if (kind != MaskKind::sparse) {
    LATENTKV_TRY(check_addresses(device, {{"kv_lengths", batch.kv_lengths}}));
  }
  LATENTKV_TRY(check_cache_addresses(device, cache, batch.page_table));
  return check_device_mask(device, kind, mask, tokens);
}

}  // namespace latentkv::detail
