// Chooses the graph recorder with which `bench` and `selftest` capture and replay GPU work.
#pragma once

#include <string>

#include "conformance/recorder.hpp"

namespace latentkv::cli {

using conformance::RecorderPtr;

/// `backend` is cuda or hip.
Result<RecorderPtr> make_recorder(const std::string& backend);

}  // namespace latentkv::cli
