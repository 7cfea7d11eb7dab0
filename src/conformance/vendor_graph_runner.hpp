// Implements GraphRunner on the CUDA or HIP runtime, whose calls differ only in their prefix.
// Include the runtime's header and define LATENTKV_VENDOR(name) first.
#pragma once

#include <memory>
#include <utility>

#include "conformance/graph_runner.hpp"

/// Returns from the calling function if the runtime's function `name` fails.
#define LATENTKV_VENDOR_TRY(name, ...) \
  LATENTKV_TRY(checked(#name, LATENTKV_VENDOR(name)(__VA_ARGS__)))

namespace latentkv::conformance {

/// The `VendorStream` parameter makes the CUDA and HIP classes distinct types.
template <class VendorStream = LATENTKV_VENDOR(Stream_t)>
class VendorGraphRunner final : public GraphRunner {
 public:
  static Result<std::shared_ptr<GraphRunner>> create() {
    const auto graph_runner = std::make_shared<VendorGraphRunner>();
    LATENTKV_VENDOR_TRY(StreamCreateWithFlags, &graph_runner->stream_,
                        LATENTKV_VENDOR(StreamNonBlocking));
    return {graph_runner};
  }

  VendorGraphRunner() = default;
  VendorGraphRunner(const VendorGraphRunner&) = delete;
  VendorGraphRunner& operator=(const VendorGraphRunner&) = delete;

  /// A destructor cannot report a failure, so errors are ignored.
  ~VendorGraphRunner() override {
    static_cast<void>(destroy_graph());
    if (stream_ != nullptr) static_cast<void>(LATENTKV_VENDOR(StreamDestroy)(stream_));
  }

  /// Captures in global mode, where the runtime fails the capture if anything allocates or
  /// synchronises.
  Status capture(const Work& work) override {
    LATENTKV_TRY(destroy_graph());
    LATENTKV_VENDOR_TRY(StreamBeginCapture, stream_, LATENTKV_VENDOR(StreamCaptureModeGlobal));
    const Status queued = work({stream_});
    const Status ended =
        checked("StreamEndCapture", LATENTKV_VENDOR(StreamEndCapture)(stream_, &graph_));
    LATENTKV_TRY(queued);
    LATENTKV_TRY(ended);
    LATENTKV_VENDOR_TRY(GraphInstantiateWithFlags, &executable_, graph_, 0);
    return {};
  }

  Status replay(int times) override {
    for (int time = 0; time < times; ++time) {
      LATENTKV_VENDOR_TRY(GraphLaunch, executable_, stream_);
    }
    LATENTKV_VENDOR_TRY(StreamSynchronize, stream_);
    return {};
  }

  Status copy(const Buffer& source, const Buffer& target, int times) override {
    for (int time = 0; time < times; ++time) {
      LATENTKV_VENDOR_TRY(MemcpyAsync, target.data.get(), source.data.get(), source.size,
                          LATENTKV_VENDOR(MemcpyDeviceToDevice), stream_);
    }
    LATENTKV_VENDOR_TRY(StreamSynchronize, stream_);
    return {};
  }

 private:
  static Status checked(const char* call, LATENTKV_VENDOR(Error_t) error) {
    if (error == LATENTKV_VENDOR(Success)) return {};
    return Status(StatusCode::device_error,
                  detail::concat(call, " failed: ", LATENTKV_VENDOR(GetErrorString)(error)));
  }

  Status destroy_graph() {
    if (executable_ != nullptr)
      LATENTKV_VENDOR_TRY(GraphExecDestroy, std::exchange(executable_, nullptr));
    if (graph_ != nullptr) LATENTKV_VENDOR_TRY(GraphDestroy, std::exchange(graph_, nullptr));
    return {};
  }

  VendorStream stream_ = nullptr;
  LATENTKV_VENDOR(Graph_t) graph_ = nullptr;
  LATENTKV_VENDOR(GraphExec_t) executable_ = nullptr;
};

}  // namespace latentkv::conformance
