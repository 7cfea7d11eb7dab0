// All that a PagedCache holds, and the changes that touch several of its parts.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "latentkv/detail/attention/step_builder.hpp"
#include "latentkv/detail/cache/draft_path.hpp"
#include "latentkv/detail/cache/prefix_cache.hpp"

namespace latentkv::detail {

/// A change first checks and allocates, then evicts and changes the table, which cannot fail, and
/// last copies rows, which fails only if the device does.
struct CacheState {
  BackendPtr backend;
  CacheArrays arrays;
  SlotCopier copier;
  SequenceTable table;
  StepBuilder steps;
  PrefixCache prefixes = {};
  std::vector<SequenceAppend> open_step = {};  ///< Its sequences may have been released since.

  static Result<CacheState> create(BackendPtr backend, Result<CacheSpec> plan,
                                   const CacheOptions& options) {
    LATENTKV_TRY(plan.status());
    if (backend == nullptr) return invalid("backend is null");
    LATENTKV_ASSIGN(CacheArrays arrays, CacheArrays::create(*backend, *plan, options.fp8_scale));
    LATENTKV_ASSIGN(SlotCopier copier, SlotCopier::create(backend));
    return CacheState{std::move(backend), std::move(arrays), std::move(copier),
                      SequenceTable(plan->groups, options.max_rollback), StepBuilder(*plan)};
  }

  /// An append that has been checked and allocated for.
  struct PreparedAppend {
    std::vector<SequenceAppend> appends;
    std::vector<std::int64_t> pages;  ///< [groups]
    std::vector<SlotCopies> copies;   ///< [groups]
  };

  Result<PreparedAppend> prepare(std::vector<SequenceAppend> appends) {
    const std::size_t groups = table.groups().size();
    PreparedAppend prepared{std::move(appends), std::vector<std::int64_t>(groups),
                            std::vector<SlotCopies>(groups)};
    for (std::size_t group = 0; group < groups; ++group) {
      const SequenceTable::PageDemand demand = table.demand(prepared.appends, group);
      LATENTKV_TRY(table.check_available(group, demand.pages));
      prepared.pages[group] = demand.pages;
      table.reserve(prepared.appends, group, demand, prepared.copies[group]);
    }
    return prepared;
  }

  Status grow(PreparedAppend& prepared, Stream stream) {
    evict_until_free(prepared.pages);
    table.grow(prepared.appends, prepared.copies);
    Status status = arrays.apply(prepared.copies, copier, stream);
    if (!status.ok()) {
      roll_back_appends(prepared.appends);
      undo_copy_on_write(prepared);
    }
    return status;
  }

  Result<CacheStep> begin_step(std::span<const SequenceId> ids, std::span<const int> tokens,
                               std::span<const std::uint64_t> drafts, Stream stream) {
    end_step();
    LATENTKV_ASSIGN(std::vector<SequenceAppend> appends, table.plan(ids, tokens));
    LATENTKV_TRY(StepBuilder::check_drafts(drafts, tokens));
    LATENTKV_TRY(check_tree_depths(appends, drafts));
    LATENTKV_ASSIGN(PreparedAppend prepared, prepare(std::move(appends)));
    LATENTKV_TRY(steps.reserve(*backend, table, prepared.appends));
    LATENTKV_TRY(grow(prepared, stream));
    Result<CacheStep> step =
        steps.build(*backend, table, arrays, prepared.appends, drafts, copier, stream);
    if (!step.ok()) {
      roll_back_appends(prepared.appends);
      return step;
    }
    open_step = std::move(prepared.appends);
    for (const SequenceAppend& append : open_step) {
      Sequence& sequence = table.sequence_of(append);
      sequence.is_unchanged_since_step = true;
      if (drafts.empty()) continue;
      if (const auto tree = take_tree(append, drafts)) sequence.tree = tree;
    }
    return step;
  }

  void end_step() {
    for (std::size_t index = 0; index < open_step.size() && table.has_windows(); ++index) {
      if (Sequence* const sequence = table.try_find(open_step[index].id)) table.trim(*sequence);
    }
    open_step.clear();
    steps.expire();
  }

  Status abandon_step() {
    for (const SequenceAppend& append : open_step) {
      const Sequence* const sequence = table.try_find(append.id);
      if (sequence == nullptr || sequence->is_unchanged_since_step) continue;
      return invalid("the step cannot be abandoned: sequence ",
                     static_cast<std::int64_t>(append.id),
                     " has since been truncated, extended, forked or cached");
    }
    roll_back_appends(open_step);
    open_step.clear();
    steps.expire();
    return {};
  }

