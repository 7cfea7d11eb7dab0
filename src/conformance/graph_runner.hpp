// Streams and graph capture, which an engine does with the GPU vendor's runtime and the library
// never does.
#pragma once

#include <functional>
#include <memory>

#include "latentkv/attention/backend.hpp"

namespace latentkv::conformance {

/// Owns a stream and one graph.
class GraphRunner {
 public:
  using Work = std::function<Status(Stream)>;

  virtual ~GraphRunner() = default;

  /// Replaces the graph with what `work` queues on the stream.
  virtual Status capture(const Work& work) = 0;
  /// Launches the graph `times` times and synchronises.
  virtual Status replay(int times) = 0;
  /// Runs the runtime's device-to-device memcpy `times` times and synchronises.
  virtual Status copy(const Buffer& source, const Buffer& target, int times) = 0;
};

using GraphRunnerPtr = std::shared_ptr<GraphRunner>;

// Each factory is defined only when its back end is built.
Result<GraphRunnerPtr> make_cuda_graph_runner();
Result<GraphRunnerPtr> make_hip_graph_runner();

}  // namespace latentkv::conformance
