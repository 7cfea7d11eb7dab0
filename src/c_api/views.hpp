// Converts the C structs for arrays, shapes and caches to the library's types. `name` is the
// argument's name, for messages. Nothing here allocates unless it fails.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "latentkv/cache/view.hpp"
#include "latentkv/config/attention_shape.hpp"
#include "latentkv/core/views.hpp"
#include "latentkv/latentkv.h"

namespace latentkv::c_api {

Result<InputView> to_view(std::string_view name, const latentkv_input_view& view);
Result<OutputView> to_view(std::string_view name, const latentkv_output_view& view);
Result<std::span<std::byte>> to_bytes(std::string_view name, void* data, std::size_t bytes);
Result<AttentionShape> to_shape(const latentkv_shape* caller);
Result<CacheView> to_cache(std::string_view name, const latentkv_cache_view* caller);

}  // namespace latentkv::c_api
