// The batch and mask of an attention call, from the arrays that Plan.attend names.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "cache_view.hpp"
#include "call.hpp"
#include "latentkv/attention/problem.hpp"

namespace latentkv::python {

/// Without `query_offsets`, each token is a sequence.
Batch take_batch(Call& call, MaskKind mask, std::int64_t tokens, const CacheView& cache);
MaskData take_mask(Call& call, MaskKind mask, std::int64_t tokens);
ExtraKeys take_extra_keys(Call& call, const CacheFields& fields, std::int64_t tokens);
std::span<const float> take_sinks(Call& call, int heads);

}  // namespace latentkv::python
