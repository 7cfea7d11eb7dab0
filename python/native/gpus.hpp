// The GPU back ends of this build. The tests link the emulator in place of gpus.cpp.
#pragma once

#include <string>
#include <vector>

#include "latentkv/attention/backend.hpp"

namespace latentkv::python {

std::vector<std::string> gpu_names();

/// `name` is cuda or hip.
Result<BackendPtr> open_gpu(const std::string& name, int device,
                            const std::string& instruction_set);

}  // namespace latentkv::python
