// Opens a GPU back end by name.
#pragma once

#include <string>
#include <vector>

#include "latentkv/attention/backend.hpp"

namespace latentkv::cli {

/// `name` is cuda or hip. Uses device 0, which CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES selects.
/// `instruction_set` is one of `gpu_instruction_sets(name)`, or empty for the default.
Result<BackendPtr> make_gpu_backend(const std::string& name,
                                    const std::string& instruction_set = "");

/// Empty for a back end that offers no choice.
Result<std::vector<std::string>> gpu_instruction_sets(const std::string& name);

}  // namespace latentkv::cli
