// Starts a vector on a cache line, as engines' allocators do. It adds no padding, so that ASan sees
// an access just beyond the end.
#pragma once

#include <cstddef>
#include <new>

#include "latentkv/detail/core/arena.hpp"

namespace latentkv::conformance {

template <class T>
struct AlignedAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{detail::kCacheLineBytes};

  T* allocate(std::size_t count) {
    return static_cast<T*>(::operator new(count * sizeof(T), kAlignment));
  }
  void deallocate(T* array, std::size_t /*count*/) { ::operator delete(array, kAlignment); }

  bool operator==(const AlignedAllocator&) const = default;
};

}  // namespace latentkv::conformance
