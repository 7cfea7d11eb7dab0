// Which pages belong to which sequence. The table holds indices only, so it serves host and device
// memory alike: where data has to move, it says which slots to copy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <vector>

#include "latentkv/cache/view.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/math.hpp"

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

/// Pages are reference-counted and copied on write. A failed call changes nothing; running out of
/// pages is StatusCode::out_of_memory. Not thread-safe.
class PageTable {
 public:
  static Result<PageTable> create(std::int64_t num_pages, int page_size) {
    LATENTKV_TRY(detail::check_range("num_pages", num_pages, 1, kMaxIndex));
    LATENTKV_TRY(detail::check_range("page_size", page_size, 1, kMaxIndex));
    return PageTable(static_cast<int>(num_pages), page_size);
  }

  int page_size() const { return page_size_; }
  int num_pages() const { return num_pages_; }
  int free_pages() const { return num_pages_ - peak_pages() + static_cast<int>(released_.size()); }
  /// The maximum number of pages ever in use at once. No page beyond this count has been handed
  /// out.
  int peak_pages() const { return static_cast<int>(ref_counts_.size()); }
  /// Pages that more than one sequence holds.
  int shared_pages() const {
    return static_cast<int>(
        std::count_if(ref_counts_.begin(), ref_counts_.end(), [](int count) { return count > 1; }));
  }
  int num_sequences() const { return static_cast<int>(sequences_.size()); }
  /// The sum of all sequences' lengths: a shared token counts once for each holder.
  std::int64_t num_tokens() const {
    std::int64_t tokens = 0;
    for (const auto& [id, sequence] : sequences_) {
      tokens += sequence.length;
    }
    return tokens;
  }

  /// Starts an empty sequence.
  SequenceId add_sequence() {
    const SequenceId id{next_id_++};
    sequences_[id] = {};
    return id;
  }

  /// Starts a sequence with the tokens of `parent`. No page is allocated until one of the two
  /// grows.
  Result<SequenceId> fork(SequenceId parent) {
    LATENTKV_TRY(check_exists(parent));
    const SequenceId child = add_sequence();
    sequences_[child] = sequences_[parent];
    for (const std::int32_t page : sequences_[child].pages) {
      ++ref_counts_[page];
    }
    return child;
  }

  Result<int> length(SequenceId id) const {
    LATENTKV_TRY(check_exists(id));
    return sequences_.find(id)->second.length;
  }

  /// Makes room for `tokens` more tokens.
  Result<Appended> append(SequenceId id, int tokens) {
    return append(std::span(&id, 1), std::span(&tokens, 1));
  }

  /// Makes room for `tokens[i]` more tokens in `ids[i]`: in every sequence, or on failure in none.
  Result<Appended> append(std::span<const SequenceId> ids, std::span<const int> tokens) {
    LATENTKV_ASSIGN(const std::int64_t needed, pages_to_append(ids, tokens));
    LATENTKV_TRY(check_free(needed));
    Appended appended;
    for (std::size_t index = 0; index < ids.size(); ++index) {
      Sequence& sequence = sequences_[ids[index]];
      if (writes_into_last_page(sequence, tokens[index])) {
        copy_on_write(sequence, sequence.length / page_size_, appended.copies);
      }
      for (int token = 0; token < tokens[index]; ++token) {
        if (sequence.length % page_size_ == 0) sequence.pages.push_back(allocate_page());
        appended.slots.push_back(slot(sequence, sequence.length++));
      }
    }
    return appended;
  }

  /// Keeps the first `length` tokens.
  Status truncate(SequenceId id, int length) {
    LATENTKV_TRY(check_exists(id));
    LATENTKV_TRY(detail::check_range("the truncated length", length, 0, sequences_[id].length));
    shrink(sequences_[id], length);
    return {};
  }

  /// Keeps the draft tokens at the increasing indices `accepted` and compacts them. The draft is
  /// the sequence's last `draft_tokens` tokens. Give each draft token the RoPE position of its
  /// depth in the tree, and the kept rows are then right for their new places.
  Result<SlotCopies> commit_path(SequenceId id, int draft_tokens, std::span<const int> accepted) {
    LATENTKV_TRY(check_exists(id));
    Sequence& sequence = sequences_[id];
    LATENTKV_TRY(detail::check_range("draft_tokens", draft_tokens, 0, sequence.length));
    LATENTKV_TRY(check_path(accepted, draft_tokens));
    const int prefix = sequence.length - draft_tokens;
    const int kept = static_cast<int>(accepted.size());
    int in_place = 0;
    while (in_place < kept && accepted[in_place] == in_place) {
      ++in_place;
    }

    SlotCopies copies;
    if (in_place < kept) {
      const int first_page = (prefix + in_place) / page_size_;
      const int end_page = detail::ceil_div(prefix + kept, page_size_);
      LATENTKV_TRY(check_free(
          std::count_if(sequence.pages.begin() + first_page, sequence.pages.begin() + end_page,
                        [&](std::int32_t page) { return ref_counts_[page] > 1; })));
      for (int page = first_page; page < end_page; ++page) {
        copy_on_write(sequence, page, copies);
      }
    }
    for (int index = in_place; index < kept; ++index) {
      copies.from.push_back(slot(sequence, prefix + accepted[index]));
      copies.to.push_back(slot(sequence, prefix + index));
    }
    shrink(sequence, prefix + kept);
    return copies;
  }

