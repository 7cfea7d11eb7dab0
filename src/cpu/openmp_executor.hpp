// An Executor on OpenMP that survives fork(), and reports threads that cannot start.
#pragma once

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

#include "latentkv/attention/backend.hpp"
#include "latentkv/core/executor.hpp"

namespace latentkv::detail {

/// GCC's runtime ends the process if it cannot start a thread, so as many are started here first.
inline Status check_threads_can_start(int threads) {
  std::vector<pthread_t> started;
  started.reserve(threads);
  std::mutex gate;
  const auto wait_at_gate = [](void* mutex) -> void* {
    const std::lock_guard passing(*static_cast<std::mutex*>(mutex));
    return nullptr;
  };
  int error = 0;
  gate.lock();
  while (error == 0 && std::ssize(started) + 1 < threads) {
    pthread_t thread{};
    error = pthread_create(&thread, nullptr, wait_at_gate, &gate);
    if (error == 0) started.push_back(thread);
  }
  gate.unlock();
  for (const pthread_t thread : started) {
    pthread_join(thread, nullptr);
  }
  if (error == 0) return {};
  return {StatusCode::out_of_memory,
          concat("threads is ", threads, ", but the process could start only ", started.size() + 1,
                 ": ", std::strerror(error))};
}

/// The size of the OpenMP team that the calling thread is known to have.
inline thread_local int team_size = 1;

/// Each calling thread has its own team. One whose team cannot start does all the work itself.
inline void run_on_openmp(void* /*pool*/, int count, Executor::Task task, const void* context) {
  if (count != team_size) {
    const int wanted = std::min(count, omp_get_thread_limit());
    team_size = count < team_size || check_threads_can_start(wanted).ok() ? count : 1;
  }
  // A loop rather than one task a thread, as OpenMP may grant fewer threads than asked for.
#pragma omp parallel for num_threads(team_size) schedule(static, 1)
  for (int worker = 0; worker < count; ++worker) {
    task(context, worker);
  }
}

/// A child of fork() has none of its parent's threads, and GCC's runtime would wait for them for
/// ever. So the forking thread ends its team first, and both processes start new ones when needed.
inline Status end_team_before_forks() {
  const auto end_team = [] {
    omp_pause_resource_all(omp_pause_soft);
    team_size = 1;
  };
  static const int error = pthread_atfork(end_team, nullptr, nullptr);
  if (error == 0) return {};
  return {StatusCode::out_of_memory, concat("pthread_atfork failed: ", std::strerror(error))};
}

/// `threads` 0 takes OpenMP's default.
inline Result<Executor> openmp_executor(int threads) {
  const int workers = std::min(threads > 0 ? threads : omp_get_max_threads(), kMaxWorkers);
  const Executor executor{.workers = workers, .run = run_on_openmp};
  if (workers == 1) return executor;
  LATENTKV_TRY(check_threads_can_start(std::min(workers, omp_get_thread_limit())));
  team_size = workers;
  // Starts the team now, so that the first call does not have to.
  for_each_worker(executor, workers, [](int /*worker*/) {});
  LATENTKV_TRY(end_team_before_forks());
  return executor;
}

}  // namespace latentkv::detail
