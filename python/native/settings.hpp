// The plain values in which the Python classes pass their settings, and their C++ counterparts.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include "latentkv/layer/latent_attention.hpp"

namespace latentkv::python {

/// kind, num_heads, num_kv_heads, key_dim, rope_dim, value_dim, softmax_scale
using ShapeFields = std::tuple<std::string, int, int, int, int, int, double>;
/// mask, precision, batch_invariant, form
using OptionFields = std::tuple<std::string, std::string, bool, std::string>;

AttentionShape to_shape(const ShapeFields& fields);
ShapeFields to_fields(const AttentionShape& shape);
CacheFormat to_format(std::string_view name);
RopeLayout to_rope_layout(std::string_view name);

/// The capacities and formats are left for each call to fill in.
MlaOptions to_options(const OptionFields& fields);

/// The capacity to plan for. Powers of two keep the number of plans small.
int capacity_for(std::string_view name, std::int64_t count);

}  // namespace latentkv::python
