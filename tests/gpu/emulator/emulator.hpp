// A GPU on the CPU, for tests: it runs the shipped kernels, with their own launch geometry, a fiber
// for each thread. There is one, and it is not thread-safe.
//
// It is as hostile as the hardware may be. Warps run from barrier to barrier in shuffled order, and
// so do the lanes of a warp between the instructions that they share. An asynchronous copy spoils
// its target when it starts and lands only when it is waited for. Shared memory starts as NaN. The
// host cannot touch device memory.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "gpu/device.hpp"
#include "latentkv/attention/backend.hpp"

namespace latentkv::emulator {

using detail::gpu::Chip;
using detail::gpu::Family;

inline constexpr std::array kFamilies = {Family::nvidia, Family::cdna, Family::rdna3};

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
  std::optional<Site> removed;                       ///< A barrier or a wait that does nothing.
  std::optional<std::pair<int, int>> swapped_lanes;  ///< In the results of matrix products.
  int failing_call = -1;                             ///< A value of `Counts::runtime_calls`.
};

struct Counts {
  int runtime_calls = 0;
  int allocations = 0;
  int waits = 0;  ///< Of the host, for a stream.
  int launches = 0;
  std::int64_t matrix_instructions = 0;
  std::set<Site> barriers;
  std::set<Site> copy_waits;

  // Under `counts_accesses`:
  std::int64_t global_bytes = 0;  ///< The 32-byte sectors that each instruction of a warp touches.
  std::int64_t shared_instructions = 0;
  std::int64_t bank_conflicts = 0;  ///< Extra passes over NVIDIA's 32 banks, in any kernel.
};

Settings& settings();
Counts& counts();

/// Default settings and fresh counts while it lives.
class Experiment {
 public:
  explicit Experiment(const Settings& chosen = {}) {
    settings() = chosen;
    counts() = {};
  }
  Experiment(const Experiment&) = delete;
  Experiment& operator=(const Experiment&) = delete;
  ~Experiment() { settings() = {}; }
};

/// A chip of the family with few multiprocessors, which still splits a short sequence.
Chip small_chip(Family family);

/// The shipped back end, named such as "emulated-gfx90a".
Result<BackendPtr> open_backend(Family family, const Chip& chip, int device = 0);
inline Result<BackendPtr> open_backend(Family family) {
  return open_backend(family, small_chip(family));
}

}  // namespace latentkv::emulator
