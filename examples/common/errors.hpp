// Brings the status types and the helpers for one-line errors into the examples' namespace.
#pragma once

#include "latentkv/core/status.hpp"
#include "program/messages.hpp"

namespace example {

using latentkv::Result;
using latentkv::Status;
using latentkv::cli::concat;
using latentkv::cli::invalid;
using latentkv::cli::unsupported;

}  // namespace example
