// MLA on a device: a whole step takes one form, which sizes alone decide.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "latentkv/detail/layer/device_expanded_attention.hpp"

namespace latentkv::detail {

class DeviceMlaAttention final : public MlaAttention {
 public:
  /// `may_expand` says whether the options allow the expanded form.
  static Result<std::shared_ptr<const MlaAttention>> create(const BackendPtr& backend,
                                                            const AttentionShape& expanded,
                                                            const AttentionShape& absorbed,
                                                            const MlaOptions& options,
                                                            bool may_expand, int sliding_window) {
    const PlanOptions& given = options.plan;
    LATENTKV_ASSIGN(Plan plan, Plan::create(backend, absorbed, given));
    const auto made = std::make_shared<DeviceMlaAttention>(expanded, std::move(plan), options);
    const bool may_pay = given.activation_type != DType::f32 && given.mask == MaskKind::causal &&
                         given.max_query_tokens > given.max_sequences;
    if (may_expand && (options.form == MlaForm::expanded || may_pay)) {
      LATENTKV_ASSIGN(made->expanded_,
                      DeviceExpandedAttention::create(backend, expanded, absorbed.key_dim(),
                                                      options, sliding_window));
      // Without matrix cores, fewer multiplications do not make the expanded form cheaper.
      const bool attends_in_f32 = LayerOps::query_type(made->expanded_->plan()) == DType::f32;
      if (options.form != MlaForm::expanded && attends_in_f32) made->expanded_.reset();
    }
    return {made};
  }

  DeviceMlaAttention(const AttentionShape& expanded, Plan absorbed, const MlaOptions& options)
      : MlaAttention(expanded, std::move(absorbed), options.form, options.plan.activation_type) {}

  std::string_view kernel_name() const override {
    return (form() == MlaForm::expanded ? expanded_->plan() : absorbed_plan()).kernel_name();
  }

  std::size_t workspace_bytes() const override {
    Arena for_absorbed;
    Arena for_expanded;
    if (form() != MlaForm::expanded) reserve_absorbed(for_absorbed);
    if (expanded_) expanded_->reserve(for_expanded);
    return std::max(for_absorbed.bytes(), for_expanded.bytes());
  }

  Status attend(const LayerOps& ops, const MlaArgs& args, Arena arena) const override {
    if (should_expand(args)) return expanded_->attend(ops, args, arena);
    DType latent_type = ops.activation_type();
    // With f32 activations, a matmul still runs on matrix cores if its input has the weights' type.
    const WeightView& weights = args.kv_b_proj;
    if (latent_type == DType::f32 && args.attention.output.dtype == weights.dtype &&
        weights.scales == nullptr) {
      latent_type = weights.dtype;
    }
    return attend_absorbed(ops, args, latent_type, arena);
  }

 private:
  /// Host code does not know how the tokens and the cached keys are spread over the sequences. It
  /// assumes what is worst for the expanded form, so that a long decoding sequence is not expanded
  /// for the sake of another's prompt.
  bool should_expand(const MlaArgs& args) const {
    if (form() != MlaForm::automatic || !expanded_) return form() == MlaForm::expanded;
    const Batch& batch = args.attention.batch;
    if (batch.max_total_kv_length == 0 || !args.attention.mask.drafts.empty()) return false;
    const double tokens = args.tokens;
    const auto keys = static_cast<double>(batch.max_total_kv_length);
    const double cached_keys = std::max(keys - tokens, 0.0);
    const double among_new_tokens = tokens * tokens / 2 / batch.num_sequences();
    const double queries_per_cached_key = batch.num_sequences() == 1 ? tokens : 1;
    return expanding_is_cheaper(tokens, keys,
                                among_new_tokens + cached_keys * queries_per_cached_key);
  }

  std::optional<DeviceExpandedAttention> expanded_;  ///< Absent if no call can need it.
};

}  // namespace latentkv::detail
