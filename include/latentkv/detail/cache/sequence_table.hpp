// The sequences of a cache, each with a list of pages in every page group. Group 0 holds what grows
// with the context. The others hold windows, whose old pages are released.
//
// A change allocates all that it needs before it touches anything, so std::bad_alloc leaves the
// table as it was. Shrinking and releasing never allocate.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "latentkv/core/status.hpp"
#include "latentkv/detail/cache/page_group.hpp"
#include "latentkv/detail/cache/unverified_tree.hpp"

namespace latentkv::detail {

inline constexpr int kMaxIndex = std::numeric_limits<std::int32_t>::max();

struct PrefixNode;

/// The leading pages of a sequence that it has given to the prefix cache. It holds them all, so
/// their nodes are not evicted.
struct CachedPrefix {
  PrefixNode* last = nullptr;
  int length = 0;
  std::uint64_t salt = 0;
};

struct Sequence {
  int length = 0;
  /// The windows reach back far enough for a truncation to this length. It stays 0 without windows.
  int min_length = 0;
  std::vector<PageList> lists;  ///< [groups]
  /// Whether nothing has happened to it since a step gave it tokens.
  bool is_unchanged_since_step = false;
  CachedPrefix cached = {};
  std::optional<UnverifiedTree> tree = {};

  /// Fails if the first `tokens` tokens include more than one branch of a draft tree.
  Status check_unbranched(int tokens) const {
    if (!tree || tokens <= tree->branch_position) return {};
    return invalid("the sequence ends in a draft tree, which branches after ",
                   tree->branch_position, " tokens; call commit_path first");
  }
};

/// One sequence's part of an append.
struct SequenceAppend {
  SequenceId id;
  AppendRange range;
  int old_min_length;
  const Sequence* sequence;
};

class SequenceTable {
 public:
  /// With windows, a sequence can be rolled back by `max_rollback` from its greatest length.
  explicit SequenceTable(std::span<const PageGroupSpec> specs, int max_rollback = 0)
      : groups_(specs.begin(), specs.end()), max_rollback_(max_rollback) {}

  std::span<PageGroup> groups() { return groups_; }
  std::span<const PageGroup> groups() const { return groups_; }
  bool has_windows() const { return groups_.size() > 1; }
  int max_rollback() const { return max_rollback_; }
  const std::map<SequenceId, Sequence>& sequences() const { return sequences_; }

  std::int64_t num_tokens() const {
    std::int64_t tokens = 0;
    for (const auto& [id, sequence] : sequences_) {
      tokens += sequence.length;
    }
    return tokens;
  }

  /// Null if there is no such sequence.
  Sequence* try_find(SequenceId id) {
    const auto found = sequences_.find(id);
    return found == sequences_.end() ? nullptr : &found->second;
  }

  Result<const Sequence*> find(SequenceId id) const {
    const auto found = sequences_.find(id);
    if (found != sequences_.end()) return &found->second;
    return invalid("sequence ", static_cast<std::int64_t>(id),
                   " does not exist: it was released, or never made");
  }

  /// Finds a sequence that is about to change, or to be shared.
  Result<Sequence*> find_mutable(SequenceId id) {
    LATENTKV_ASSIGN(const Sequence* const sequence, find(id));
    return const_cast<Sequence*>(sequence);
  }

  Sequence empty_sequence() const { return {.lists = std::vector<PageList>(groups_.size())}; }

  /// Adds a sequence, and takes a reference to each of its pages.
  SequenceId add(Sequence sequence) {
    const SequenceId id{next_id_};
    const Sequence& added = sequences_.emplace(id, std::move(sequence)).first->second;
    ++next_id_;
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      groups_[group].retain(added.lists[group]);
    }
    return id;
  }

  Result<SequenceId> fork(SequenceId id) {
    LATENTKV_ASSIGN(Sequence* const parent, find_mutable(id));
    LATENTKV_TRY(parent->check_unbranched(parent->length));
    Sequence child{parent->length, parent->min_length};
    for (const PageList& list : parent->lists) {
      child.lists.push_back(PageGroup::copy_of(list));
    }
    const SequenceId child_id = add(std::move(child));
    trim(*try_find(child_id));
    parent->is_unchanged_since_step = false;
    return child_id;
  }

