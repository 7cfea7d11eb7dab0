// The back end for NVIDIA GPUs. Link latentkv::cuda. This header includes no CUDA header.
#pragma once

#include <string>
#include <vector>

#include "latentkv/attention/backend.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/export.hpp"

namespace latentkv {

struct CudaOptions {
  int device = 0;  ///< The CUDA device ordinal.
  /// One of `cuda_instruction_sets(device)`. If empty, the environment variable LATENTKV_CUDA_ISA
  /// decides; if that is unset too, the first is taken.
  std::string instruction_set;
};

/// The instruction sets that this build holds and this device runs, the default first: "mma" and,
/// on sm_90, "wgmma". Under "wgmma" a plan that Hopper's kernels do not support gets those of
/// "mma".
LATENTKV_EXPORT Result<std::vector<std::string>> cuda_instruction_sets(int device = 0);

/// No driver, no device or too old a chip is `unsupported`. A Stream's handle is a cudaStream_t of
/// that device. Calls leave the thread's current device as it was, and create a CUDA context on no
/// other device.
LATENTKV_EXPORT Result<BackendPtr> cuda_backend(const CudaOptions& options);
LATENTKV_EXPORT Result<BackendPtr> cuda_backend(int device = 0);

}  // namespace latentkv
