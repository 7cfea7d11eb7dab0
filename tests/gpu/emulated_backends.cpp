// Replaces src/program/gpus.cpp and src/cli/graph_runners.cpp in test builds of the programs.
// "cuda" is the emulator with NVIDIA's lane layout. "hip" has CDNA's, or that of the chip which
// EMULATE_AMD_CHIP names.
#include <cstdlib>

#include "cli/graph_runners.hpp"
#include "cuda/instruction_sets.hpp"
#include "emulator/graph_runner.hpp"
#include "hip/chips.hpp"
#include "program/gpus.hpp"

namespace latentkv::cli {

Result<std::vector<std::string>> gpu_instruction_sets(const std::string& name) {
  if (name != "cuda") return std::vector<std::string>();
  return detail::gpu::instruction_sets_of(emulator::small_chip(emulator::Arch::nvidia),
                                          /*has_sm90=*/true);
}

Result<BackendPtr> make_gpu_backend(const std::string& name, const std::string& instruction_set) {
  using emulator::Arch;
  if (name == "cuda") {
    LATENTKV_ASSIGN(const emulator::DeviceProperties chip,
                    detail::gpu::choose_instruction_set(emulator::small_chip(Arch::nvidia),
                                                        /*has_sm90=*/true, instruction_set));
    return emulator::open_backend(Arch::nvidia, chip);
  }
  const char* const chip = std::getenv("EMULATE_AMD_CHIP");
  return emulator::open_backend(chip == nullptr ? Arch::cdna : detail::gpu::arch_of(chip));
}

Result<GraphRunnerPtr> make_graph_runner(const std::string& /*backend*/) {
  return GraphRunnerPtr(std::make_shared<emulator::GraphRunner>());
}

}  // namespace latentkv::cli
