// Moves a sequence between a cache and host memory. Rows pass through a staging buffer of one-token
// pages, which is the form that they are saved in.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "latentkv/detail/attention/cache_state.hpp"
#include "latentkv/detail/attention/saved_rows.hpp"

namespace latentkv::detail {

/// Holds a reference to the cache's state.
class SequenceTransfer {
 public:
  SequenceTransfer(CacheState& state, Stream stream)
      : state_(state), table_(state.table), stream_(stream) {}

  Result<SavedSequence> save(SequenceId id) {
    LATENTKV_ASSIGN(const Sequence* const sequence, table_.find(id));
    LATENTKV_TRY(sequence->check_unbranched(sequence->length));
    LATENTKV_TRY(allocate_staging(sequence->length));
    SavedSequence saved{sequence->length, sequence->min_length};
    for (std::size_t index = 0; index < arrays().size(); ++index) {
      const CacheTensorSpec& array = arrays()[index];
      const std::int64_t row_bytes = array.layout.row_bytes();
      const std::int64_t rows =
          count_rows(array, *sequence, first_position(array.group, *sequence));
      saved.arrays.push_back({array.name, describe_rows(array, view(index).fp8_scale), row_bytes,
                              std::vector<std::byte>(rows * row_bytes)});
      LATENTKV_TRY(copy_last_rows(index, *sequence, std::span(saved.arrays.back().bytes)));
    }
    return saved;
  }

  Result<SequenceId> load(const SavedSequence& saved, std::span<const std::int32_t> tokens,
                          std::uint64_t salt) {
    LATENTKV_TRY(check_range("the saved length", saved.length, 0, kMaxIndex));
    LATENTKV_TRY(check_range("the saved min_length", saved.min_length, 0, saved.length));
    Sequence added = table_.empty_sequence();
    added.length = saved.length;
    if (table_.has_windows()) {
      added.min_length = std::max(saved.min_length, saved.length - table_.max_rollback());
    }
    LATENTKV_ASSIGN(const std::vector<const SavedRows*> sources, match_arrays(saved, added));
    const std::vector<std::int32_t> shared = state_.prefixes.pages(
        table_, tokens.first(std::min<std::size_t>(tokens.size(), saved.length)), salt);
    LATENTKV_ASSIGN(const std::vector<std::int64_t> new_pages, reserve_pages(added, shared));
    LATENTKV_TRY(allocate_staging(saved.length));

    // Once the sequence holds the shared pages, making room cannot evict them.
    const SequenceId id = table_.add(std::move(added));
    Sequence& sequence = *table_.try_find(id);
    state_.evict_until_free(new_pages);
    take_pages(sequence, new_pages);
    const int shared_tokens = static_cast<int>(shared.size()) * table_.groups()[0].page_size();
    for (std::size_t index = 0; index < arrays().size(); ++index) {
      const CacheTensorSpec& array = arrays()[index];
      const int first = array.group == 0 ? shared_tokens : first_position(array.group, sequence);
      const std::int64_t bytes = count_rows(array, sequence, first) * array.layout.row_bytes();
      Status status = copy_last_rows(index, sequence, std::span(sources[index]->bytes).last(bytes));
      if (status.ok()) continue;
      LATENTKV_TRY(table_.release(id));
      return status;
    }
    return id;
  }

 private:
  const std::vector<CacheTensorSpec>& arrays() const { return state_.arrays.plan().arrays; }
  const CacheView& view(std::size_t array) const { return state_.arrays.views()[array]; }

  /// The first token whose rows a later step can read.
  int first_position(std::size_t group, const Sequence& sequence) const {
    return table_.groups()[group].lookback().first_read(sequence.min_length);
  }

  static std::int64_t count_rows(const CacheTensorSpec& array, const Sequence& sequence,
                                 int first_position) {
    return sequence.length / array.tokens_per_row - first_position / array.tokens_per_row;
  }

  Status allocate_staging(int length) {
    constexpr std::int64_t kStagingBytes = std::int64_t{4} << 20;
    std::int64_t row_bytes = 1;
    for (const CacheTensorSpec& array : arrays()) {
      row_bytes = std::max(row_bytes, array.layout.row_bytes());
    }
    const std::int64_t rows = std::clamp<std::int64_t>(
        std::min<std::int64_t>(kStagingBytes / row_bytes, length), 1, SlotCopier::kMaxPairs);
    LATENTKV_ASSIGN(staging_, state_.backend->allocate(rows * row_bytes));
    return {};
  }

