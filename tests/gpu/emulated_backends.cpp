// Replaces src/program/gpus.cpp and src/cli/graph_runners.cpp in test builds of the programs.
// "cuda" is the emulator with NVIDIA's lane layout. "hip" has CDNA's, or RDNA3's if EMULATE_RDNA3
// is set.
#include <cstdlib>

#include "cli/graph_runners.hpp"
#include "emulator/graph_runner.hpp"
#include "program/gpus.hpp"

namespace latentkv::cli {

Result<BackendPtr> make_gpu_backend(const std::string& name) {
  using emulator::Family;
  if (name == "cuda") return emulator::open_backend(Family::nvidia);
  const bool is_rdna3 = std::getenv("EMULATE_RDNA3") != nullptr;
  return emulator::open_backend(is_rdna3 ? Family::rdna3 : Family::cdna);
}

Result<GraphRunnerPtr> make_graph_runner(const std::string& /*backend*/) {
  return GraphRunnerPtr(std::make_shared<emulator::GraphRunner>());
}

}  // namespace latentkv::cli
