// What the tests of `fast`'s error bound share.
#pragma once

#include <string_view>
#include <vector>

#include "conformance/relative_error.hpp"
#include "hard_problem.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {

inline constexpr double kFastBound = 6e-3;

inline double error_of(const std::vector<float>& found, const std::vector<float>& expected) {
  return conformance::relative_error(found, expected);
}

inline bool is_amx(const BackendPtr& backend) {
  return backend->name() == "cpu-amx";
}

inline bool has_int16(const BackendPtr& backend) {
  const std::string_view name = backend->name();
  return name == "cpu-avx2" || name == "cpu-avx512vnni" || is_amx(backend);
}

inline void check_fast_bound(const HardProblem& problem, int workers = 1) {
  const std::vector<float> expected = problem.attend(reference_backend(), Precision::exact);
  for (const BackendPtr& backend : cpu_backends()) {
    INFO(backend->name());
    CHECK(error_of(problem.attend(backend, Precision::fast, workers), expected) <= kFastBound);
  }
}

}  // namespace latentkv::testing
