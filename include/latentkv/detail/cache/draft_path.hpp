// Keeping the accepted path of a draft tree.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/detail/cache/sequence_table.hpp"

namespace latentkv::detail {

/// Holds references to its factory's arguments.
class DraftPath {
 public:
  /// The draft is the sequence's last `draft_tokens` tokens.
  static Result<DraftPath> create(SequenceTable& table, SequenceId id, int draft_tokens,
                                  std::span<const int> accepted) {
    LATENTKV_ASSIGN(Sequence* const sequence, table.find_mutable(id));
    LATENTKV_TRY(check_range("draft_tokens", draft_tokens, 0, sequence->length));
    int min_index = 0;
    for (std::size_t index = 0; index < accepted.size(); ++index) {
      if (accepted[index] < min_index || accepted[index] >= draft_tokens) {
        return invalid("accepted[", index, "] is ", accepted[index],
                       ", expected rising indices from 0 and below ", draft_tokens);
      }
      min_index = accepted[index] + 1;
    }
    const DraftPath path(table, *sequence, sequence->length - draft_tokens, accepted);
    if (sequence->tree) LATENTKV_TRY(sequence->tree->check_path(path.prefix_, accepted));
    // The rows from the first one that moves are written again.
    if (path.length() > 0)
      LATENTKV_TRY(table.check_lookback(*sequence, path.prefix_ + path.num_unmoved_));
    return path;
  }

  bool moves_rows() const { return num_unmoved_ < num_accepted(); }

  /// The shared pages of `group` that the path is moved into, and that must be copied first.
  std::int64_t pages_needed(std::size_t group) const {
    const PageGroup& pages = table_.groups()[group];
    const auto list = sequence_.lists[group].pages.begin();
    return std::count_if(list + first_page(pages), list + end_page(pages),
                         [&](std::int32_t page) { return pages.pool().ref_count(page) > 1; });
  }

  /// Makes the allocations that `commit` needs in one group.
  void reserve(std::size_t group, SlotCopies& copies) const {
    PageGroup& pages = table_.groups()[group];
    const std::int64_t copied_pages = pages_needed(group);
    pages.pool().reserve(copied_pages);
    copies.from.reserve(copied_pages * pages.page_size() + num_accepted());
    copies.to.reserve(copied_pages * pages.page_size() + num_accepted());
  }

  /// `copies` is [groups]. Each group has been reserved, and has the pages free.
  void commit(std::span<SlotCopies> copies) const {
    for (std::size_t group = 0; group < copies.size(); ++group) {
      PageGroup& pages = table_.groups()[group];
      PageList& list = sequence_.lists[group];
      for (int page = first_page(pages); page < end_page(pages); ++page) {
        pages.copy_on_write(list, page, sequence_.length, copies[group]);
      }
      for (int index = num_unmoved_; index < num_accepted(); ++index) {
        copies[group].from.push_back(pages.slot(list, prefix_ + accepted_[index]));
        copies[group].to.push_back(pages.slot(list, prefix_ + index));
      }
    }
    if (prefix_ + num_unmoved_ < sequence_.cached.length) sequence_.cached = {};
    sequence_.tree.reset();
    table_.shrink(sequence_, length());
  }

 private:
  DraftPath(SequenceTable& table, Sequence& sequence, int prefix, std::span<const int> accepted)
      : table_(table), sequence_(sequence), prefix_(prefix), accepted_(accepted) {
    while (num_unmoved_ < num_accepted() && accepted[num_unmoved_] == num_unmoved_) {
      ++num_unmoved_;
    }
  }

  int num_accepted() const { return static_cast<int>(accepted_.size()); }
  int length() const { return prefix_ + num_accepted(); }
  int first_page(const PageGroup& pages) const {
    return moves_rows() ? (prefix_ + num_unmoved_) / pages.page_size() : 0;
  }
  int end_page(const PageGroup& pages) const {
    return moves_rows() ? pages.pages_for(length()) : 0;
  }

  SequenceTable& table_;
  Sequence& sequence_;
  int prefix_;
  std::span<const int> accepted_;
  int num_unmoved_ = 0;  ///< The accepted tokens that need not move.
};

}  // namespace latentkv::detail
