// A cache that owns its memory: the rows of every attention module of a model, and the sequences in
// them. It is built on the public calls, and the kernels never require it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "latentkv/attention/backend.hpp"
#include "latentkv/attention/cache_options.hpp"
#include "latentkv/attention/step.hpp"
#include "latentkv/cache/index_layout.hpp"
#include "latentkv/cache/page_table.hpp"
#include "latentkv/cache/saved_sequence.hpp"
#include "latentkv/cache/view.hpp"
#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/detail/attention/cache_state.hpp"
#include "latentkv/detail/attention/sequence_transfer.hpp"

namespace latentkv {

/// The sequence calls match PageTable's, and also perform the row copies that PageTable asks for. A
/// failed call changes no sequence, even if it throws std::bad_alloc. Not thread-safe, though any
/// number of threads may attend to its views.
///
/// With a device back end, a call that takes a stream waits for it.
class PagedCache {
 public:
  /// Allocates rows for each of `config.attentions()`, and its indexer keys, compressed entries and
  /// compressor state. A module that shares a cache gets its source's rows.
  static Result<PagedCache> create(BackendPtr backend, const ModelArchConfig& config,
                                   const CacheOptions& options) {
    return from_plan(std::move(backend), detail::CacheSpec::create(config, options), options);
  }

  /// For an engine with its own config: `num_layers` layers of one shape.
  static Result<PagedCache> create(BackendPtr backend, const AttentionShape& shape, int num_layers,
                                   const CacheOptions& options) {
    return from_plan(std::move(backend), detail::CacheSpec::create(shape, num_layers, options),
                     options);
  }

  // Not copyable, as two copies would hand out the same pages.
  PagedCache(const PagedCache&) = delete;
  PagedCache& operator=(const PagedCache&) = delete;
  PagedCache(PagedCache&&) = default;
  PagedCache& operator=(PagedCache&&) = default;
  ~PagedCache() = default;

  /// The rows of each attention module, numbered as in `config.attentions()`. The views stay valid
  /// for the life of the cache.
  std::span<const CacheView> views() const { return views_; }
  /// Each module's indexer keys. Absent for a module with no indexer of its own.
  std::span<const std::optional<CacheView>> index_views() const { return index_views_; }

  SequenceId add_sequence() { return state_.table.add(state_.table.empty_sequence()); }
  Result<SequenceId> fork(SequenceId parent) { return state_.table.fork(parent); }
  Status truncate(SequenceId id, int length) { return state_.table.truncate(id, length); }
  Status release(SequenceId id) { return state_.table.release(id); }

  Result<int> length(SequenceId id) const {
    LATENTKV_ASSIGN(const detail::Sequence* const sequence, state_.table.find(id));
    return sequence->length;
  }

  /// With compressed KV, `accepted` must be a chain: 0, 1, 2 and so on.
  Status commit_path(SequenceId id, int draft_tokens, std::span<const int> accepted,
                     Stream stream = {}) {
    return state_.commit_path(id, draft_tokens, accepted, stream);
  }

  /// Ends the last step, even if it fails. Gives `ids[i]` `tokens[i]` more tokens, and returns all
  /// that the layers need in the back end's memory. Its cost follows the new tokens, and not the
  /// context.
  ///
  /// `drafts` is optional, [the step's tokens], in host memory. Bit j says whether a token sees its
  /// sequence's new token j, and 0 means itself and all before it. A token's position is its depth.
  Result<CacheStep> begin_step(std::span<const SequenceId> ids, std::span<const int> tokens,
                               std::span<const std::uint64_t> drafts = {}, Stream stream = {}) {
    return state_.begin_step(ids, tokens, drafts, stream);
  }

  /// Takes back the open step's tokens, whichever layers have run. Refused once one of its
  /// sequences has been truncated, extended, forked or cached.
  Status abandon_step() { return state_.abandon_step(); }

  /// The pages that `begin_step` would take. It succeeds if `available_pages` has as many, within
  /// the options' `max_sequences` and `max_step_tokens`.
  Result<std::int64_t> pages_needed(std::span<const SequenceId> ids,
                                    std::span<const int> tokens) const {
    LATENTKV_ASSIGN(const std::vector<detail::SequenceAppend> appends,
                    state_.table.plan(ids, tokens));
    return state_.table.demand(appends, 0).pages;
  }

  /// The pages that no sequence holds. The prefix cache gives up its pages when they are needed.
  int available_pages() const { return main_pool().available_pages(); }

  /// Starts a sequence with the longest cached prefix of `prompt`, in whole pages, but never with
  /// all of it. `length` says how much that was. Only prefixes cached with the same `salt` match.
  SequenceId add_from_prefix(std::span<const std::int32_t> prompt, std::uint64_t salt = 0) {
    const std::size_t usable = prompt.empty() ? 0 : prompt.size() - 1;
    return state_.prefixes.add_sequence(state_.table, prompt.first(usable), salt);
  }

