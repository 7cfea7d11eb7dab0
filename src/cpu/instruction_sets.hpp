// The back end of each instruction set. Call one only on a CPU that has its instructions.
#pragma once

#include "latentkv/attention/backend.hpp"
#include "latentkv/core/executor.hpp"

namespace latentkv::detail {

BackendPtr make_portable_backend(const Executor& executor);
BackendPtr make_avx2_backend(const Executor& executor);
BackendPtr make_avx2f32_backend(const Executor& executor);
BackendPtr make_avx512_backend(const Executor& executor);
BackendPtr make_avx512vnni_backend(const Executor& executor);
BackendPtr make_amx_backend(const Executor& executor);
BackendPtr make_neon_backend(const Executor& executor);

/// Asks Linux to let this process use AMX's registers. It refuses while a thread has an alternate
/// signal stack that is too small for them.
bool request_amx_permission();

}  // namespace latentkv::detail
