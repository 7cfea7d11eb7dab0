// The emulated device's global memory.
#pragma once

#include <cstddef>

namespace latentkv::emulator::memory {

/// Filled with 0xFF, which is NaN, unless it is huge. Null if there is no room.
void* allocate(std::size_t bytes);
/// Zeroes a fresh allocation.
void clear(void* address, std::size_t bytes);
void release(void* address);

/// Where the bytes at a device address are kept; null unless all lie in one allocation.
std::byte* find(const void* address, std::size_t bytes);

/// Device memory can be touched only while one of these lives.
class Unlocked {
 public:
  Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();
};

}  // namespace latentkv::emulator::memory
