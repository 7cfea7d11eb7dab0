// The prebuilt CPU back end. Link latentkv::latentkv.
#pragma once

#include <string>
#include <vector>

#include "latentkv/attention/backend.hpp"
#include "latentkv/core/executor.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/export.hpp"

namespace latentkv {

struct CpuOptions {
  /// 0 means OpenMP's default, or one thread in a build without OpenMP.
  int threads = 0;
  /// The engine's own thread pool. If its `run` is set, it replaces OpenMP and `threads`.
  Executor executor;
  /// One of `cpu_instruction_sets()`. If empty, the environment variable LATENTKV_CPU_ISA decides;
  /// if that is unset too, the fastest is taken.
  std::string instruction_set;
};

/// The instruction sets that this build holds and this CPU runs, fastest first. The last is always
/// "portable".
LATENTKV_EXPORT std::vector<std::string> cpu_instruction_sets();

LATENTKV_EXPORT Result<BackendPtr> cpu_backend(const CpuOptions& options = {});

}  // namespace latentkv
