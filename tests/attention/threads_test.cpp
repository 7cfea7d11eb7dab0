#include <array>
#include <atomic>
#include <barrier>
#include <cmath>
#include <thread>
#include <vector>

#include "conformance/suite.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {
namespace {

using conformance::Problem;

/// A long sequence that has to be split, beside a prefill chunk and an empty one.
conformance::ProblemSpec mixed_batch(bool invariant) {
  return {.shape = must(AttentionShape::absorbed(12, 96, 32, 0.1)),
          .sequences = {{1, 6000, 0}, {20, 90, 1}, {1, 0, 2}},
          .precision = Precision::fast,
          .batch_invariant = invariant};
}

void check_against_reference(Problem& problem) {
  const conformance::Outcome found = must(problem.outcome());
  const conformance::Errors errors =
      conformance::compare(found, must(problem.run(reference_backend())));
  CHECK(errors.output <= conformance::error_bounds(Precision::fast, problem.spec().profile).output);
}

TEST_CASE("several engine thread pools share one plan and one cache, each with its own barrier") {
  constexpr int kPools = 3;
  constexpr int kWorkers = 4;
  const conformance::ProblemSpec spec = mixed_batch(GENERATE(false, true));
  struct Pool {
    std::unique_ptr<Problem> problem;
    AttentionArgs args;
    std::vector<std::byte> workspace;
    std::barrier<> barrier{kWorkers};
  };
  std::array<Pool, kPools> pools;
  for (Pool& pool : pools) {
    pool.problem = must(Problem::create(spec));
    pool.args = pool.problem->prepare();
  }
  const Problem& shared = *pools[0].problem;
  const Plan plan =
      must(Plan::create(must(cpu_backend()), spec.shape, shared.plan_options(kWorkers)));

  std::atomic<int> failures = 0;
  std::vector<std::jthread> threads;
  for (Pool& pool : pools) {
    pool.workspace.resize(plan.workspace_bytes());
    for (int worker = 0; worker < kWorkers; ++worker) {
      threads.emplace_back([&, worker] {
        for (int step = 0; step < 2 * plan.num_phases(); ++step) {
          const int phase = step % plan.num_phases();
          if (!plan.run_phase(phase, worker, kWorkers, shared.cache(), pool.args, pool.workspace)
                   .ok())
            ++failures;
          pool.barrier.arrive_and_wait();
        }
      });
    }
  }
  threads.clear();
  CHECK(failures == 0);
  for (Pool& pool : pools) {
    check_against_reference(*pool.problem);
  }
}

TEST_CASE("one long sequence is split across every worker") {
  constexpr int kWorkers = 5;
  conformance::ProblemSpec spec = mixed_batch(GENERATE(false, true));
  spec.sequences.resize(1);
  spec.precision = Precision::exact;  // `fast` would recompute a row that came out as NaN.
  const auto problem = must(Problem::create(spec));
  const Plan plan =
      must(Plan::create(must(cpu_backend()), spec.shape, problem->plan_options(kWorkers)));
  for (int absent = 0; absent <= kWorkers; ++absent) {
    std::vector<std::byte> workspace(plan.workspace_bytes(), std::byte{0xFF});  // NaN
    const AttentionArgs args = problem->prepare();
    for (int phase = 0; phase < plan.num_phases(); ++phase) {
      for (int worker = 0; worker < kWorkers; ++worker) {
        if (phase == 1 && worker == absent) continue;
        must(plan.run_phase(phase, worker, kWorkers, problem->cache(), args, workspace));
      }
    }
    CHECK(std::isnan(must(problem->outcome()).output[0]) == (absent < kWorkers));
  }
}

TEST_CASE("an engine's executor runs attention and the other operations") {
  int parallel_regions = 0;
  const auto run = [](void* pool, int count, Executor::Task task, const void* context) {
    ++*static_cast<int*>(pool);
    std::vector<std::jthread> threads(count);
    for (int worker = 0; worker < count; ++worker) {
      threads[worker] = std::jthread(task, context, worker);
    }
  };
  const BackendPtr backend =
      must(cpu_backend({.executor = {.workers = 5, .run = run, .pool = &parallel_regions}}));
  conformance::ProblemSpec spec = mixed_batch(false);
  spec.sequences.resize(1);
  const auto problem = must(Problem::create(spec));
  must(problem->run(backend));
  CHECK(parallel_regions == 2);  // One to attend, and one to merge the KV splits.
  check_against_reference(*problem);
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    must(conformance::check_operations(seed, backend));
  }
}

}  // namespace
}  // namespace latentkv::testing
