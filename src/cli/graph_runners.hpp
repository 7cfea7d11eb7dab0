// Chooses the graph runner with which `bench` and `selftest` capture and replay GPU work.
#pragma once

#include <string>

#include "conformance/graph_runner.hpp"

namespace latentkv::cli {

using conformance::GraphRunnerPtr;

/// `backend` is cuda or hip.
Result<GraphRunnerPtr> make_graph_runner(const std::string& backend);

}  // namespace latentkv::cli
