// From a key's position to its bytes in the cache.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/params.hpp"

namespace latentkv::detail::gpu {

struct KeyLocation {
  int page;  ///< Negative if there is no such key, or its index is bad.
  int token;

  /// `entry` is what KeyLookup::entry returned for `position`.
  static constexpr KeyLocation of(const AttentionParams& params, const KvCacheParams& cache,
                                  int entry, int position) {
    const bool is_sparse = params.mask == MaskKind::sparse;
    const bool is_paged = !is_sparse && params.table_kind != PageTableView::Kind::contiguous;
    const unsigned offset = (is_paged ? 0U : entry) + (is_sparse ? 0U : position);
    const unsigned page = is_paged ? entry : cache.page_size.quotient(offset);
    const bool exists = entry >= 0 && page < static_cast<unsigned>(cache.num_pages);
    return {exists ? static_cast<int>(page) : -1,
            static_cast<int>(cache.page_size.remainder(offset))};
  }

  constexpr bool exists() const { return page >= 0; }

  /// For a key that does not exist, this is an address in page 0, which must not be read.
  LATENTKV_DEVICE const std::byte* address(const KvCacheParams& cache, int part,
                                           int kv_head) const {
    return cache.parts[part].plane.at(max(page, 0), token, part == rope_part ? 0 : kv_head);
  }

  /// Null if the key does not exist.
  LATENTKV_DEVICE PartAddress row(const KvCacheParams& cache, int part, int kv_head) const {
    if (!exists()) return {};
    return cache.parts[part].in_page(page, token, part == rope_part ? 0 : kv_head);
  }
};

/// Reads the page table or sparse lists. This is a separate step from KeyLocation::of, so that a
/// kernel can issue the load a tile ahead.
struct alignas(kVecBytes) KeyLookup {
  int row;
  int first_cache_end;  ///< No key lies between this position and the extra cache's first.
  KeyRange keys;

  static constexpr KeyLookup of(const AttentionParams& params, const QTile& tile) {
    return {tile.table_row, params.mask == MaskKind::sparse ? tile.prefix : tile.keys.end,
            tile.keys};
  }

  /// The key's page, its slot under a sparse mask, or the first slot of a contiguous sequence.
  template <class Gpu>
  LATENTKV_DEVICE int entry(const AttentionParams& params, const KvCacheParams& cache,
                            int position) const {
    const bool is_padding = cache.first_key == 0 && position >= first_cache_end;
    if (position < keys.begin || position >= keys.end || is_padding) return -1;
    return Gpu::load(cache.entries + std::int64_t{row} * cache.entries_per_row +
                     params.keys_per_entry.quotient(position - cache.first_key));
  }
};

}  // namespace latentkv::detail::gpu
