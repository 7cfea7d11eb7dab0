// A GPU on the CPU, for tests: it runs the shipped kernels, with their own launch geometry, a fiber
// for each thread. Its state is global, and it is not thread-safe.
//
// It takes every liberty that the hardware may take. Warps run from barrier to barrier in shuffled
// order, and so do the lanes of a warp between the instructions that they share. An asynchronous
// copy poisons its target when it starts and lands only when it is waited for. Shared memory starts
// as NaN. The host cannot touch device memory.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "gpu/device.hpp"
#include "latentkv/attention/backend.hpp"

namespace latentkv::emulator {

using detail::gpu::Arch;
using detail::gpu::DeviceProperties;

/// The architectures with matrix instructions.
inline constexpr std::array kArchs = {Arch::nvidia, Arch::cdna, Arch::rdna3, Arch::rdna4};

/// A line of a kernel's source.
struct Site {
  const char* file = "";
  int line = 0;

  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }

  std::string text() const;
  bool operator==(const Site& other) const {
    return line == other.line && (file == other.file || std::string_view(file) == other.file);
  }
  bool operator<(const Site& other) const {
    return std::tuple(line, std::string_view(file)) <
           std::tuple(other.line, std::string_view(other.file));
  }
};

struct Settings {
  int devices = 1;
  /// Counts traffic and bank conflicts. Memory allocated meanwhile can be reached through the
  /// primitives alone, so that no access escapes the count.
  bool counts_accesses = false;

  // Faults, to show that the checks can fail.
  std::optional<Site> removed;  ///< A barrier, wait or fence that does nothing.
  std::optional<std::pair<int, int>> swapped_lanes;  ///< Two lanes swap their MMA results.
  int failing_call = -1;                             ///< The index of the runtime call that fails.
};

struct Counts {
  int runtime_calls = 0;
  int allocations = 0;
  int waits = 0;  ///< Stream synchronisations.
  int launches = 0;
  std::map<std::string_view, int> kernels;  ///< The launches, by the kernel's mangled type name.
  std::int64_t matrix_instructions = 0;
  std::set<Site> barriers;
  std::set<Site> copy_waits;
  /// Each site of an EmulatedHopper that `Settings::removed` can remove, with its primitive's name.
  std::map<Site, std::string_view> hopper_sites;

  // Under `counts_accesses`:
  std::int64_t global_bytes = 0;  ///< The 32-byte sectors that each instruction of a warp touches.
  std::int64_t shared_instructions = 0;
  std::int64_t bank_conflicts = 0;  ///< Extra passes over NVIDIA's 32 banks, in any kernel.
};

Settings& settings();
Counts& counts();

/// Default settings and fresh counts while it lives.
class ScopedSettings {
 public:
  explicit ScopedSettings(const Settings& chosen = {}) {
    settings() = chosen;
    counts() = {};
  }
  ScopedSettings(const ScopedSettings&) = delete;
  ScopedSettings& operator=(const ScopedSettings&) = delete;
  ~ScopedSettings() { settings() = {}; }
};

/// A chip of the architecture with few multiprocessors, which still splits a short sequence.
DeviceProperties small_chip(Arch arch);

/// The shipped back end, named such as "emulated-gfx90a".
Result<BackendPtr> open_backend(Arch arch, const DeviceProperties& chip, int device = 0);
inline Result<BackendPtr> open_backend(Arch arch) {
  return open_backend(arch, small_chip(arch));
}

}  // namespace latentkv::emulator
