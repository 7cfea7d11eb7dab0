// Exact top-k over a stream of scores, in memory that does not grow with the stream.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>

#include "latentkv/core/dtype.hpp"

namespace latentkv::detail {

struct ScoredKey {
  float score;
  std::int32_t index;
};

/// A heap of the top k keys, where k is the size of the caller's memory. Ties go to the earlier
/// key, and NaN ranks below every number.
class TopKHeap {
 public:
  /// `memory` keeps the heap between calls, once `clear` has been called on it.
  explicit TopKHeap(std::span<ScoredKey> memory) : heap_(memory) {}

  /// Fills the heap with entries that rank below every key.
  void clear() const {
    std::fill(heap_.begin(), heap_.end(), ScoredKey{-kInfinity, std::numeric_limits<int>::max()});
  }

  /// Adds the scores of keys `first` onwards.
  void push(int first, std::span<const float> scores) const {
    for (int offset = 0; offset < std::ssize(scores); ++offset) {
      if (scores[offset] < heap_.front().score) continue;
      push({is_nan(scores[offset]) ? -kInfinity : scores[offset], first + offset});
    }
  }

  void merge(const TopKHeap& other) const {
    for (const ScoredKey key : other.heap_) {
      push(key);
    }
  }

  /// Returns the top k keys by increasing index. At least k keys must have been added.
  std::span<const ScoredKey> finish() const {
    std::sort(heap_.begin(), heap_.end(),
              [](ScoredKey one, ScoredKey other) { return one.index < other.index; });
    return heap_;
  }

 private:
  struct Better {
    bool operator()(ScoredKey one, ScoredKey other) const {
      return one.score > other.score || (one.score == other.score && one.index < other.index);
    }
  };

  void push(ScoredKey key) const {
    if (!Better()(key, heap_.front())) return;
    std::pop_heap(heap_.begin(), heap_.end(), Better());
    heap_.back() = key;
    std::push_heap(heap_.begin(), heap_.end(), Better());
  }

  std::span<ScoredKey> heap_;  ///< The lowest-ranked key is at the front.
};

}  // namespace latentkv::detail