  /// Offers the sequence's whole pages to later prompts. `tokens` are the ids of its first tokens,
  /// which every layer has computed. With trimmed windows, a prompt can continue only from the page
  /// ends that the windows still reach, so call it after each step and before the next.
  Status cache_prefix(SequenceId id, std::span<const std::int32_t> tokens, std::uint64_t salt = 0) {
    LATENTKV_ASSIGN(detail::Sequence* const sequence, state_.table.find_mutable(id));
    LATENTKV_TRY(detail::check_range("the size of tokens (the sequence's length bounds it)",
                                     std::ssize(tokens), 0, sequence->length));
    LATENTKV_TRY(sequence->check_unbranched(static_cast<int>(tokens.size())));
    state_.prefixes.insert(state_.table, *sequence, tokens, salt);
    sequence->is_unchanged_since_step = false;
    return {};
  }

  /// Forgets every prefix, as is needed when the weights change.
  void clear_prefixes() { state_.prefixes.clear(state_.table); }

  /// Copies to host memory all that the sequence needs to go on.
  Result<SavedSequence> export_sequence(SequenceId id, Stream stream = {}) {
    return detail::SequenceTransfer(state_, stream).save(id);
  }

  /// Adds a sequence that a cache with the same rows exported, at any page size and on any back
  /// end. If `tokens`, the ids of its first tokens, begin with a cached prefix, it shares those
  /// pages.
  Result<SequenceId> import_sequence(const SavedSequence& saved,
                                     std::span<const std::int32_t> tokens = {},
                                     std::uint64_t salt = 0, Stream stream = {}) {
    return detail::SequenceTransfer(state_, stream).load(saved, tokens, salt);
  }

  /// Makes room for `tokens[i]` more tokens in `ids[i]`, and returns the new tokens' slots,
  /// sequence after sequence, in host memory. Refused with trimmed windows.
  Result<std::vector<std::int64_t>> append(std::span<const SequenceId> ids,
                                           std::span<const int> tokens, Stream stream = {}) {
    LATENTKV_TRY(check_one_table());
    LATENTKV_ASSIGN(std::vector<detail::SequenceAppend> appends, state_.table.plan(ids, tokens));
    LATENTKV_ASSIGN(auto prepared, state_.prepare(std::move(appends)));
    std::vector<std::int64_t> slots;
    slots.reserve(detail::count_tokens(prepared.appends));
    LATENTKV_TRY(state_.grow(prepared, stream));
    state_.table.add_slots(prepared.appends, 0, slots);
    return slots;
  }

  Result<std::vector<std::int64_t>> append(SequenceId id, int tokens, Stream stream = {}) {
    return append(std::span(&id, 1), std::span(&tokens, 1), stream);
  }

  /// In host memory. Refused with trimmed windows.
  Result<BatchPages> batch(std::span<const SequenceId> ids) const {
    LATENTKV_TRY(check_one_table());
    return state_.table.batch(ids);
  }

  CacheStats stats() const {
    const detail::CacheSpec& plan = state_.arrays.plan();
    const int page_size = plan.groups[0].page_size;
    CacheStats stats{.num_pages = main_pool().num_pages(),
                     .used_pages = main_pool().used_pages(),
                     .shared_pages = main_pool().shared_pages(),
                     .peak_pages = main_pool().peak_pages(),
                     .num_sequences = static_cast<int>(state_.table.sequences().size()),
                     .num_tokens = state_.table.num_tokens(),
                     .bytes_per_token = (plan.page_bytes(0) + page_size / 2) / page_size};
    stats.cached_pages = main_pool().cached_pages();
    stats.tokens_per_page = page_size;
    for (std::size_t group = 0; group < plan.groups.size(); ++group) {
      const detail::PagePool& pool = state_.table.groups()[group].pool();
      const std::int64_t page_bytes = plan.page_bytes(group);
      stats.capacity_bytes += page_bytes * pool.num_pages();
      stats.used_bytes += page_bytes * pool.used_pages();
      if (group > 0) stats.window_bytes += page_bytes * pool.used_pages();
    }
    return stats;
  }

 private:
  explicit PagedCache(detail::CacheState state) : state_(std::move(state)) {
    const std::span<const CacheView> arrays = state_.arrays.views();
    for (const detail::ModuleArrays& module : state_.arrays.plan().modules) {
      views_.push_back(arrays[module.rows]);
      std::optional<CacheView>& keys = index_views_.emplace_back();
      if (module.index_keys) keys = arrays[*module.index_keys];
    }
  }

  static Result<PagedCache> from_plan(BackendPtr backend, Result<detail::CacheSpec> plan,
                                      const CacheOptions& options) {
    LATENTKV_ASSIGN(detail::CacheState state,
                    detail::CacheState::create(std::move(backend), std::move(plan), options));
    return PagedCache(std::move(state));
  }

  const detail::PagePool& main_pool() const { return state_.table.groups()[0].pool(); }

  Status check_one_table() const {
    if (!state_.table.has_windows()) return {};
    return detail::unsupported("this cache's modules have their own pages for windows, so one ",
                               "list of slots or pages cannot describe it; use begin_step");
  }

  detail::CacheState state_;
  std::vector<CacheView> views_;  ///< One entry for each module, as in `index_views_`.
  std::vector<std::optional<CacheView>> index_views_;
};

}  // namespace latentkv
