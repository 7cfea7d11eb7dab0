// Replaces src/program/gpus.cpp and src/cli/recorders.cpp in test builds of the programs. "cuda" is
// the emulator with NVIDIA's lane layout. "hip" has CDNA's, or RDNA3's if EMULATE_RDNA3 is set.
#include <cstdlib>

#include "cli/recorders.hpp"
#include "emulator/recorder.hpp"
#include "program/gpus.hpp"

namespace latentkv::cli {

Result<BackendPtr> make_gpu_backend(const std::string& name) {
  using emulator::Family;
  if (name == "cuda") return emulator::open_backend(Family::nvidia);
  const bool is_rdna3 = std::getenv("EMULATE_RDNA3") != nullptr;
  return emulator::open_backend(is_rdna3 ? Family::rdna3 : Family::cdna);
}

Result<RecorderPtr> make_recorder(const std::string& /*backend*/) {
  return RecorderPtr(std::make_shared<emulator::Recorder>());
}

}  // namespace latentkv::cli
