// The back end for NVIDIA GPUs. Link latentkv::cuda. This header needs nothing of CUDA's.
#pragma once

#include "latentkv/attention/backend.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/export.hpp"

namespace latentkv {

/// `device` is CUDA's own number. No driver, no device or too old a chip is `unsupported`. A
/// Stream's handle is a cudaStream_t of that device. Calls leave the thread's current device as it
/// was. So make `device` current on each thread that calls: going back to device 0, where a thread
/// starts, gives the process a context there.
LATENTKV_EXPORT Result<BackendPtr> cuda_backend(int device = 0);

}  // namespace latentkv
