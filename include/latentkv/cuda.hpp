// The back end for NVIDIA GPUs. Link latentkv::cuda. This header includes no CUDA header.
#pragma once

#include "latentkv/attention/backend.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/export.hpp"

namespace latentkv {

/// `device` is the CUDA device ordinal. No driver, no device or too old a chip is `unsupported`. A
/// Stream's handle is a cudaStream_t of that device. Calls leave the thread's current device as it
/// was. Make `device` current on each calling thread: a thread starts on device 0, and restoring
/// that device creates a CUDA context on it.
LATENTKV_EXPORT Result<BackendPtr> cuda_backend(int device = 0);

}  // namespace latentkv
