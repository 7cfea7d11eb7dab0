// A page table lookup that survives any entry, for the host and for GPUs.
#pragma once

#include <cstdint>

#include "latentkv/cache/view.hpp"

namespace latentkv::detail {

/// The slot of a sequence's `position`, or -1 if the table gives it none inside the cache.
constexpr std::int64_t checked_slot(const PageTableView& table, const CacheView& cache,
                                    int sequence, int position) {
  const std::int32_t* const offsets = table.offsets().data();
  std::int64_t slot = -1;
  if (table.kind() == PageTableView::Kind::contiguous) {
    slot = std::int64_t{offsets[sequence]} + position;
  } else {
    const std::int64_t first = first_entry(table, sequence);
    const std::int64_t end = end_entry(table, sequence);
    const std::int64_t entry = first + position / cache.page_size;
    const auto entries = static_cast<std::int64_t>(table.pages().size());
    if (entry < 0 || entry >= end || entry >= entries) return -1;
    slot = std::int64_t{table.pages().data()[entry]} * cache.page_size + position % cache.page_size;
  }
  return slot >= 0 && slot < cache.num_slots() ? slot : -1;
}

}  // namespace latentkv::detail