  /// Ends the sequence and frees the pages that no other sequence holds.
  Status release(SequenceId id) {
    LATENTKV_TRY(truncate(id, 0));
    sequences_.erase(id);
    return {};
  }

  Result<BatchPages> batch(std::span<const SequenceId> ids) const {
    BatchPages batch{.offsets = {0}};
    for (const SequenceId id : ids) {
      LATENTKV_TRY(check_exists(id));
      const Sequence& sequence = sequences_.find(id)->second;
      const auto entries = static_cast<std::int64_t>(batch.pages.size() + sequence.pages.size());
      LATENTKV_TRY(detail::check_range("the batch's page count", entries, 0, kMaxIndex));
      batch.kv_lengths.push_back(sequence.length);
      batch.pages.insert(batch.pages.end(), sequence.pages.begin(), sequence.pages.end());
      batch.offsets.push_back(static_cast<std::int32_t>(entries));
    }
    return batch;
  }

 private:
  static constexpr int kMaxIndex = std::numeric_limits<std::int32_t>::max();

  struct Sequence {
    std::vector<std::int32_t> pages;  ///< [ceil(length / page_size)]
    int length = 0;
  };

  PageTable(int num_pages, int page_size) : num_pages_(num_pages), page_size_(page_size) {}

  Status check_exists(SequenceId id) const {
    if (sequences_.contains(id)) return {};
    return detail::invalid("sequence ", static_cast<std::int64_t>(id),
                           " does not exist: it was released, or never made");
  }

  Status check_free(std::int64_t needed) const {
    if (needed <= free_pages()) return {};
    return {StatusCode::out_of_memory,
            detail::concat("the cache is out of pages: ", needed, " needed, ", free_pages(), " of ",
                           num_pages_, " free")};
  }

  static Status check_path(std::span<const int> accepted, int draft_tokens) {
    int min_index = 0;
    for (std::size_t index = 0; index < accepted.size(); ++index) {
      if (accepted[index] < min_index || accepted[index] >= draft_tokens) {
        return detail::invalid("accepted[", index, "] is ", accepted[index],
                               ", expected rising indices from 0 and below ", draft_tokens);
      }
      min_index = accepted[index] + 1;
    }
    return {};
  }

  bool writes_into_last_page(const Sequence& sequence, int tokens) const {
    return tokens > 0 && sequence.length % page_size_ != 0;
  }

  /// Checks an append's arguments, and counts the pages it will take.
  Result<std::int64_t> pages_to_append(std::span<const SequenceId> ids,
                                       std::span<const int> tokens) const {
    if (ids.size() != tokens.size()) {
      return detail::invalid("tokens has ", tokens.size(), " entries, expected ", ids.size());
    }
    std::map<SequenceId, std::size_t> first_index;
    std::map<std::int32_t, int> writers;  // Counted for each partly filled page.
    std::int64_t needed = 0;
    for (std::size_t index = 0; index < ids.size(); ++index) {
      LATENTKV_TRY(check_exists(ids[index]));
      const auto [seen, is_new] = first_index.emplace(ids[index], index);
      if (!is_new) return detail::invalid("ids[", index, "] repeats ids[", seen->second, "]");
      const Sequence& sequence = sequences_.find(ids[index])->second;
      LATENTKV_TRY(detail::check_range("tokens", tokens[index], 0, kMaxIndex - sequence.length));
      needed += detail::ceil_div(sequence.length + tokens[index], page_size_) -
                static_cast<std::int64_t>(sequence.pages.size());
      // Once all its other holders have copied a page, the last one writes in place.
      if (writes_into_last_page(sequence, tokens[index]) &&
          ++writers[sequence.pages.back()] < ref_counts_[sequence.pages.back()]) {
        ++needed;
      }
    }
    return needed;
  }

  std::int64_t slot(const Sequence& sequence, int position) const {
    return std::int64_t{sequence.pages[position / page_size_]} * page_size_ + position % page_size_;
  }

  /// Released pages are reused before fresh ones, so that untouched memory stays untouched.
  std::int32_t allocate_page() {
    if (released_.empty()) {
      ref_counts_.push_back(1);
      return peak_pages() - 1;
    }
    const std::int32_t page = released_.back();
    released_.pop_back();
    ref_counts_[page] = 1;
    return page;
  }

  /// Gives the sequence its own copy of its page number `index`, if that page is shared.
  void copy_on_write(Sequence& sequence, int index, SlotCopies& copies) {
    const std::int64_t shared = sequence.pages[index];
    if (ref_counts_[shared] == 1) return;
    --ref_counts_[shared];
    sequence.pages[index] = allocate_page();
    const int filled = std::min(page_size_, sequence.length - index * page_size_);
    for (int token = 0; token < filled; ++token) {
      copies.from.push_back(shared * page_size_ + token);
      copies.to.push_back(slot(sequence, index * page_size_ + token));
    }
  }

  void shrink(Sequence& sequence, int length) {
    sequence.length = length;
    while (static_cast<int>(sequence.pages.size()) > detail::ceil_div(length, page_size_)) {
      if (--ref_counts_[sequence.pages.back()] == 0) released_.push_back(sequence.pages.back());
      sequence.pages.pop_back();
    }
  }

  int num_pages_;
  int page_size_;
  std::vector<int> ref_counts_;  ///< One count for each page handed out so far.
  std::vector<std::int32_t> released_;
  std::map<SequenceId, Sequence> sequences_;
  std::int64_t next_id_ = 0;
};

}  // namespace latentkv
