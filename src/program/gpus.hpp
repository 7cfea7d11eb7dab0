// The GPUs that the programs can use. `name` is cuda or hip, and the device is the runtime's first:
// CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES choose another.
#pragma once

#include <memory>
#include <string>

#include "conformance/recorder.hpp"

namespace latentkv::cli {

using conformance::RecorderPtr;

Result<BackendPtr> make_gpu_backend(const std::string& name);
Result<RecorderPtr> make_recorder(const std::string& name);

}  // namespace latentkv::cli
