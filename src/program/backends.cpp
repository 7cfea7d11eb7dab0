#include "program/backends.hpp"

#include <algorithm>
#include <thread>
#include <vector>

#include "latentkv/cpu.hpp"
#include "latentkv/kernels/reference.hpp"
#include "program/gpus.hpp"

namespace latentkv::cli {
namespace {

/// Joins its threads even if starting one of them throws. libc++ 19 has no std::jthread.
struct JoinedThreads {
  std::vector<std::thread> threads;

  ~JoinedThreads() {
    for (std::thread& thread : threads) {
      thread.join();
    }
  }
};

/// Starts threads for each call. Used in builds without OpenMP, and by the reference back end,
/// which is so slow that the cost of starting them is negligible.
void run_on_new_threads(void* /*pool*/, int count, Executor::Task task, const void* context) {
  JoinedThreads workers;
  for (int worker = 1; worker < count; ++worker) {
    workers.threads.emplace_back(task, context, worker);
  }
  task(context, 0);
}

}  // namespace

Result<BackendPtr> make_backend(const std::string& name, int threads) {
  if (name == "cpu") {
    Result<BackendPtr> on_openmp = cpu_backend({.threads = threads});
    if (on_openmp.status().code() != StatusCode::unsupported || threads <= 1) return on_openmp;
    return cpu_backend({.executor = {.workers = threads, .run = run_on_new_threads}});
  }
  if (name == "reference") {
    const int cores = static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
    return reference_backend({.workers = threads > 0 ? threads : cores, .run = run_on_new_threads});
  }
  return make_gpu_backend(name);
}

void BackendOptions::declare_backend(Command& command) {
  command.add_choice("--backend", backend, {"reference", "cpu", "cuda", "hip"}, "Where to compute");
}

void BackendOptions::declare(Command& command) {
  declare_backend(command);
  command.add_int("--threads", threads, 1, kMaxWorkers, "CPU threads (default: all)");
  command.add_cache_format("--cache", cache, "Format of the KV cache");
  command.add_choice("--precision", precision_name, {"exact", "fast"},
                     "Arithmetic of attention (default: fast, but exact on an f32 cache)");
}

Precision BackendOptions::precision() const {
  if (precision_name.empty()) return default_precision(cache);
  return precision_name == "exact" ? Precision::exact : Precision::fast;
}

}  // namespace latentkv::cli
