// Software prefetch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/core/arena.hpp"

namespace latentkv::detail {

/// How far ahead of its loads a memory-bound stream prefetches into L1.
inline constexpr std::ptrdiff_t kStreamPrefetchBytes = 2048;

/// Prefetches the cache line at `address` into L2.
inline void prefetch_line(const void* address) {
  constexpr int kRead = 0;
  constexpr int kL2 = 2;
  __builtin_prefetch(address, kRead, kL2);
  // GCC deletes calls to a function that only prefetches. The empty asm gives it a side effect.
  asm volatile("");
}

/// Prefetches into L1 the cache line `offset` bytes after `data`, which may be beyond its array.
inline void prefetch_ahead(const void* data, std::uintptr_t offset) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(data) + offset;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the array.
  __builtin_prefetch(reinterpret_cast<const void*>(address));
  asm volatile("");
}

inline void prefetch_bytes(const std::byte* data, int bytes) {
  constexpr int kLine = kCacheLineBytes;
  int offset = 0;
  for (; offset + 4 * kLine <= bytes; offset += 4 * kLine) {
#pragma GCC unroll 4
    for (std::ptrdiff_t line = 0; line < 4; ++line) {
      prefetch_line(data + offset + line * kLine);
    }
  }
  for (; offset < bytes; offset += kLine) {
    prefetch_line(data + offset);
  }
  const auto misalignment = reinterpret_cast<std::uintptr_t>(data) % kCacheLineBytes;
  if (misalignment != 0 && bytes > 0) prefetch_line(data + bytes - 1);
}

}  // namespace latentkv::detail
