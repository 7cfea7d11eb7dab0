// Remembers addresses that the runtime has reported as device memory, so that a steady decode step
// need not ask again.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace latentkv::detail::gpu {

/// A set-associative cache of exact addresses. It never locks or allocates, and any thread may call
/// any function. A race can only lose an entry, which costs one more lookup.
class AddressCache {
 public:
  /// `address` must not be null, which marks a free entry.
  bool contains(const void* address) const {
    for (const Entry& entry : sets_[set_of(address)]) {
      if (entry.load(std::memory_order_relaxed) == address) return true;
    }
    return false;
  }

  void insert(const void* address) {
    Set& set = sets_[set_of(address)];
    for (Entry& entry : set) {
      if (entry.load(std::memory_order_relaxed) != nullptr) continue;
      return entry.store(address, std::memory_order_relaxed);
    }
    // The victim rotates, so that two addresses in use do not keep evicting each other.
    const std::size_t victim = evictions_.fetch_add(1, std::memory_order_relaxed) % kWays;
    set[victim].store(address, std::memory_order_relaxed);
  }

  /// Removes the addresses within an allocation.
  void erase(const void* first, std::size_t bytes) {
    for (Set& set : sets_) {
      for (Entry& entry : set) {
        const std::uintptr_t offset =
            bits_of(entry.load(std::memory_order_relaxed)) - bits_of(first);
        if (offset <= bytes) entry.store(nullptr, std::memory_order_relaxed);
      }
    }
  }

 private:
  /// A layer names about 20 addresses of its own, so 16384 entries hold several whole models.
  static constexpr int kSetBits = 11;
  static constexpr std::size_t kWays = 8;  ///< A set is one cache line.

  using Entry = std::atomic<const void*>;
  using Set = std::array<Entry, kWays>;

  static std::uintptr_t bits_of(const void* address) {
    return reinterpret_cast<std::uintptr_t>(address);
  }

  /// Fibonacci hashing, because the low bits of aligned addresses are all equal.
  static std::size_t set_of(const void* address) {
    constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    return (bits_of(address) * kGoldenRatio) >> (64 - kSetBits);
  }

  alignas(sizeof(Set)) std::array<Set, std::size_t{1} << kSetBits> sets_{};
  std::atomic<std::size_t> evictions_ = 0;
};

}  // namespace latentkv::detail::gpu
