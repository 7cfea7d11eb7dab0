// Partitioning a workspace into arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/detail/core/math.hpp"

namespace latentkv::detail {

inline constexpr std::size_t kCacheLineBytes = 64;

/// A bump allocator whose arrays start on a cache line. Running the same partitioning code over an
/// arena without memory measures the workspace, so size and layout always agree.
class Arena {
 public:
  /// Measures only: `take` returns null.
  Arena() = default;

  explicit Arena(std::span<std::byte> memory) {
    const std::size_t misalignment =
        reinterpret_cast<std::uintptr_t>(memory.data()) % kCacheLineBytes;
    base_ = memory.data() + (kCacheLineBytes - misalignment) % kCacheLineBytes;
  }

  template <class T>
  T* take(std::int64_t count) {
    void* const array = base_ == nullptr ? nullptr : base_ + used_;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kCacheLineBytes);
    return static_cast<T*>(array);
  }

  /// The size of a workspace, at any alignment, that holds what has been taken.
  std::size_t bytes() const { return used_ + kCacheLineBytes; }

 private:
  std::byte* base_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace latentkv::detail