  /// The saved rows of each of the cache's arrays.
  Result<std::vector<const SavedRows*>> match_arrays(const SavedSequence& saved,
                                                     const Sequence& sequence) const {
    if (saved.arrays.size() != arrays().size()) {
      return invalid("the saved sequence has ", saved.arrays.size(), " arrays, but this cache has ",
                     arrays().size());
    }
    std::vector<const SavedRows*> sources(arrays().size());
    for (std::size_t index = 0; index < sources.size(); ++index) {
      const CacheTensorSpec& array = arrays()[index];
      const std::int64_t needed =
          count_rows(array, sequence, first_position(array.group, sequence));
      LATENTKV_ASSIGN(sources[index], find_rows(saved, array, view(index).fp8_scale, needed));
    }
    return sources;
  }

  /// Lists the `shared` pages in the sequence, and returns how many more each group needs.
  Result<std::vector<std::int64_t>> reserve_pages(Sequence& sequence,
                                                  std::span<const std::int32_t> shared) {
    std::vector<std::int64_t> new_pages(sequence.lists.size());
    for (std::size_t group = 0; group < new_pages.size(); ++group) {
      PageGroup& pages = table_.groups()[group];
      PageList& list = sequence.lists[group];
      const std::span<const std::int32_t> own_shared = shared.first(group == 0 ? shared.size() : 0);
      list.first_valid_position = first_position(group, sequence);
      list.first = list.first_valid_position / pages.page_size();
      new_pages[group] = pages.pages_for(sequence.length) - list.first - std::ssize(own_shared);
      const auto is_evictable = [&](std::int32_t page) { return !pages.pool().is_used(page); };
      LATENTKV_TRY(table_.check_available(
          group, new_pages[group] + std::ranges::count_if(own_shared, is_evictable)));
      pages.pool().reserve(new_pages[group]);
      list.pages.assign(own_shared.begin(), own_shared.end());
      list.pages.resize(pages.pages_for(sequence.length), kNoPage);
    }
    return new_pages;
  }

  void take_pages(Sequence& sequence, std::span<const std::int64_t> new_pages) {
    for (std::size_t group = 0; group < new_pages.size(); ++group) {
      for (std::int32_t& page : std::span(sequence.lists[group].pages).last(new_pages[group])) {
        page = table_.groups()[group].pool().take();
      }
    }
  }

  /// Copies as many of the sequence's last rows as `host` holds: from `host` if it is const, and
  /// otherwise into it. Does not allocate.
  template <class Byte>
  Status copy_last_rows(std::size_t index, const Sequence& sequence, std::span<Byte> host) {
    constexpr bool kLoads = std::is_const_v<Byte>;
    const CacheTensorSpec& array = arrays()[index];
    const PageGroup& pages = table_.groups()[array.group];
    const std::int64_t row_bytes = array.layout.row_bytes();
    LATENTKV_ASSIGN(CacheView staged, CacheView::packed(array.layout, staging_.span(), 1));
    staged.fp8_scale = staged.fp8_value_scale = view(index).fp8_scale;
    SlotCopier& copier = state_.copier;

    auto row =
        static_cast<int>(sequence.length / array.tokens_per_row - std::ssize(host) / row_bytes);
    while (!host.empty()) {
      const std::int64_t count = std::min(
          {std::ssize(host) / row_bytes, staged.num_pages, std::int64_t{SlotCopier::kMaxPairs}});
      copier.clear();
      for (std::int64_t staged_slot = 0; staged_slot < count; ++staged_slot, ++row) {
        const std::int64_t slot =
            pages.slot(sequence.lists[array.group], row * array.tokens_per_row) /
            array.tokens_per_row;
        copier.add(kLoads ? staged_slot : slot, kLoads ? slot : staged_slot);
      }
      const std::span<Byte> part = host.first(count * row_bytes);
      if constexpr (kLoads) {
        LATENTKV_TRY(state_.backend->upload(part, staging_.span(), stream_));
        LATENTKV_TRY(copier.copy(staged, view(index), stream_));
        LATENTKV_TRY(copier.wait(stream_));
      } else {
        LATENTKV_TRY(copier.copy(view(index), staged, stream_));
        LATENTKV_TRY(state_.backend->download(staging_.span().first(part.size()), part, stream_));
      }
      host = host.subspan(part.size());
    }
    return {};
  }

  CacheState& state_;
  SequenceTable& table_;
  Stream stream_;
  Buffer staging_;
};

}  // namespace latentkv::detail
