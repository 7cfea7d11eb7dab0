// Software prefetch.
#pragma once

#include <cstddef>

#include "latentkv/detail/core/arena.hpp"

namespace latentkv::detail {

/// Prefetches the cache line at `address` into L2.
inline void prefetch_line(const void* address) {
  constexpr int kRead = 0;
  constexpr int kL2 = 2;
  __builtin_prefetch(address, kRead, kL2);
  // GCC deletes calls to a function that only prefetches. The empty asm gives it a side effect.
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
