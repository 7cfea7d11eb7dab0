// What a page table's calls take and return.
#pragma once

#include <cstdint>
#include <vector>

#include "latentkv/cache/view.hpp"

namespace latentkv {

/// Names a sequence of one page table. Ids are never reused, so a stale id is an error.
enum class SequenceId : std::int64_t {};

/// Rows to copy in every layer, in this order, before the cache is next used: `from[i]` to `to[i]`.
struct SlotCopies {
  std::vector<std::int64_t> from;
  std::vector<std::int64_t> to;
};

struct Appended {
  std::vector<std::int64_t> slots;  ///< Where each new token goes, sequence after sequence.
  SlotCopies copies;                ///< Not empty if the last page was shared.
};

/// The lengths and pages of some sequences at one moment, as attention takes them.
struct BatchPages {
  std::vector<std::int32_t> kv_lengths;  ///< [sequences]
  std::vector<std::int32_t> pages;       ///< [offsets.back()], sequence after sequence.
  std::vector<std::int32_t> offsets;     ///< [sequences + 1], into `pages`.

  /// Points into this object.
  PageTableView page_table() const& { return PageTableView::compressed(pages, offsets); }
  PageTableView page_table() const&& = delete;
};

}  // namespace latentkv
