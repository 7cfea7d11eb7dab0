// Which pages belong to which sequence. The table holds indices only, so it serves host and device
// memory alike: where data has to move, it says which slots to copy.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "latentkv/cache/sequences.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/cache/draft_path.hpp"
#include "latentkv/detail/cache/sequence_table.hpp"

namespace latentkv {

/// Pages are reference-counted and copied on write. A failed call changes nothing, even if it
/// throws std::bad_alloc, and `truncate` and `release` do not allocate. Running out of pages is
/// StatusCode::out_of_memory. Not thread-safe.
class PageTable {
 public:
  static Result<PageTable> create(std::int64_t num_pages, int page_size) {
    LATENTKV_TRY(detail::check_range("num_pages", num_pages, 1, detail::kMaxIndex));
    LATENTKV_TRY(detail::check_range("page_size", page_size, 1, detail::kMaxIndex));
    return PageTable(detail::PageGroupSpec{static_cast<int>(num_pages), page_size});
  }

  int page_size() const { return table_.groups()[0].page_size(); }
  int num_pages() const { return pool().num_pages(); }
  int free_pages() const { return pool().free_pages(); }
  /// The maximum number of pages ever in use at once. No page beyond this count has been handed
  /// out.
  int peak_pages() const { return pool().peak_pages(); }
  /// Pages that more than one sequence holds.
  int shared_pages() const { return pool().shared_pages(); }
  int num_sequences() const { return static_cast<int>(table_.sequences().size()); }
  /// The sum of all sequences' lengths: a shared token counts once for each holder.
  std::int64_t num_tokens() const { return table_.num_tokens(); }

  /// Starts an empty sequence.
  SequenceId add_sequence() { return table_.add(table_.empty_sequence()); }

  /// Starts a sequence with the tokens of `parent`. No page is allocated until one of the two
  /// grows.
  Result<SequenceId> fork(SequenceId parent) { return table_.fork(parent); }

  Result<int> length(SequenceId id) const {
    LATENTKV_ASSIGN(const detail::Sequence* const sequence, table_.find(id));
    return sequence->length;
  }

  /// Makes room for `tokens` more tokens.
  Result<Appended> append(SequenceId id, int tokens) {
    return append(std::span(&id, 1), std::span(&tokens, 1));
  }

  /// Makes room for `tokens[i]` more tokens in `ids[i]`: in every sequence, or on failure in none.
  Result<Appended> append(std::span<const SequenceId> ids, std::span<const int> tokens) {
    LATENTKV_ASSIGN(const std::vector<detail::SequenceAppend> appends, table_.plan(ids, tokens));
    const detail::SequenceTable::PageDemand demand = table_.demand(appends, 0);
    LATENTKV_TRY(table_.check_available(0, demand.pages));
    Appended appended;
    appended.slots.reserve(detail::count_tokens(appends));
    table_.reserve(appends, 0, demand, appended.copies);
    table_.grow(appends, {&appended.copies, 1});
    table_.add_slots(appends, 0, appended.slots);
    return appended;
  }

  /// Keeps the first `length` tokens.
  Status truncate(SequenceId id, int length) { return table_.truncate(id, length); }

  /// Keeps the draft tokens at the increasing indices `accepted` and compacts them. The draft is
  /// the sequence's last `draft_tokens` tokens. Give each draft token the RoPE position of its
  /// depth in the tree, and the kept rows are then right for their new places.
  Result<SlotCopies> commit_path(SequenceId id, int draft_tokens, std::span<const int> accepted) {
    LATENTKV_ASSIGN(const detail::DraftPath path,
                    detail::DraftPath::create(table_, id, draft_tokens, accepted));
    LATENTKV_TRY(table_.check_available(0, path.pages_needed(0)));
    SlotCopies copies;
    path.reserve(0, copies);
    path.commit({&copies, 1});
    return copies;
  }

  /// Ends the sequence and frees the pages that no other sequence holds.
  Status release(SequenceId id) { return table_.release(id); }

  Result<BatchPages> batch(std::span<const SequenceId> ids) const { return table_.batch(ids); }

 private:
  explicit PageTable(const detail::PageGroupSpec& spec) : table_({&spec, 1}) {}

  const detail::PagePool& pool() const { return table_.groups()[0].pool(); }

  detail::SequenceTable table_;
};

}  // namespace latentkv
