// The memory of a PagedCache, and copies of its rows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "latentkv/attention/backend.hpp"
#include "latentkv/detail/attention/cache_spec.hpp"

namespace latentkv::detail {

/// Runs `Backend::copy_cache` on pairs of slots that host code makes. It does not allocate.
class SlotCopier {
 public:
  static constexpr std::size_t kMaxPairs = 4096;

  static Result<SlotCopier> create(BackendPtr backend) {
    SlotCopier copier;
    LATENTKV_ASSIGN(copier.lists_, backend->allocate(2 * kMaxPairs * sizeof(std::int64_t)));
    copier.backend_ = std::move(backend);
    copier.pairs_.from.reserve(kMaxPairs);
    copier.pairs_.to.reserve(kMaxPairs);
    return copier;
  }

  bool is_empty() const { return pairs_.from.empty(); }
  bool is_full() const { return pairs_.from.size() == kMaxPairs; }

  void clear() {
    pairs_.from.clear();
    pairs_.to.clear();
    is_uploaded_ = false;
  }

  void add(std::int64_t from, std::int64_t to) {
    pairs_.from.push_back(from);
    pairs_.to.push_back(to);
  }

  /// Copies the pairs added since `clear`. It may be called again for other arrays.
  Status copy(const CacheView& source, const CacheView& target, Stream stream) {
    if (is_empty()) return {};
    const auto* const lists = reinterpret_cast<const std::int64_t*>(lists_.data.get());
    if (!is_uploaded_) {
      const std::span<std::byte> second = lists_.span().subspan(kMaxPairs * sizeof(std::int64_t));
      LATENTKV_TRY(backend_->upload(std::as_bytes(std::span(pairs_.from)), lists_.span(), stream));
      LATENTKV_TRY(backend_->upload(std::as_bytes(std::span(pairs_.to)), second, stream));
      is_uploaded_ = true;
    }
    const std::size_t count = pairs_.from.size();
    return backend_->copy_cache(source, {lists, count}, target, {lists + kMaxPairs, count}, stream);
  }

  /// Waits for the copies, so that the next call may reuse the lists on another stream.
  Status wait(Stream stream) const {
    std::byte unused{};
    return backend_->download(lists_.span().first(1), {&unused, 1}, stream);
  }

 private:
  BackendPtr backend_;
  Buffer lists_;  ///< [2, kMaxPairs]
  SlotCopies pairs_;
  bool is_uploaded_ = false;
};

class CacheArrays {
 public:
  static Result<CacheArrays> create(const Backend& backend, CacheSpec plan, float fp8_scale) {
    CacheArrays arrays;
    for (const CacheTensorSpec& spec : plan.arrays) {
      const int page_rows = plan.rows_per_page(spec);
      const std::int64_t rows = std::int64_t{plan.groups[spec.group].num_pages} * page_rows;
      LATENTKV_ASSIGN(Buffer memory, backend.allocate(rows * spec.layout.row_bytes()));
      LATENTKV_ASSIGN(CacheView view, CacheView::packed(spec.layout, memory.span(), page_rows));
      view.fp8_scale = view.fp8_value_scale = fp8_scale;
      arrays.memory_.push_back(std::move(memory));
      arrays.views_.push_back(view);
    }
    arrays.plan_ = std::move(plan);
    return arrays;
  }

  const CacheSpec& plan() const { return plan_; }
  /// One for each of the plan's arrays.
  std::span<const CacheView> views() const { return views_; }

  /// Makes each group's copies, which name the slots of tokens, in all its arrays.
  Status apply(std::span<const SlotCopies> copies, SlotCopier& copier, Stream stream) const {
    bool has_copied = false;
    for (std::size_t group = 0; group < copies.size(); ++group) {
      for (std::size_t first = 0; first < copies[group].from.size();
           first += SlotCopier::kMaxPairs) {
        LATENTKV_TRY(apply_batch(group, copies[group], first, copier, stream));
        has_copied = true;
      }
    }
    return has_copied ? copier.wait(stream) : Status();
  }

 private:
  /// A compressed row is copied when the last of its tokens is.
  Status apply_batch(std::size_t group, const SlotCopies& copies, std::size_t first,
                     SlotCopier& copier, Stream stream) const {
    const std::size_t end = std::min(first + SlotCopier::kMaxPairs, copies.from.size());
    int listed_ratio = 0;
    for (std::size_t array = 0; array < views_.size(); ++array) {
      if (plan_.arrays[array].group != group) continue;
      const int ratio = plan_.arrays[array].tokens_per_row;
      if (std::exchange(listed_ratio, ratio) != ratio) {
        copier.clear();
        for (std::size_t pair = first; pair < end; ++pair) {
          if (copies.from[pair] % ratio != ratio - 1) continue;
          copier.add(copies.from[pair] / ratio, copies.to[pair] / ratio);
        }
      }
      LATENTKV_TRY(copier.copy(views_[array], views_[array], stream));
    }
    return {};
  }

  CacheSpec plan_;
  std::vector<Buffer> memory_;
  std::vector<CacheView> views_;
};

}  // namespace latentkv::detail
