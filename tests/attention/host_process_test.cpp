// The CPU back end must not hang, end or overwrite the process that embeds it.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>

#include "conformance/suite.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {
namespace {

using conformance::Problem;

std::unique_ptr<Problem> decode(int heads) {
  return must(Problem::create(
      {.shape = must(AttentionShape::absorbed(heads, 96, 32, 0.1)), .sequences = {{1, 6000, 0}}}));
}

/// Whether `body` returns true in a child of fork(), which is given a minute.
template <class Body>
bool holds_in_child(const Body& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST_CASE("regression: a child of fork() attends on its parent's back end") {
  const Result<BackendPtr> backend = cpu_backend({.threads = 2});
  if (!backend.ok()) return check_error(backend, {"no OpenMP"});
  const std::unique_ptr<Problem> problem = decode(16);
  const std::vector<float> expected = must(problem->run(*backend)).output;
  CHECK(holds_in_child([&] {
    const Result<conformance::Outcome> found = problem->run(*backend);
    return found.ok() && found->output == expected;
  }));
  CHECK(must(problem->run(*backend)).output == expected);
}

// A sanitizer cannot run under a limit on address space, and QEMU does not apply one.
#if !defined(LATENTKV_SANITIZED) && defined(__x86_64__)
TEST_CASE("regression: threads that cannot start are an error") {
  CHECK(holds_in_child([] {
    constexpr rlim_t kSpareBytes = 64 << 20;
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlim_t bytes = pages * getpagesize() + kSpareBytes;
    const rlimit limit{bytes, bytes};
    if (setrlimit(RLIMIT_AS, &limit) != 0) return false;
    const Result<BackendPtr> backend = cpu_backend({.threads = 256});
    return backend.status().message().starts_with("threads is 256");
  }));
}
#endif

TEST_CASE("regression: a plan refuses the schedule of a destroyed plan at the same address") {
  const BackendPtr backend = must(cpu_backend({.threads = 1}));
  std::vector<std::byte> workspace(std::size_t{16} << 20);
  const std::unique_ptr<Problem> wide = decode(300);
  const std::unique_ptr<Problem> narrow = decode(16);
  const auto attend = [&](Problem& problem, AttentionArgs args) {
    const Result<Plan> plan = Plan::create(backend, problem.spec().shape, problem.plan_options());
    return plan->attend(problem.cache(), args, workspace);
  };
  AttentionArgs reusing = narrow->prepare();
  reusing.reuse_schedule = true;
  const Status first = attend(*wide, wide->prepare());
  const Status second = attend(*narrow, reusing);
  must(first);
  check_error(second, {"reuse_schedule"});
}

}  // namespace
}  // namespace latentkv::testing
