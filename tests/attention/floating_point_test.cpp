// Tiny probabilities, and the caller's floating-point flags and modes.
#include <algorithm>
#include <cfenv>
#include <cstddef>
#include <limits>
#include <vector>

#include "conformance/problem.hpp"
#include "conformance/relative_error.hpp"
#include "hard_problem.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {
namespace {

using conformance::relative_error;

/// Key 0 leads every other key by about `lead`.
HardProblem sink_problem(float lead) {
  HardProblem problem = deepseek_problem(1, 300, 3);
  const std::ptrdiff_t column = problem.width - 1;
  problem.scale_column(column, 0, 0);
  problem.keys[column] = 24;
  for (int row = 0; row < problem.rows(); ++row) {
    problem.queries[row * problem.width + column] = lead;
  }
  return problem;
}

TEST_CASE("both precisions keep their bounds beside a sink of any lead") {
  for (const float lead : {20.0F, 60.0F, 66.0F, 90.0F, 110.0F}) {
    const HardProblem problem = sink_problem(lead);
    const std::vector<float> expected = problem.attend(reference_backend(), Precision::exact);
    for (const BackendPtr& backend : cpu_backends()) {
      INFO(backend->name() << ", lead " << lead);
      CHECK(relative_error(problem.attend(backend, Precision::exact), expected) <= 1e-5);
      CHECK(relative_error(problem.attend(backend, Precision::fast), expected) <= 2e-3);
    }
  }
}

TEST_CASE("exact computes no subnormal number beside a sink") {
  const HardProblem problem = sink_problem(90);
  for (const BackendPtr& backend : cpu_backends()) {
    INFO(backend->name());
    std::feclearexcept(FE_UNDERFLOW);
    problem.attend(backend, Precision::exact);
    CHECK(std::fetestexcept(FE_UNDERFLOW) == 0);
  }
}

#ifdef __x86_64__  // Other CPUs have no FlushToZero.
TEST_CASE("fast's bound on skipped keys raises no underflow flag where their values are zero") {
  HardProblem problem = sink_problem(60);
  for (int key = 100; key < 200; ++key) {
    std::ranges::fill(problem.value(key), 0.0F);
  }
  for (const BackendPtr& backend : cpu_backends()) {
    INFO(backend->name());
    std::feclearexcept(FE_UNDERFLOW);
    problem.attend(backend, Precision::fast);
    CHECK(std::fetestexcept(FE_UNDERFLOW) == 0);
  }
}
#endif

TEST_CASE("ordinary GQA decode raises no floating-point exception that a caller might trap") {
  const auto problem = must(conformance::Problem::create(
      {.shape = must(AttentionShape::grouped(32, 8, 128, 128, 0.09)), .sequences = {{1, 100}}}));
  for (const BackendPtr& backend : cpu_backends()) {
    INFO(backend->name());
    std::feclearexcept(FE_ALL_EXCEPT);
    must(problem->run(backend, 1));
    CHECK(std::fetestexcept(FE_OVERFLOW | FE_INVALID | FE_DIVBYZERO) == 0);
  }
}

TEST_CASE("attention leaves the thread's handling of subnormal numbers as it was") {
  const auto keeps_subnormals = [] {
    const volatile float min_normal = std::numeric_limits<float>::min();
    const volatile float half = min_normal / 2;
    return half != 0;
  };
  const bool before = keeps_subnormals();
  for (const BackendPtr& backend : cpu_backends()) {
    sink_problem(90).attend(backend, Precision::fast);
    CHECK(keeps_subnormals() == before);
  }
}

}  // namespace
}  // namespace latentkv::testing
