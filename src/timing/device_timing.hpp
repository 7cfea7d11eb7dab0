// Times attention on a GPU, and measures device-to-device memcpy bandwidth for comparison.
#pragma once

#include "conformance/graph_runner.hpp"
#include "timing/timed_attention.hpp"

namespace latentkv::benchmark {

struct DeviceTiming {
  double call_seconds;
  double copy_bytes_per_second;  ///< Bytes read and bytes written, together.
  int calls;
};

/// Alternates replays of the call's graph with copies for about `seconds`. Returns the medians.
Result<DeviceTiming> time_on_device(TimedAttention& attention, const Backend& backend,
                                    conformance::GraphRunner& graph_runner, double seconds);

}  // namespace latentkv::benchmark
