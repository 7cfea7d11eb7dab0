// The part of `check_operations` that touches a cache.
#pragma once

#include "conformance/random.hpp"
#include "latentkv/attention/backend.hpp"

namespace latentkv::conformance {

/// Writes, copies and gathers some tokens. Every byte must be the reference's.
Status check_round_trip(Random& random, const BackendPtr& backend);

/// The fused write must store what its steps give, as closely as the format allows.
Status check_latent_write(Random& random, const BackendPtr& backend);

}  // namespace latentkv::conformance
