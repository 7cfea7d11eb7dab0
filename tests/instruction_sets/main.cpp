#include <cstdio>
#include <string>

#include "conformance/suite.hpp"

/// Defined by the other source file of each program.
latentkv::Result<latentkv::BackendPtr> backend_under_test();

namespace {

latentkv::Status run() {
  constexpr int kCases = 160;
  LATENTKV_ASSIGN(const latentkv::BackendPtr backend, backend_under_test());
  LATENTKV_ASSIGN(const auto max_errors,
                  latentkv::conformance::run_suite(0, kCases, {&backend, 1}));
  // Drawn cases seldom fit the GQA mainloop. The tokens make 1, 2, 4 and 8 rows.
  LATENTKV_ASSIGN(const auto gqa, latentkv::AttentionShape::grouped(3, 3, 128, 128, 0.09));
  LATENTKV_TRY(latentkv::conformance::check_attention(
                   {.shape = gqa, .sequences = {{1, 50, 0}, {2, 30, 1}, {4, 30, 2}, {8, 30, 3}}},
                   {&backend, 1})
                   .status());
  std::printf("%s: %d cases; largest errors:", std::string(backend->name()).c_str(), kCases);
  for (const auto& [mode, errors] : max_errors[0]) {
    std::printf(" %s %.2g", std::string(mode).c_str(), errors.output);
  }
  std::printf("\n");
  return {};
}

}  // namespace

int main() {
  const latentkv::Status status = run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.message().c_str());
  return status.ok() ? 0 : 1;
}
