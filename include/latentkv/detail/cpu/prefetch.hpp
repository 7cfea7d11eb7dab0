// Asking for memory ahead of its use.
#pragma once

#include <cstddef>

#include "latentkv/detail/core/arena.hpp"

namespace latentkv::detail {

/// Asks for the line at `address` in the second-level cache.
inline void prefetch_line(const void* address) {
  constexpr int kRead = 0;
  constexpr int kSecondLevel = 2;
  __builtin_prefetch(address, kRead, kSecondLevel);
  // GCC deletes calls to a function that only prefetches, as having no effect. This is one.
  asm volatile("");
}

inline void prefetch_bytes(const std::byte* data, int bytes) {
  if (bytes == 0) return;
  for (int offset = 0; offset < bytes; offset += kCacheLineBytes) {
    prefetch_line(data + offset);
  }
  prefetch_line(data + bytes - 1);  // One line more if `data` is misaligned.
}

}  // namespace latentkv::detail
