// Writes a step's index arrays, and uploads them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "latentkv/attention/step.hpp"
#include "latentkv/detail/attention/check_step.hpp"
#include "latentkv/detail/attention/device_page_table.hpp"
#include "latentkv/detail/core/arena.hpp"

namespace latentkv::detail {

class StepBuilder {
 public:
  explicit StepBuilder(const CacheSpec& plan) : groups_(plan.groups.size()) {
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      tables_.emplace_back(group);
      has_arrays_.push_back(plan.page_bytes(group) > 0);
    }
  }

  /// `tokens` has been checked.
  static Status check_drafts(std::span<const std::uint64_t> drafts, std::span<const int> tokens) {
    if (drafts.empty()) return {};
    const std::int64_t total = std::accumulate(tokens.begin(), tokens.end(), std::int64_t{0});
    LATENTKV_TRY(check_range("the size of drafts", std::ssize(drafts), total, total));
    std::size_t token = 0;
    for (const int count : tokens) {
      for (int index = 0; index < count; ++index, ++token) {
        if (drafts[token] == 0) continue;
        LATENTKV_TRY(
            check_range("the new tokens of a sequence with drafts", count, 1, kMaxDraftTokens));
        LATENTKV_TRY(check_draft_bits(drafts[token], token, index, count));
      }
    }
    return {};
  }

  /// Makes layers refuse the last step.
  void expire() { ++*open_step_; }

  /// Makes the allocations for a step of these appends, which have not been made yet.
  Status reserve(const Backend& backend, SequenceTable& table,
                 std::span<const SequenceAppend> appends) {
    const std::int64_t tokens = count_tokens(appends);
    LATENTKV_TRY(check_range("the step's token count", tokens, 0, kMaxKvLength));
    Arena arena;
    partition(arena, std::ssize(appends), tokens);
    if (arena.bytes() > memory_.size) {
      const std::size_t bytes = std::max(arena.bytes(), 2 * memory_.size);
      host_.resize(bytes);
      LATENTKV_ASSIGN(memory_, backend.allocate(bytes));
    }
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      if (has_arrays_[group]) LATENTKV_TRY(tables_[group].reserve(backend, table, appends));
    }
    return {};
  }

  /// The appends have been made. Does not allocate.
  Result<CacheStep> build(const Backend& backend, SequenceTable& table, const CacheArrays& arrays,
                          std::span<const SequenceAppend> appends,
                          std::span<const std::uint64_t> drafts, SlotCopier& copier,
                          Stream stream) {
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      if (!has_arrays_[group]) continue;
      LATENTKV_TRY(tables_[group].upload(backend, table, appends, copier, stream));
    }
    const std::size_t sequences = appends.size();
    const std::size_t tokens = count_tokens(appends);
    Arena host_arena(host_);
    const Arrays host = partition(host_arena, std::ssize(appends), tokens);
    fill(host, table, appends, tokens);
    const bool needs_mask = !drafts.empty() && add_drafts(host, appends, drafts);
    // The drafts come last, so a step without a mask leaves them out.
    const std::span written(
        reinterpret_cast<const std::byte*>(host.query_offsets),
        reinterpret_cast<const std::byte*>(host.drafts + (needs_mask ? tokens : 0)));
    LATENTKV_TRY(backend.upload(written, memory_.span(), stream));

    Arena arena(memory_.span());
    const Arrays placed = partition(arena, std::ssize(appends), tokens);
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      groups_[group] = {PageTableView::indirect(tables_[group].entries(),
                                                {placed.starts + group * sequences, sequences}),
                        {placed.slots + group * tokens, tokens}};
    }
    CacheStep step;
    step.common_.batch.query_offsets = {placed.query_offsets, sequences + 1};
    step.common_.batch.kv_lengths = {placed.kv_lengths, sequences};
    step.common_.batch.max_total_kv_length =
        std::accumulate(host.kv_lengths, host.kv_lengths + sequences, std::int64_t{0});
    step.common_.positions = {placed.positions, tokens};
    if (needs_mask) step.common_.mask.drafts = {placed.drafts, drafts.size()};
    step.common_.ticket = {open_step_.get(), *open_step_};
    step.groups_ = groups_;
    step.modules_ = arrays.plan().modules;
    step.arrays_ = arrays.plan().arrays;
    step.views_ = arrays.views();
    return step;
  }

 private:
  struct Arrays {
    std::int32_t* query_offsets;  ///< [sequences + 1]
    std::int32_t* kv_lengths;     ///< [sequences]
    std::int32_t* starts;         ///< [groups, sequences]
    std::int32_t* positions;      ///< [tokens]
    std::int64_t* slots;          ///< [groups, tokens]
    std::uint64_t* drafts;        ///< [tokens]
  };

  Arrays partition(Arena& arena, std::int64_t sequences, std::int64_t tokens) const {
    return {arena.take<std::int32_t>(sequences + 1),
            arena.take<std::int32_t>(sequences),
            arena.take<std::int32_t>(std::ssize(groups_) * sequences),
            arena.take<std::int32_t>(tokens),
            arena.take<std::int64_t>(std::ssize(groups_) * tokens),
            arena.take<std::uint64_t>(tokens)};
  }

  void fill(const Arrays& arrays, const SequenceTable& table,
            std::span<const SequenceAppend> appends, std::size_t tokens) const {
    int token = 0;
    arrays.query_offsets[0] = 0;
    for (std::size_t index = 0; index < appends.size(); ++index) {
      const AppendRange& range = appends[index].range;
      const std::vector<PageList>& lists = appends[index].sequence->lists;
      for (int position = range.begin; position < range.end; ++position, ++token) {
        arrays.positions[token] = position;
        for (std::size_t group = 0; group < lists.size(); ++group) {
          arrays.slots[group * tokens + token] = table.groups()[group].slot(lists[group], position);
        }
      }
      for (std::size_t group = 0; group < lists.size(); ++group) {
        arrays.starts[group * appends.size() + index] = lists[group].uploaded.start;
      }
      arrays.kv_lengths[index] = range.end;
      arrays.query_offsets[index + 1] = token;
    }
  }

  /// Returns false if every token sees just what a causal mask would show it.
  static bool add_drafts(const Arrays& arrays, std::span<const SequenceAppend> appends,
                         std::span<const std::uint64_t> drafts) {
    bool is_causal = true;
    std::size_t token = 0;
    for (const SequenceAppend& append : appends) {
      const AppendRange& range = append.range;
      for (int index = 0; index < range.end - range.begin; ++index, ++token) {
        const std::uint64_t bits = drafts[token];
        arrays.drafts[token] = bits == 0 ? low_bits_mask(index + 1) : bits;
        is_causal = is_causal && arrays.drafts[token] == low_bits_mask(index + 1);
        if (bits != 0)
          arrays.positions[token] = VisibleKeys{range.begin, bits}.position_id(range.begin + index);
      }
    }
    return !is_causal;
  }

  /// On the heap, so that it stays put when the cache is moved.
  std::unique_ptr<std::int64_t> open_step_ = std::make_unique<std::int64_t>(0);
  std::vector<GroupIndices> groups_;
  std::vector<DevicePageTable> tables_;
  std::vector<bool> has_arrays_;  ///< Group 0 has none in a model whose layers all slide.
  std::vector<std::byte> host_;
  Buffer memory_;  ///< No larger than `host_`.
};

}  // namespace latentkv::detail
