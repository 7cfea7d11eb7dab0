// One page group's table in a back end's memory. Each sequence keeps its row from step to step, so
// a step uploads only the entries that have changed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "latentkv/detail/attention/cache_arrays.hpp"
#include "latentkv/detail/cache/sequence_table.hpp"

namespace latentkv::detail {

/// Rows are placed one after another, with room to grow. When the memory is full, a new *epoch*
/// starts at its beginning, and every row is placed again when it is next in a step.
class DevicePageTable {
 public:
  explicit DevicePageTable(std::size_t group) : group_(group) {}

  std::span<const std::int32_t> entries() const {
    return {reinterpret_cast<const std::int32_t*>(memory_.data.get()),
            memory_.size / sizeof(std::int32_t)};
  }

  /// Makes room for the rows as they will be after the appends. `upload` then does not allocate.
  Status reserve(const Backend& backend, SequenceTable& table,
                 std::span<const SequenceAppend> appends) {
    const PageGroup& pages = table.groups()[group_];
    std::int64_t moved = 0;
    std::int64_t all = 0;
    for (const SequenceAppend& append : appends) {
      const int size = pages.pages_for(append.range.end);
      all += capacity_for(size);
      if (!fits(append.sequence->lists[group_].uploaded, size)) moved += capacity_for(size);
    }
    if (changes_.size == 0) {
      changed_pages_.reserve(SlotCopier::kMaxPairs);
      LATENTKV_ASSIGN(changes_, backend.allocate(SlotCopier::kMaxPairs * sizeof(std::int32_t)));
    }
    if (used_ + moved > std::ssize(entries())) LATENTKV_TRY(start_epoch(backend, table, all));
    for (const SequenceAppend& append : appends) {
      DeviceTableRow& row = table.sequence_of(append).lists[group_].uploaded;
      const int size = pages.pages_for(append.range.end);
      if (fits(row, size)) continue;
      row = {epoch_, static_cast<std::int32_t>(used_), static_cast<int>(capacity_for(size)), 0};
      used_ += row.capacity;
    }
    return {};
  }

  /// Long runs of entries are uploaded in place. Short ones are uploaded together, and scattered.
  Status upload(const Backend& backend, SequenceTable& table,
                std::span<const SequenceAppend> appends, SlotCopier& copier, Stream stream) {
    constexpr int kMinRun = 64;
    copier.clear();
    changed_pages_.clear();
    for (const SequenceAppend& append : appends) {
      const PageList& list = append.sequence->lists[group_];
      const int first = std::max(list.uploaded.valid, list.first);
      const std::span<const std::int32_t> changed = std::span(list.pages).subspan(first);
      std::int64_t entry = std::int64_t{list.uploaded.start} + first;
      if (std::ssize(changed) >= kMinRun) {
        const std::span<std::byte> target = memory_.span().subspan(entry * sizeof(std::int32_t));
        LATENTKV_TRY(backend.upload(std::as_bytes(changed), target, stream));
        continue;
      }
      for (const std::int32_t page : changed) {
        if (copier.is_full()) LATENTKV_TRY(scatter(backend, copier, stream));
        copier.add(std::ssize(changed_pages_), entry++);
        changed_pages_.push_back(page);
      }
    }
    LATENTKV_TRY(scatter(backend, copier, stream));
    for (const SequenceAppend& append : appends) {
      PageList& list = table.sequence_of(append).lists[group_];
      list.uploaded.valid = static_cast<int>(list.pages.size());
    }
    return {};
  }

 private:
  static std::int64_t capacity_for(std::int64_t size) {
    constexpr int kMinSpare = 16;
    return size + size / 2 + kMinSpare;
  }

  bool fits(const DeviceTableRow& row, int size) const {
    return row.epoch == epoch_ && size <= row.capacity;
  }

  /// Leaves room for the `step_entries` and every sequence's row, and as much again.
  Status start_epoch(const Backend& backend, const SequenceTable& table,
                     std::int64_t step_entries) {
    LATENTKV_TRY(check_range("the batch's page count", step_entries, 0, kMaxIndex));
    std::int64_t rows = 0;
    for (const auto& [id, sequence] : table.sequences()) {
      rows += capacity_for(std::ssize(sequence.lists[group_].pages));
    }
    const std::int64_t wanted = std::min<std::int64_t>(2 * std::max(rows, step_entries), kMaxIndex);
    if (wanted > std::ssize(entries())) {
      const std::int64_t size =
          std::min<std::int64_t>(std::max(wanted, 2 * std::ssize(entries())), kMaxIndex);
      LATENTKV_ASSIGN(memory_, backend.allocate(size * sizeof(std::int32_t)));
    }
    ++epoch_;
    used_ = 0;
    return {};
  }

  /// `copy_cache` moves stored bytes, so it scatters entries as rows of one f32.
  Status scatter(const Backend& backend, SlotCopier& copier, Stream stream) {
    if (copier.is_empty()) return {};
    LATENTKV_ASSIGN(const AttentionShape shape, AttentionShape::absorbed(1, 1, 0, 1));
    LATENTKV_ASSIGN(const RowLayout word, RowLayout::create(shape, CacheFormat::f32));
    LATENTKV_ASSIGN(const CacheView source, CacheView::packed(word, changes_.span(), 1));
    LATENTKV_ASSIGN(const CacheView target, CacheView::packed(word, memory_.span(), 1));
    LATENTKV_TRY(backend.upload(std::as_bytes(std::span(changed_pages_)), changes_.span(), stream));
    LATENTKV_TRY(copier.copy(source, target, stream));
    copier.clear();
    changed_pages_.clear();
    return {};
  }

  std::size_t group_;
  Buffer memory_;
  std::int64_t epoch_ = 0;
  std::int64_t used_ = 0;  ///< Entries, in this epoch.
  std::vector<std::int32_t> changed_pages_;
  Buffer changes_;  ///< Receives `changed_pages_`.
};

}  // namespace latentkv::detail
