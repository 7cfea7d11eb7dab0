// One pool of pages, and how a sequence's list of them grows and shrinks. Nothing here allocates,
// if the vectors that it appends to have room.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "latentkv/cache/sequences.hpp"
#include "latentkv/detail/cache/lookback.hpp"
#include "latentkv/detail/cache/page_pool.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv::detail {

/// Where a PageList has been copied for the kernels (device_page_table.hpp).
struct DeviceTableRow {
  std::int64_t epoch = -1;
  std::int32_t start = 0;
  int capacity = 0;
  int valid = 0;  ///< The leading entries that are up to date.
};

/// One sequence's pages in one group, indexed by position / page size.
struct PageList {
  std::vector<std::int32_t> pages;  ///< kNoPage where no step will read or write.
  int first = 0;                    ///< All entries before this are kNoPage.
  int first_valid_position = 0;     ///< An imported sequence has no rows before this position.
  DeviceTableRow uploaded;

  void set(int index, std::int32_t page) {
    pages[index] = page;
    uploaded.valid = std::min(uploaded.valid, index);
  }
};

struct PageGroupSpec {
  int num_pages = 0;
  int page_size = 0;
  Lookback lookback;
  /// 0 gives every new token a page. It is positive for a compressor's state: a step reads its own
  /// tokens from the workspace, so pages are allocated only within the rollback range, and for the
  /// lookback before each multiple of this many tokens, where a prefix hit can resume.
  int snapshot_interval = 0;
};

/// An append from `begin` to `end` tokens, after which it can be rolled back to
/// `min_length`.
struct AppendRange {
  int begin;
  int end;
  int min_length;
};

class PageGroup {
 public:
  explicit PageGroup(const PageGroupSpec& spec) : spec_(spec), pool_(spec.num_pages) {}

  int page_size() const { return spec_.page_size; }
  const Lookback& lookback() const { return spec_.lookback; }
  PagePool& pool() { return pool_; }
  const PagePool& pool() const { return pool_; }
  int pages_for(int length) const { return ceil_div(length, page_size()); }

  /// -1 for a position without a page.
  std::int64_t slot(const PageList& list, int position) const {
    const std::int64_t page = list.pages[position / page_size()];
    return page == kNoPage ? -1 : page * page_size() + position % page_size();
  }

  /// The partly filled page that the append writes into, or kNoPage.
  std::int32_t partial_tail_page(const PageList& list, const AppendRange& range) const {
    const bool writes = range.end > range.begin && range.begin % page_size() != 0;
    return writes ? list.pages.back() : kNoPage;
  }

  /// The pages that `grow` takes, apart from a copy of the `partial_tail_page`.
  std::int64_t count_new_pages(const PageList& list, const AppendRange& range) const {
    if (range.end == range.begin) return 0;
    const int first = first_new_page(list, range);
    if (spec_.snapshot_interval == 0) return pages_for(range.end) - first;
    std::int64_t count = 0;
    for (int index = first; index < pages_for(range.end); ++index) {
      count += needs_page(index, range) ? 1 : 0;
    }
    return count;
  }

  void grow(PageList& list, const AppendRange& range, SlotCopies& copies) {
    if (range.end == range.begin) return;
    if (partial_tail_page(list, range) != kNoPage) {
      copy_on_write(list, range.begin / page_size(), range.begin, copies);
    }
    const int first = first_new_page(list, range);
    list.pages.resize(pages_for(range.end), kNoPage);
    for (int index = first; index < std::ssize(list.pages); ++index) {
      list.set(index, needs_page(index, range) ? pool_.take() : kNoPage);
    }
  }

  /// Gives a sequence of `length` tokens its own copy of its page number `index`, if that is
  /// shared.
  void copy_on_write(PageList& list, int index, int length, SlotCopies& copies) {
    const std::int32_t shared = list.pages[index];
    if (pool_.ref_count(shared) == 1) return;
    list.set(index, pool_.take());
    pool_.release(shared);
    const int filled = std::min(page_size(), length - index * page_size());
    for (int token = 0; token < filled; ++token) {
      copies.from.push_back(std::int64_t{shared} * page_size() + token);
      copies.to.push_back(slot(list, index * page_size() + token));
    }
  }

  /// Releases the pages beyond `length` tokens.
  void shrink(PageList& list, int length) {
    const int kept = pages_for(length);
    for (auto index = std::ssize(list.pages) - 1; index >= std::max(kept, list.first); --index) {
      pool_.release(list.pages[index]);
    }
    list.pages.resize(kept);
    list.first = std::min(list.first, kept);
    list.first_valid_position = std::min(list.first_valid_position, length);
    list.uploaded.valid = std::min(list.uploaded.valid, kept);
  }

  /// Releases the pages that no step reads once a sequence has at least `min_length` tokens. No
  /// kernel looks at their uploaded entries again.
  void trim(PageList& list, int min_length) {
    for (; list.first < lookback().first_read(min_length) / page_size(); ++list.first) {
      pool_.release(list.pages[list.first]);
      list.pages[list.first] = kNoPage;
    }
  }

  /// A list that shares the pages of `list`, once `retain` has been called on it.
  static PageList copy_of(const PageList& list) {
    return {list.pages, list.first, list.first_valid_position, {}};
  }

  void retain(const PageList& list) {
    for (std::size_t index = list.first; index < list.pages.size(); ++index) {
      pool_.retain(list.pages[index]);
    }
  }

 private:
  int first_new_page(const PageList& list, const AppendRange& range) const {
    return range.begin / page_size() + (partial_tail_page(list, range) == kNoPage ? 0 : 1);
  }

  bool needs_page(int index, const AppendRange& range) const {
    const std::int64_t period = spec_.snapshot_interval;
    const std::int64_t end = (std::int64_t{index} + 1) * page_size();
    if (period == 0 || end > lookback().first_read(range.min_length)) return true;
    const std::int64_t snapshot = round_up(end, period);
    return snapshot <= range.end && end > lookback().first_read(static_cast<int>(snapshot));
  }

  PageGroupSpec spec_;
  PagePool pool_;
};

}  // namespace latentkv::detail
