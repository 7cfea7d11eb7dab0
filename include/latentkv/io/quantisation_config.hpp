// Reads what a config says about the quantisation of its checkpoint.
#pragma once

#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/export.hpp"
#include "latentkv/io/config_keys.hpp"
#include "latentkv/layer/weight_options.hpp"

namespace latentkv {

/// The `scale_block` and `quantisation` for the checkpoint of `ConfigFile::keys`. A method that is
/// not supported is no error here: it refuses only the matrices that it quantised. The exceptions
/// are methods that change how unquantised matrices are used.
LATENTKV_EXPORT Result<WeightOptions> read_weight_options(const ConfigKeys& keys);

}  // namespace latentkv
