#include "timing/device_timing.hpp"

#include <algorithm>
#include <cstddef>
#include <vector>

namespace latentkv::benchmark {
namespace {

/// Far more than any L2 cache holds.
constexpr std::size_t kCopyBytes = std::size_t{512} << 20;
/// Long enough to hide the host's wait at its end.
constexpr double kRoundSeconds = 0.01;
constexpr int kFewestRounds = 3;

/// Work that is timed in rounds of several runs.
template <class Run>
struct Rounds {
  Run run;
  int runs = 1;  ///< In the next round.
  int total_runs = 0;
  std::vector<double> seconds_each{};

  Status time_one() {
    constexpr double kMostRuns = 1000;
    const double start = now();
    LATENTKV_TRY(run(runs));
    seconds_each.push_back((now() - start) / runs);
    total_runs += runs;
    runs = static_cast<int>(std::clamp(kRoundSeconds / seconds_each.back(), 1.0, kMostRuns));
    return {};
  }
};

}  // namespace

Result<DeviceTiming> time_on_device(TimedAttention& attention, const Backend& backend,
                                    conformance::Recorder& recorder, double seconds) {
  LATENTKV_ASSIGN(const Buffer source, backend.allocate(kCopyBytes));
  LATENTKV_ASSIGN(const Buffer target, backend.allocate(kCopyBytes));
  LATENTKV_TRY(recorder.capture([&](Stream stream) { return attention.run(stream); }));
  const auto replay = [&](int runs) { return recorder.replay(runs); };
  const auto copy = [&](int runs) { return recorder.copy(source, target, runs); };
  Rounds<decltype(replay)> calls{replay};
  Rounds<decltype(copy)> copies{copy};
  for (const double end = now() + seconds;
       now() < end || calls.seconds_each.size() < kFewestRounds;) {
    LATENTKV_TRY(calls.time_one());
    LATENTKV_TRY(copies.time_one());
  }
  return DeviceTiming{median(calls.seconds_each), 2.0 * kCopyBytes / median(copies.seconds_each),
                      calls.total_runs};
}

}  // namespace latentkv::benchmark
