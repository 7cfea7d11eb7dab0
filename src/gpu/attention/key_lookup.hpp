// From a key's position to its bytes in the cache.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/call.hpp"

namespace latentkv::detail::gpu {

struct KeyLocation {
  int page;  ///< Negative if there is no such key, or its index is bad.
  int token;

  /// `entry` is what KeyLookup::entry returned for `position`.
  static constexpr KeyLocation of(const Call& call, int entry, int position) {
    const bool is_sparse = call.mask == MaskKind::sparse;
    const bool is_paged = !is_sparse && call.table_kind != PageTableView::Kind::contiguous;
    const unsigned offset = (is_paged ? 0U : entry) + (is_sparse ? 0U : position);
    const unsigned page = is_paged ? entry : call.page_size.quotient(offset);
    const bool exists = entry >= 0 && page < static_cast<unsigned>(call.num_pages);
    return {exists ? static_cast<int>(page) : -1,
            static_cast<int>(call.page_size.remainder(offset))};
  }

  constexpr bool exists() const { return page >= 0; }

  /// For a key that does not exist, this is an address in page 0, which must not be read.
  LATENTKV_DEVICE const std::byte* address(const Call& call, int part, int kv_head) const {
    return call.parts[part].plane.at(max(page, 0), token, part == rope_part ? 0 : kv_head);
  }

  /// Null if the key does not exist.
  LATENTKV_DEVICE const std::byte* row(const Call& call, int part, int kv_head) const {
    return exists() ? address(call, part, kv_head) : nullptr;
  }
};

/// Reads the page table or sparse list. This is a separate step from KeyLocation::of, so that a
/// kernel can issue the load a tile ahead.
struct alignas(kVecBytes) KeyLookup {
  const std::int32_t* entries;
  KeyRange keys;

  static constexpr KeyLookup of(const Call& call, const RowTile& tile) {
    if (call.mask == MaskKind::sparse) {
      return {call.sparse_slots + std::int64_t{tile.token} * call.sparse_width, tile.keys};
    }
    if (call.table_kind == PageTableView::Kind::padded) {
      return {call.pages + std::int64_t{tile.table_row} * call.pages_per_row, tile.keys};
    }
    const bool is_contiguous = call.table_kind == PageTableView::Kind::contiguous;
    return {(is_contiguous ? call.page_offsets : call.pages) + tile.table_row, tile.keys};
  }

  /// The key's page, its slot under a sparse mask, or the first slot of a contiguous sequence.
  template <class Gpu>
  LATENTKV_DEVICE int entry(const Call& call, int position) const {
    if (position < keys.begin || position >= keys.end) return -1;
    return Gpu::load(entries + call.keys_per_entry.quotient(position));
  }
};

}  // namespace latentkv::detail::gpu
