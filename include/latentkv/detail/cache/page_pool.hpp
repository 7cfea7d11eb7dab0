// The reference counts of a set of pages. Only `reserve` allocates.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "latentkv/detail/core/vectors.hpp"

namespace latentkv::detail {

inline constexpr std::int32_t kNoPage = -1;

/// A page is *used* while a sequence holds it, *cached* while only the prefix cache does, and
/// otherwise free.
class PagePool {
 public:
  explicit PagePool(int num_pages) : num_pages_(num_pages) {}

  int num_pages() const { return num_pages_; }
  int used_pages() const { return used_; }
  int cached_pages() const { return cached_; }
  /// Free, or cached and so free for the taking.
  int available_pages() const { return num_pages_ - used_; }
  int free_pages() const { return available_pages() - cached_; }
  /// No page beyond this count has been handed out.
  int peak_pages() const { return static_cast<int>(pages_.size()); }
  /// Pages that more than one sequence holds.
  int shared_pages() const {
    const auto is_shared = [](const Page& page) { return page.sequences > 1; };
    return static_cast<int>(std::count_if(pages_.begin(), pages_.end(), is_shared));
  }

  /// The sequences and cached prefixes that hold the page.
  int ref_count(std::int32_t page) const { return pages_[page].sequences + pages_[page].prefixes; }
  bool is_used(std::int32_t page) const { return pages_[page].sequences > 0; }

  /// After this, `count` calls of `take` do not allocate.
  void reserve(std::int64_t count) {
    reserve_for(pages_, std::min<std::int64_t>(peak_pages() + count, num_pages_));
  }

  /// Gives a free page to a sequence. Released pages are reused before fresh ones, so that
  /// untouched memory stays untouched.
  std::int32_t take() {
    std::int32_t page = free_list_head_;
    if (page == kNoPage) {
      page = peak_pages();
      pages_.emplace_back();
    } else {
      free_list_head_ = pages_[page].next_free;
    }
    retain(page);
    return page;
  }

  // These skip kNoPage.
  void retain(std::int32_t page) { change(page, 1, 0); }
  void release(std::int32_t page) { change(page, -1, 0); }
  void retain_for_prefix(std::int32_t page) { change(page, 0, 1); }
  void release_for_prefix(std::int32_t page) { change(page, 0, -1); }

 private:
  struct Page {
    int sequences = 0;
    int prefixes = 0;
    std::int32_t next_free = kNoPage;  ///< The free pages form a stack.
  };

  void change(std::int32_t index, int sequences, int prefixes) {
    if (index == kNoPage) return;
    Page& page = pages_[index];
    count(page, -1);
    page.sequences += sequences;
    page.prefixes += prefixes;
    count(page, 1);
    if (ref_count(index) > 0) return;
    page.next_free = free_list_head_;
    free_list_head_ = index;
  }

  void count(const Page& page, int sign) {
    if (page.sequences > 0) used_ += sign;
    if (page.sequences == 0 && page.prefixes > 0) cached_ += sign;
  }

  int num_pages_;
  int used_ = 0;
  int cached_ = 0;
  std::int32_t free_list_head_ = kNoPage;
  std::vector<Page> pages_;
};

}  // namespace latentkv::detail
