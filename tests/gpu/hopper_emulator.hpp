// What the tests of the emulator's Hopper primitives share.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "emulator/hopper.hpp"
#include "support/testing.hpp"

namespace latentkv::emulator::tiny_kernels {

using Gpu = EmulatedHopper;
using Kernel = std::function<void(int thread)>;

inline constexpr int kWarpgroup = 128;
/// With the 128-byte swizzle, K-major, at the start of shared memory.
inline constexpr std::uint64_t kFirstTile = 0x4000'0040'0001'0040;

template <class T>
T* shared(int offset = 0) {
  return reinterpret_cast<T*>(Gpu::shared_memory() + offset);
}

/// The fault, or an empty string.
inline std::string run(int threads, const Kernel& kernel, int blocks = 1) {
  constexpr int kSharedBytes = 40 << 10;
  return grid::run({[&] { kernel(Gpu::thread()); }, blocks, threads, Gpu::kLanes, kSharedBytes});
}

/// Each block takes another order of warps.
inline void check_passes(int threads, const Kernel& kernel) {
  const std::string fault = run(threads, kernel, /*blocks=*/8);
  INFO(fault);
  CHECK(fault.empty());
}

/// The fault must show in every order of warps.
inline void check_fault(int threads, std::string_view words, const Kernel& kernel) {
  for (int attempt = 0; attempt < 3; ++attempt) {
    const std::string fault = run(threads, kernel);
    INFO("expected: " << words << "\nfault: " << fault);
    CHECK(fault.find(words) != std::string::npos);
  }
}

}  // namespace latentkv::emulator::tiny_kernels
