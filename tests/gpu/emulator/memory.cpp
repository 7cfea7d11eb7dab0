#include "emulator/memory.hpp"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <map>

#include "emulator/emulator.hpp"

namespace latentkv::emulator::memory {
namespace {

constexpr std::size_t kAlignment = 256;  // As both vendors' allocators give.
constexpr std::size_t kMaxBytes = std::size_t{16} << 30;
/// Larger allocations are left as the system gives them: zero, and taking no memory until written.
constexpr std::size_t kMaxFilledBytes = std::size_t{384} << 20;

/// A mapping of its own: a guard page, the pages that hold the bytes, and another guard page.
struct Allocation {
  std::byte* pages = nullptr;
  std::size_t page_bytes = 0;
  std::uintptr_t address = 0;  ///< As kernels see it.
  std::size_t bytes = 0;
  std::byte* storage = nullptr;  ///< Lies elsewhere if accesses are counted.

  bool is_hidden() const { return reinterpret_cast<std::uintptr_t>(storage) != address; }
};

std::map<std::uintptr_t, Allocation>& allocations() {
  static auto* const all = new std::map<std::uintptr_t, Allocation>;  // Outlives every Buffer.
  return *all;
}

Allocation last_found;

std::size_t guard_bytes() {
  return static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
}

void protect_all(int protection) {
  for (const auto& [address, allocation] : allocations()) {
    if (!allocation.is_hidden()) mprotect(allocation.pages, allocation.page_bytes, protection);
  }
}

}  // namespace

void* allocate(std::size_t bytes) {
  if (bytes > kMaxBytes) return nullptr;
  const std::size_t page_bytes = detail::round_up(bytes, guard_bytes());
  void* const mapping = mmap(nullptr, page_bytes + 2 * guard_bytes(), PROT_NONE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;  // NOLINT(performance-no-int-to-ptr)
  std::byte* const pages = static_cast<std::byte*>(mapping) + guard_bytes();
  std::byte* const data = pages + page_bytes - detail::round_up(bytes, kAlignment);
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  std::byte* const storage = settings().counts_accesses ? new std::byte[bytes]() : data;
  allocations()[address] = {pages, page_bytes, address, bytes, storage};
  ASAN_POISON_MEMORY_REGION(pages, data - pages);
  ASAN_POISON_MEMORY_REGION(data + bytes, pages + page_bytes - (data + bytes));
  const Unlocked unlocked;
  if (bytes <= kMaxFilledBytes) std::fill_n(storage, bytes, std::byte{0xFF});
  return data;
}

void clear(void* address, std::size_t bytes) {
  const Unlocked unlocked;
  if (bytes <= kMaxFilledBytes) std::fill_n(find(address, bytes), bytes, std::byte{0});
}

void release(void* address) {
  const Allocation allocation = allocations().at(reinterpret_cast<std::uintptr_t>(address));
  allocations().erase(allocation.address);
  last_found = {};
  if (allocation.is_hidden()) delete[] allocation.storage;
  // Only the first and the last page hold poison.
  ASAN_UNPOISON_MEMORY_REGION(allocation.pages, guard_bytes());
  ASAN_UNPOISON_MEMORY_REGION(allocation.pages + allocation.page_bytes - guard_bytes(),
                              guard_bytes());
  munmap(allocation.pages - guard_bytes(), allocation.page_bytes + 2 * guard_bytes());
}

std::byte* find(const void* address, std::size_t bytes) {
  const auto wanted = reinterpret_cast<std::uintptr_t>(address);
  if (wanted - last_found.address >= last_found.bytes) {
    const auto after = allocations().upper_bound(wanted);
    if (after == allocations().begin()) return nullptr;
    last_found = std::prev(after)->second;
  }
  const std::uintptr_t offset = wanted - last_found.address;
  return offset + bytes <= last_found.bytes ? last_found.storage + offset : nullptr;
}

Unlocked::Unlocked() {
  protect_all(PROT_READ | PROT_WRITE);
}

Unlocked::~Unlocked() {
  protect_all(PROT_NONE);
}

}  // namespace latentkv::emulator::memory