  /// Checks an append's arguments, and describes it.
  Result<std::vector<SequenceAppend>> plan(std::span<const SequenceId> ids,
                                           std::span<const int> tokens) const {
    if (ids.size() != tokens.size()) {
      return invalid("tokens has ", tokens.size(), " entries, expected ", ids.size());
    }
    std::vector<SequenceAppend> appends;
    appends.reserve(ids.size());
    for (std::size_t index = 0; index < ids.size(); ++index) {
      LATENTKV_ASSIGN(const Sequence* const sequence, find(ids[index]));
      LATENTKV_TRY(check_range("tokens", tokens[index], 0, kMaxIndex - sequence->length));
      if (tokens[index] > 0) LATENTKV_TRY(sequence->check_unbranched(sequence->length));
      const int end = sequence->length + tokens[index];
      const int min_length =
          has_windows() ? std::max(sequence->min_length, end - max_rollback_) : 0;
      appends.push_back(
          {ids[index], {sequence->length, end, min_length}, sequence->min_length, sequence});
    }
    LATENTKV_TRY(check_distinct(ids));
    return appends;
  }

  struct PageDemand {
    std::int64_t pages = 0;
    std::int64_t copied_pages = 0;  ///< Those of `pages` that start as a copy.
  };

  PageDemand demand(std::span<const SequenceAppend> appends, std::size_t group) const {
    const PageGroup& pages = groups_[group];
    PageDemand demand;
    std::vector<std::int32_t> shared;
    for (const SequenceAppend& append : appends) {
      const PageList& list = append.sequence->lists[group];
      demand.pages += pages.count_new_pages(list, append.range);
      const std::int32_t written = pages.partial_tail_page(list, append.range);
      if (written != kNoPage && pages.pool().ref_count(written) > 1) shared.push_back(written);
    }
    // Once all its other holders have copied a page, the last one writes in place.
    std::sort(shared.begin(), shared.end());
    for (auto run = shared.begin(); run != shared.end();) {
      const auto end = std::upper_bound(run, shared.end(), *run);
      demand.copied_pages += std::min<std::int64_t>(end - run, pages.pool().ref_count(*run) - 1);
      run = end;
    }
    demand.pages += demand.copied_pages;
    return demand;
  }

  /// Fails unless the group has this many pages available.
  Status check_available(std::size_t group, std::int64_t needed) const {
    const PagePool& pool = groups_[group].pool();
    const int available = pool.available_pages();
    if (needed <= available) return {};
    return {StatusCode::out_of_memory,
            concat("the cache is out of ", group == 0 ? "pages: " : "window pages: ", needed,
                   " needed, ", available, " of ", pool.num_pages(), " free",
                   group == 0 ? "" : "; max_sequences and max_step_tokens set their number")};
  }

  /// Makes the allocations that `grow` needs in one group.
  void reserve(std::span<const SequenceAppend> appends, std::size_t group, const PageDemand& demand,
               SlotCopies& copies) {
    PageGroup& pages = groups_[group];
    pages.pool().reserve(demand.pages);
    copies.from.reserve(demand.copied_pages * pages.page_size());
    copies.to.reserve(demand.copied_pages * pages.page_size());
    for (const SequenceAppend& append : appends) {
      reserve_for(sequence_of(append).lists[group].pages, pages.pages_for(append.range.end));
    }
  }

  /// `copies` is [groups]. Each group has been reserved, and has the pages free.
  void grow(std::span<const SequenceAppend> appends, std::span<SlotCopies> copies) {
    for (const SequenceAppend& append : appends) {
      Sequence& sequence = sequence_of(append);
      for (std::size_t group = 0; group < groups_.size(); ++group) {
        groups_[group].grow(sequence.lists[group], append.range, copies[group]);
      }
      sequence.length = append.range.end;
      sequence.min_length = append.range.min_length;
      sequence.is_unchanged_since_step = false;
    }
  }

