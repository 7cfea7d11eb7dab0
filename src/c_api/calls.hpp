// Converts the C structs for plans and attention calls to the library's types.
#pragma once

#include <cstddef>

#include "latentkv/attention/backend.hpp"
#include "latentkv/latentkv.h"

namespace latentkv::c_api {

/// Whether host code may read a call's batch and mask arrays.
enum class Indices { on_host, on_device };

struct Call {
  CacheView cache;
  AttentionArgs args;
  int tokens;
};

inline Indices indices_of(const Backend& backend) {
  return backend.is_device() ? Indices::on_device : Indices::on_host;
}

Result<PlanOptions> to_plan_options(const latentkv_plan_options* caller);
Result<PageTableView> to_page_table(const latentkv_batch& batch);
Result<Batch> to_batch(const latentkv_batch& given, const PlanOptions& options, Indices indices);
Result<MaskData> to_mask(const latentkv_attention_args& args, MaskKind kind, std::size_t tokens);
Result<Call> to_call(const AttentionShape& shape, const PlanOptions& options,
                     const latentkv_cache_view* cache, const latentkv_attention_args* caller,
                     Indices indices);

}  // namespace latentkv::c_api
