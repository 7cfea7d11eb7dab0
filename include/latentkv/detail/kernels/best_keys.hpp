// Exact top-k over a stream of scores, in memory that does not grow with the stream.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "latentkv/core/dtype.hpp"

namespace latentkv::detail {

struct ScoredKey {
  float score;
  std::int32_t index;
};

/// Keeps the best of keys 0, 1, 2... in the caller's memory. Of equal scores the earlier key wins,
/// and NaN ranks below every number.
class BestKeys {
 public:
  explicit BestKeys(std::span<ScoredKey> memory) : heap_(memory) {}

  /// Offers keys `first` onwards. All earlier keys have been offered before.
  void offer(int first, std::span<const float> scores) const {
    for (int offset = 0; offset < std::ssize(scores); ++offset) {
      const ScoredKey key{is_nan(scores[offset]) ? -kInfinity : scores[offset], first + offset};
      if (key.index < std::ssize(heap_)) {
        heap_[key.index] = key;
        std::push_heap(heap_.begin(), heap_.begin() + key.index + 1, Better());
      } else if (Better()(key, heap_.front())) {
        std::pop_heap(heap_.begin(), heap_.end(), Better());
        heap_.back() = key;
        std::push_heap(heap_.begin(), heap_.end(), Better());
      }
    }
  }

  /// The kept keys by rising index, after at least as many were offered as the memory holds.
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

  std::span<ScoredKey> heap_;  ///< The worst kept key is in front.
};

}  // namespace latentkv::detail
