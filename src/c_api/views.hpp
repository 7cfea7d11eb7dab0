// Converts the C structs for arrays, shapes and caches to the library's types. `name` is the
// argument's name, for messages. Only `to_ids` allocates when it succeeds.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "latentkv/attention/operations.hpp"
#include "latentkv/cache/sequences.hpp"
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
Result<WeightView> to_weights(const latentkv_weight_view* caller);
latentkv_cache_view describe(const CacheView& cache);
Result<std::vector<SequenceId>> to_ids(const latentkv_sequence_id* ids, std::size_t count);

}  // namespace latentkv::c_api
