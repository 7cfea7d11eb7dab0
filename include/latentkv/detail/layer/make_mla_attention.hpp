// Checks MLA's options, and chooses its implementation for a back end.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "latentkv/detail/layer/device_mla_attention.hpp"
#include "latentkv/detail/layer/host_mla_attention.hpp"

namespace latentkv::detail {

/// The option that rules out the expanded form; empty if nothing does.
inline std::string expanded_form_blocker(const PlanOptions& options) {
  if (options.batch_invariant) return "batch_invariant";
  return is_range_mask(options.mask) ? "" : concat("a ", to_string(options.mask), " mask");
}

inline Status check_mla_options(const AttentionShape& shape, int rank, const MlaOptions& options) {
  if (shape.values_alias_keys() || shape.group_size() != 1) {
    return invalid("the shape is absorbed or grouped, expected an expanded shape");
  }
  if (options.plan.extra_cache_format) {
    return unsupported("extra_cache_format is set, but only a Plan takes an extra cache");
  }
  LATENTKV_TRY(
      check_range("form", static_cast<int>(options.form), 0, static_cast<int>(MlaForm::expanded)));
  const std::int64_t width =
      std::int64_t{shape.num_heads()} * (rank + shape.key_dim() + shape.value_dim());
  LATENTKV_TRY(check_workspace_rows("chunk_keys", options.chunk_keys, width));
  LATENTKV_TRY(check_workspace_rows("max_query_tokens", options.plan.max_query_tokens, width));
  const std::string cause = expanded_form_blocker(options.plan);
  if (options.form != MlaForm::expanded || cause.empty()) return {};
  return unsupported("form is expanded, but ", cause, " needs the absorbed form");
}

/// `ops` is over `backend`. `sliding_window`, unless 0, bounds the ranges of a ranges mask.
inline Result<std::shared_ptr<const MlaAttention>> make_mla_attention(
    const BackendPtr& backend, const LayerOps& ops, const AttentionShape& expanded, int rank,
    const MlaOptions& options, int sliding_window = 0) {
  LATENTKV_ASSIGN(const AttentionShape absorbed,
                  AttentionShape::absorbed(expanded.num_heads(), rank, expanded.rope_dim(),
                                           expanded.softmax_scale()));
  LATENTKV_TRY(check_mla_options(expanded, rank, options));
  const bool may_expand =
      options.form != MlaForm::absorbed && expanded_form_blocker(options.plan).empty();
  if (ops.device() == nullptr) {
    return HostMlaAttention::create(backend, expanded, absorbed, options, may_expand);
  }
  return DeviceMlaAttention::create(backend, expanded, absorbed, options, may_expand,
                                    sliding_window);
}

/// The most tokens that a layer passes to `MlaAttention::attend` at once. Host code cannot cut a
/// batch that lies on a device.
inline int max_micro_batch(const LayerOps& ops, int heads, int max_query_tokens) {
  return ops.device() != nullptr ? max_query_tokens
                                 : HostMlaAttention::max_micro_batch(heads, max_query_tokens);
}

}  // namespace latentkv::detail
