// The cache checks of `check_operations`.
#pragma once

#include "conformance/random.hpp"
#include "latentkv/attention/backend.hpp"

namespace latentkv::conformance {

/// Writes, copies and gathers a few tokens. Every byte must equal the reference's.
Status check_round_trip(Random& random, const BackendPtr& backend);

/// Checks the fused `write_latents` against a separate norm and RoPE, within the format's
/// quantisation error.
Status check_latent_write(Random& random, const BackendPtr& backend);

}  // namespace latentkv::conformance