  Status commit_path(SequenceId id, int draft_tokens, std::span<const int> accepted,
                     Stream stream) {
    LATENTKV_ASSIGN(const DraftPath path, DraftPath::create(table, id, draft_tokens, accepted));
    const auto has_entries = [](const ModuleArrays& module) { return module.entries.has_value(); };
    if (path.moves_rows() && std::ranges::any_of(arrays.plan().modules, has_entries)) {
      return unsupported("accepted is not 0, 1, 2 and so on, but compressed KV takes only ",
                         "chains of draft tokens");
    }
    std::vector<std::int64_t> pages(table.groups().size());
    std::vector<SlotCopies> copies(pages.size());
    for (std::size_t group = 0; group < pages.size(); ++group) {
      pages[group] = path.pages_needed(group);
      LATENTKV_TRY(table.check_available(group, pages[group]));
      path.reserve(group, copies[group]);
    }
    evict_until_free(pages);
    path.commit(copies);
    return arrays.apply(copies, copier, stream);
  }

  void evict_until_free(std::span<const std::int64_t> pages) {
    const auto is_untouched = [&](const SequenceAppend& append) {
      const Sequence* const sequence = table.try_find(append.id);
      return sequence != nullptr && sequence->is_unchanged_since_step;
    };
    // A sequence that changed since `begin_step` may have freed pages that the step still points
    // to. This expires the step before they are reused.
    const bool takes_pages = *std::max_element(pages.begin(), pages.end()) > 0;
    if (takes_pages && !std::all_of(open_step.begin(), open_step.end(), is_untouched))
      steps.expire();
    for (std::size_t group = 0; group < pages.size(); ++group) {
      prefixes.evict_until_free(table, group,
                                std::max(pages[group], group == 0 ? min_free_pages() : 0));
    }
  }

 private:
  /// If every module has a trimmed window, group 0's pages take no memory and never force an
  /// eviction. This limits the unused cached prefixes instead.
  std::int64_t min_free_pages() const {
    constexpr int kMaxEvictableTokens = 1 << 20;
    if (!table.has_windows() || arrays.plan().page_bytes(0) > 0) return 0;
    const PageGroup& pages = table.groups()[0];
    return pages.pool().available_pages() - pages.pages_for(kMaxEvictableTokens);
  }

  /// Removes the append's bits from the front of `drafts`.
  static std::optional<UnverifiedTree> take_tree(const SequenceAppend& append,
                                                 std::span<const std::uint64_t>& drafts) {
    const std::size_t tokens = append.range.end - append.range.begin;
    return UnverifiedTree::of(append.range.begin,
                              std::exchange(drafts, drafts.subspan(tokens)).first(tokens));
  }

  /// Refuses a draft tree so large that `max_rollback` would not allow committing only its first
  /// token.
  Status check_tree_depths(std::span<const SequenceAppend> appends,
                           std::span<const std::uint64_t> drafts) const {
    for (std::size_t index = 0; index < appends.size() && !drafts.empty(); ++index) {
      const AppendRange& range = appends[index].range;
      if (!take_tree(appends[index], drafts) || range.min_length <= range.begin + 1) continue;
      return invalid("a draft tree has ", range.end - range.begin, " tokens, but max_rollback is ",
                     table.max_rollback());
    }
    return {};
  }

  /// Undoes the appends. A page that was copied on write stays the sequence's own, because its
  /// other holder may have written into the original.
  void roll_back_appends(std::span<const SequenceAppend> appends) {
    for (const SequenceAppend& append : appends) {
      Sequence* const sequence = table.try_find(append.id);
      if (sequence == nullptr) continue;
      table.shrink(*sequence, append.range.begin);
      sequence->min_length = append.old_min_length;
    }
  }

  /// Goes back to the originals of the pages whose copies failed.
  void undo_copy_on_write(const PreparedAppend& prepared) {
    for (std::size_t group = 0; group < prepared.copies.size(); ++group) {
      PageGroup& pages = table.groups()[group];
      const SlotCopies& copies = prepared.copies[group];
      std::size_t pair = 0;
      for (const SequenceAppend& append : prepared.appends) {
        PageList& list = table.sequence_of(append).lists[group];
        const int filled = append.range.begin % pages.page_size();
        if (filled == 0 || pair == copies.to.size()) continue;
        if (copies.to[pair] != pages.slot(list, append.range.begin - filled)) continue;
        const auto original = static_cast<std::int32_t>(copies.from[pair] / pages.page_size());
        pages.pool().retain(original);
        pages.pool().release(list.pages.back());
        list.set(static_cast<int>(list.pages.size()) - 1, original);
        pair += filled;
      }
    }
  }
};

}  // namespace latentkv::detail
