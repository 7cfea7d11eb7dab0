#include <cstdio>
#include <string>

#include "conformance/suite.hpp"

/// Defined by the other source file of each program.
latentkv::Result<latentkv::BackendPtr> backend_under_test();

namespace {

latentkv::Status run() {
  constexpr int kCases = 160;
  LATENTKV_ASSIGN(const latentkv::BackendPtr backend, backend_under_test());
  LATENTKV_ASSIGN(const auto worst, latentkv::conformance::run_suite(0, kCases, {&backend, 1}));
  std::printf("%s: %d cases; largest errors: exact %.2g, fast %.2g\n",
              std::string(backend->name()).c_str(), kCases, worst[0].exact.output,
              worst[0].fast.output);
  return {};
}

}  // namespace

int main() {
  const latentkv::Status status = run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.message().c_str());
  return status.ok() ? 0 : 1;
}
