// Opens a GPU back end by name.
#pragma once

#include <string>

#include "latentkv/attention/backend.hpp"

namespace latentkv::cli {

/// `name` is cuda or hip. Uses device 0, which CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES selects.
Result<BackendPtr> make_gpu_backend(const std::string& name);

}  // namespace latentkv::cli
