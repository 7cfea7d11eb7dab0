// A PagedCache that Python's threads may share, and one of its steps.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "devices.hpp"
#include "latentkv/attention/paged_cache.hpp"

namespace latentkv::python {

class SharedCache {
 public:
  SharedCache(const OpenBackend& backend, PagedCache cache)
      : backend_(backend), cache_(std::move(cache)) {}

  const OpenBackend& backend() const { return backend_; }
  /// The views never change, so they need no lock.
  std::span<const CacheView> views() const { return cache_.views(); }

  /// Calls `work(cache)` under the lock. The caller must not hold the GIL, or a thread that waits
  /// here would stop all the others.
  template <class Work>
  auto locked(const Work& work) {
    const std::scoped_lock lock(mutex_);
    return work(cache_);
  }

 private:
  const OpenBackend& backend_;
  std::mutex mutex_;
  PagedCache cache_;
};

/// Its `step` points into the cache, so it is read only under the cache's lock, as is `selection`.
struct OpenStep {
  std::shared_ptr<SharedCache> cache;
  CacheStep step;
  int sequences = 0;
  int longest = 0;        ///< The greatest length of its sequences.
  Buffer prompt_lengths;  ///< Optional, int32 [sequences].
  Buffer selection;       ///< int32 [tokens, width], as the last layer with an indexer wrote it.
};

}  // namespace latentkv::python
