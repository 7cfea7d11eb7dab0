// What a host does with a GPU's own runtime, and the library does not: streams and graphs.
#pragma once

#include <functional>
#include <memory>

#include "latentkv/attention/backend.hpp"

namespace latentkv::conformance {

/// Owns a stream and one graph.
class Recorder {
 public:
  using Work = std::function<Status(Stream)>;

  virtual ~Recorder() = default;

  /// Replaces the graph with what `work` queues on the stream.
  virtual Status capture(const Work& work) = 0;
  /// Launches the graph `times` times, and waits.
  virtual Status replay(int times) = 0;
  /// Runs the runtime's own copy within the device `times` times, and waits.
  virtual Status copy(const Buffer& source, const Buffer& target, int times) = 0;
};

using RecorderPtr = std::shared_ptr<Recorder>;

// Each is defined only in a build with its back end.
Result<RecorderPtr> make_cuda_recorder();
Result<RecorderPtr> make_hip_recorder();

}  // namespace latentkv::conformance
