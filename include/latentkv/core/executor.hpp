// The hook through which a CPU back end runs on the engine's threads.
#pragma once

namespace latentkv {

inline constexpr int kMaxWorkers = 1024;

/// A fork-join thread pool that the engine owns. The default runs everything on the calling thread.
struct Executor {
  using Task = void (*)(const void* context, int worker);

  /// The number of parts that work is split into.
  int workers = 1;
  /// Calls task(context, w) once for each w in [0, count) and returns when all have finished.
  /// `count` is always `workers`. Tasks never wait for each other, so they may also run one after
  /// another.
  void (*run)(void* pool, int count, Task task, const void* context) = nullptr;
  /// Passed to `run`. Must outlive the back end and everything made from it.
  void* pool = nullptr;
};

namespace detail {

/// Calls `function(w)` for each w in [0, count), where count <= executor.workers.
template <class Function>
void for_each_worker(const Executor& executor, int count, const Function& function) {
  if (executor.run == nullptr || count <= 1) {
    for (int worker = 0; worker < count; ++worker) {
      function(worker);
    }
    return;
  }
  // All workers are started even if some have nothing to do: OpenMP destroys and creates threads
  // whenever the thread count of a parallel region changes.
  const auto guarded = [&](int worker) {
    if (worker < count) function(worker);
  };
  const Executor::Task task = [](const void* context, int worker) {
    (*static_cast<decltype(&guarded)>(context))(worker);
  };
  executor.run(executor.pool, executor.workers, task, &guarded);
}

}  // namespace detail
}  // namespace latentkv
