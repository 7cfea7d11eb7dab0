// The conformance suite's GraphRunner, on the emulator.
#pragma once

#include "conformance/graph_runner.hpp"
#include "emulator/runtime.hpp"

namespace latentkv::emulator {

class GraphRunner final : public conformance::GraphRunner {
 public:
  Status capture(const Work& work) override { return graph_.capture(work); }

  Status replay(int times) override {
    for (int time = 0; time < times; ++time) {
      LATENTKV_TRY(graph_.replay());
    }
    return {};
  }

  Status copy(const Buffer& source, const Buffer& target, int times) override {
    for (int time = 0; time < times; ++time) {
      const int error = Runtime::copy(target.data.get(), source.data.get(), source.size, nullptr);
      if (error != 0) return Status(StatusCode::device_error, Runtime::describe(error));
    }
    return {};
  }

 private:
  Graph graph_;
};

}  // namespace latentkv::emulator
