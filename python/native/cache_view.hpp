// A CacheView of the arrays that a latentkv.CacheView holds.
#pragma once

#include <optional>
#include <string>
#include <tuple>

#include "call.hpp"
#include "latentkv/cache/view.hpp"
#include "settings.hpp"

namespace latentkv::python {

/// shape, format, fp8_scale, fp8_value_scale. Without a format, the arrays' type decides.
using CacheFields = std::tuple<ShapeFields, std::optional<std::string>, float, float>;

/// Takes the arrays `name`.data, `name`.rope and `name`.value from the call.
CacheView take_cache(Call& call, const std::string& name, const CacheFields& fields, Access access);

}  // namespace latentkv::python
