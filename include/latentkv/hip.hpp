// The back end for AMD GPUs. Link latentkv::hip. This header includes no HIP header.
#pragma once

#include "latentkv/attention/backend.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/export.hpp"

namespace latentkv {

/// `device` is the HIP device ordinal. No driver, no device or too old a chip is `unsupported`. A
/// Stream's handle is a hipStream_t of that device. Calls leave the thread's current device as it
/// was.
LATENTKV_EXPORT Result<BackendPtr> hip_backend(int device = 0);

}  // namespace latentkv
