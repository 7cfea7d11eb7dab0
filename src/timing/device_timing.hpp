// Times attention on a GPU, beside the bandwidth of the runtime's own copy.
#pragma once

#include "conformance/recorder.hpp"
#include "timing/timed_attention.hpp"

namespace latentkv::benchmark {

struct DeviceTiming {
  double call_seconds;
  double copy_bytes_per_second;  ///< Bytes read and bytes written, together.
  int calls;
};

/// Replays of the call's graph and copies take turns for about `seconds`. Gives their medians.
Result<DeviceTiming> time_on_device(TimedAttention& attention, const Backend& backend,
                                    conformance::Recorder& recorder, double seconds);

}  // namespace latentkv::benchmark
