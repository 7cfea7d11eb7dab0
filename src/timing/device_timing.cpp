#include "timing/device_timing.hpp"

#include <algorithm>
#include <cstddef>
#include <vector>

namespace latentkv::benchmark {
namespace {

/// Far more than any L2 cache holds.
constexpr std::size_t kCopyBytes = std::size_t{512} << 20;
/// A round is long enough to amortise the stream synchronisation at its end.
constexpr double kRoundSeconds = 0.01;
constexpr int kMinRounds = 3;

/// Times `run` in rounds of several runs each.
template <class Run>
struct RoundTimer {
  Run run;
  int runs = 1;  ///< Runs in the next round.
  int total_runs = 0;
  std::vector<double> seconds_per_run{};

  Status time_round() {
    constexpr double kMaxRuns = 1000;
    const double start = now();
    LATENTKV_TRY(run(runs));
    seconds_per_run.push_back((now() - start) / runs);
    total_runs += runs;
    runs = static_cast<int>(std::clamp(kRoundSeconds / seconds_per_run.back(), 1.0, kMaxRuns));
    return {};
  }
};

}  // namespace

Result<DeviceTiming> time_on_device(TimedAttention& attention, const Backend& backend,
                                    conformance::GraphRunner& graph_runner, double seconds) {
  LATENTKV_ASSIGN(const Buffer source, backend.allocate(kCopyBytes));
  LATENTKV_ASSIGN(const Buffer target, backend.allocate(kCopyBytes));
  LATENTKV_TRY(graph_runner.capture([&](Stream stream) { return attention.run(stream); }));
  const auto replay = [&](int runs) { return graph_runner.replay(runs); };
  const auto copy = [&](int runs) { return graph_runner.copy(source, target, runs); };
  RoundTimer<decltype(replay)> calls{replay};
  RoundTimer<decltype(copy)> copies{copy};
  for (const double end = now() + seconds;
       now() < end || calls.seconds_per_run.size() < kMinRounds;) {
    LATENTKV_TRY(calls.time_round());
    LATENTKV_TRY(copies.time_round());
  }
  return DeviceTiming{median(calls.seconds_per_run),
                      2.0 * kCopyBytes / median(copies.seconds_per_run), calls.total_runs};
}

}  // namespace latentkv::benchmark
