#include "latentkv/cpu.hpp"

latentkv::Result<latentkv::BackendPtr> backend_under_test() {
  return latentkv::cpu_backend({.instruction_set = "neon"});
}
