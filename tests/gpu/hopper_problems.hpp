// What the tests of Hopper's kernels share.
#pragma once

#include "conformance/random.hpp"
#include "gpu/problems.hpp"

namespace latentkv::testing {

/// An emulated H100 that uses wgmma.
inline BackendPtr hopper(int multiprocessors = 4) {
  emulator::DeviceProperties chip = emulator::small_chip(Arch::nvidia);
  chip.multiprocessors = multiprocessors;
  chip.uses_wgmma = true;
  return must(emulator::open_backend(Arch::nvidia, chip));
}

inline AttentionShape expanded_heads(int heads) {
  return must(AttentionShape::expanded(heads, 128, 64, 128, 0.07));
}

/// Since the counts were last reset.
inline bool ran_wgmma() {
  return !emulator::counts().hopper_sites.empty();
}

/// Also fails if the call fell back to the MMA kernel.
inline void check_with_wgmma(const BackendPtr& backend, const ProblemSpec& spec) {
  const emulator::ScopedSettings scoped;
  INFO(spec.text());
  must(check_on(backend, spec));
  CHECK(ran_wgmma());
}

}  // namespace latentkv::testing
