// Times PagedCache::begin_step for a decode step of many long sequences.
#include <cstdio>
#include <vector>

#include "latentkv/attention/paged_cache.hpp"
#include "latentkv/cpu.hpp"
#include "timing/timed_attention.hpp"

namespace latentkv::benchmark {
namespace {

constexpr int kSequences = 256;
constexpr int kContext = 32'768;
constexpr int kSteps = 1'024;

Status time_steps(const BackendPtr& backend, int page_size) {
  // No row is touched, so the narrowest will do.
  LATENTKV_ASSIGN(const AttentionShape shape, AttentionShape::absorbed(1, 1, 0, 1));
  LATENTKV_ASSIGN(PagedCache cache, PagedCache::create(backend, shape, 1,
                                                       {.page_size = page_size,
                                                        .max_tokens = std::int64_t{kSequences} *
                                                                      (kContext + 2 * kSteps)}));
  std::vector<SequenceId> ids;
  for (int sequence = 0; sequence < kSequences; ++sequence) {
    // Different lengths, so that every step takes some new pages.
    const int tokens = kContext + sequence;
    ids.push_back(cache.add_sequence());
    LATENTKV_TRY(cache.begin_step({&ids.back(), 1}, {&tokens, 1}).status());
  }
  const std::vector<int> ones(kSequences, 1);
  std::vector<double> seconds;
  double total = 0;
  for (int step = 0; step < kSteps; ++step) {
    const double start = now();
    LATENTKV_TRY(cache.begin_step(ids, ones).status());
    seconds.push_back(now() - start);
    total += seconds.back();
  }
  std::printf("page size %2d: median %.4f ms, mean %.4f ms\n", page_size, median(seconds) * 1e3,
              total / kSteps * 1e3);
  return {};
}

Status run() {
  LATENTKV_ASSIGN(const BackendPtr backend, cpu_backend({.threads = 1}));
  for (const int page_size : {1, 16, 64}) {
    LATENTKV_TRY(time_steps(backend, page_size));
  }
  return {};
}

}  // namespace
}  // namespace latentkv::benchmark

int main() {
  const latentkv::Status status = latentkv::benchmark::run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.message().c_str());
  return status.ok() ? 0 : 1;
}
