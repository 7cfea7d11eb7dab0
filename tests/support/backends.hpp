// The CPU and reference back ends that tests loop over.
#pragma once

#include <string>
#include <vector>

#include "latentkv/cpu.hpp"
#include "latentkv/kernels/reference.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {

/// Returns one back end for each instruction set that this CPU supports.
inline std::vector<BackendPtr> cpu_backends() {
  std::vector<BackendPtr> backends;
  for (const std::string& name : cpu_instruction_sets()) {
    backends.push_back(must(cpu_backend({.instruction_set = name})));
  }
  return backends;
}

inline std::vector<BackendPtr> all_backends() {
  std::vector<BackendPtr> backends = cpu_backends();
  backends.push_back(reference_backend());
  return backends;
}

}  // namespace latentkv::testing
