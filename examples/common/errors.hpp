// Builds the examples' one-line errors from strings and numbers.
#pragma once

#include "latentkv/core/status.hpp"

namespace example {

// Conveniences of this repository, and no part of the library's interface.
using latentkv::detail::concat;
using latentkv::detail::invalid;
using latentkv::detail::unsupported;

using latentkv::Result;
using latentkv::Status;

}  // namespace example
