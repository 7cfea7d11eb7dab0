// A back end on the emulator, for a test.
#pragma once

#include "emulator/emulator.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {

using emulator::Arch;

inline BackendPtr emulated(Arch arch = Arch::nvidia) {
  return must(emulator::open_backend(arch));
}

}  // namespace latentkv::testing