  /// The table must not have changed since the append was planned, except by `grow`.
  Sequence& sequence_of(const SequenceAppend& append) {
    return *const_cast<Sequence*>(append.sequence);
  }

  Status check_lookback(const Sequence& sequence, int length) const {
    if (length >= sequence.min_length) return {};
    return invalid("the sequence cannot go back to ", length, " tokens: its windows reach back to ",
                   sequence.min_length, " (max_rollback is ", max_rollback_, ")");
  }

  Status truncate(SequenceId id, int length) {
    LATENTKV_ASSIGN(Sequence* const sequence, find_mutable(id));
    LATENTKV_TRY(check_range("the truncated length", length, 0, sequence->length));
    LATENTKV_TRY(sequence->check_unbranched(length));
    if (length > 0) LATENTKV_TRY(check_lookback(*sequence, length));
    shrink(*sequence, length);
    return {};
  }

  void shrink(Sequence& sequence, int length) {
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      groups_[group].shrink(sequence.lists[group], length);
    }
    sequence.length = length;
    if (length < sequence.cached.length) sequence.cached = {};
    if (sequence.tree && length <= sequence.tree->branch_position) sequence.tree.reset();
    sequence.min_length = std::min(sequence.min_length, length);
    sequence.is_unchanged_since_step = false;
  }

  void trim(Sequence& sequence) {
    for (std::size_t group = 1; group < groups_.size(); ++group) {
      groups_[group].trim(sequence.lists[group], sequence.min_length);
    }
  }

  void forget_cached_prefixes() {
    for (auto& [id, sequence] : sequences_) {
      sequence.cached = {};
    }
  }

  Status release(SequenceId id) {
    LATENTKV_TRY(truncate(id, 0));
    sequences_.erase(id);
    return {};
  }

  Result<BatchPages> batch(std::span<const SequenceId> ids) const {
    BatchPages batch{.offsets = {0}};
    for (const SequenceId id : ids) {
      LATENTKV_ASSIGN(const Sequence* const sequence, find(id));
      const std::vector<std::int32_t>& pages = sequence->lists[0].pages;
      const auto entries = static_cast<std::int64_t>(batch.pages.size() + pages.size());
      LATENTKV_TRY(check_range("the batch's page count", entries, 0, kMaxIndex));
      batch.kv_lengths.push_back(sequence->length);
      batch.pages.insert(batch.pages.end(), pages.begin(), pages.end());
      batch.offsets.push_back(static_cast<std::int32_t>(entries));
    }
    return batch;
  }

  /// Appends the slots in `group` of the appends' new tokens.
  void add_slots(std::span<const SequenceAppend> appends, std::size_t group,
                 std::vector<std::int64_t>& slots) const {
    for (const SequenceAppend& append : appends) {
      for (int position = append.range.begin; position < append.range.end; ++position) {
        slots.push_back(groups_[group].slot(append.sequence->lists[group], position));
      }
    }
  }

 private:
  static Status check_distinct(std::span<const SequenceId> ids) {
    std::vector<SequenceId> sorted(ids.begin(), ids.end());
    std::sort(sorted.begin(), sorted.end());
    const auto repeated = std::adjacent_find(sorted.begin(), sorted.end());
    if (repeated == sorted.end()) return {};
    const auto first = std::find(ids.begin(), ids.end(), *repeated);
    const auto second = std::find(first + 1, ids.end(), *repeated);
    return invalid("ids[", second - ids.begin(), "] repeats ids[", first - ids.begin(), "]");
  }

  std::vector<PageGroup> groups_;
  int max_rollback_;
  std::map<SequenceId, Sequence> sequences_;
  std::int64_t next_id_ = 0;
};

inline std::int64_t count_tokens(std::span<const SequenceAppend> appends) {
  std::int64_t tokens = 0;
  for (const SequenceAppend& append : appends) {
    tokens += append.range.end - append.range.begin;
  }
  return tokens;
}

}  // namespace latentkv::detail
