// MLA on a CPU: each sequence takes its own form, and long steps run in micro-batches.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "latentkv/detail/layer/host_expanded_attention.hpp"
#include "latentkv/detail/layer/mla_attention.hpp"

namespace latentkv::detail {

class HostMlaAttention final : public MlaAttention {
 public:
  /// The most tokens that `attend` takes at once in either form.
  static int max_micro_batch(int heads, int max_query_tokens) {
    return micro_batch_tokens(kExpandedRows, heads, max_query_tokens);
  }

  /// `may_expand` says whether the options allow the expanded form.
  static Result<std::shared_ptr<const MlaAttention>> create(const BackendPtr& backend,
                                                            const AttentionShape& expanded,
                                                            const AttentionShape& absorbed,
                                                            const MlaOptions& options,
                                                            bool may_expand) {
    const auto for_rows = [&](int rows) {
      PlanOptions plan = options.plan;
      plan.max_query_tokens = micro_batch_tokens(rows, expanded.num_heads(), plan.max_query_tokens);
      return plan;
    };
    LATENTKV_ASSIGN(Plan plan, Plan::create(backend, absorbed, for_rows(kAbsorbedRows)));
    const auto made = std::make_shared<HostMlaAttention>(expanded, std::move(plan), options.form);
    if (may_expand && (options.form == MlaForm::expanded || options.plan.max_query_tokens > 1)) {
      LATENTKV_ASSIGN(made->expanded_,
                      HostExpandedAttention::create(backend, expanded, absorbed.key_dim(),
                                                    for_rows(kExpandedRows), options.chunk_keys));
    }
    return {made};
  }

  HostMlaAttention(const AttentionShape& expanded, Plan absorbed, MlaForm form)
      : MlaAttention(expanded, std::move(absorbed), form, DType::f32) {}

  std::string_view kernel_name() const override {
    return (form() == MlaForm::expanded ? expanded_->plan() : absorbed_plan()).kernel_name();
  }

  std::size_t workspace_bytes() const override {
    Arena for_absorbed;
    take_arrays(for_absorbed);
    Arena for_expanded = for_absorbed;
    if (form() != MlaForm::expanded) reserve_absorbed(for_absorbed);
    if (expanded_) expanded_->reserve(for_expanded);
    return std::max(for_absorbed.bytes(), for_expanded.bytes());
  }

  Status check(const AttentionArgs& args) const override {
    // The expanded form keeps its accumulator in the output.
    if (expanded_ && args.output.dtype != DType::f32) {
      return unsupported("output.dtype is ", to_string(args.output.dtype),
                         ", expected f32 unless the form is absorbed");
    }
    return MlaAttention::check(args);
  }

  Status attend(const LayerOps& ops, const MlaArgs& args, Arena arena) const override {
    LATENTKV_TRY(ops.transform(args.query_rope));
    const Batch& batch = args.attention.batch;
    const MicroBatchArrays arrays = take_arrays(arena);
    // Neighbouring absorbed sequences run together, so that they share one read of the weights.
    for (int first = 0, end = 0; first < batch.num_sequences(); first = end) {
      const bool expands = should_expand(args.attention, first);
      end = first + 1;
      while (!expands && end < batch.num_sequences() && !should_expand(args.attention, end)) {
        ++end;
      }
      const Plan& plan = expands ? expanded_->plan() : absorbed_plan();
      MicroBatch micro = MicroBatch::before(batch, first);
      while ((micro = micro.next(batch, end, plan.options().max_query_tokens)).tokens() > 0) {
        MlaArgs part{args.cache, args.kv_b_proj, from_token(args.attention, micro.first_token),
                     micro.tokens()};
        arrays.narrow(part.attention, mask(), micro);
        LATENTKV_TRY(expands
                         ? expanded_->attend(ops, args.cache, args.kv_b_proj, part.attention, arena)
                         : attend_absorbed(ops, part, DType::f32, arena));
      }
    }
    return {};
  }

 private:
  /// The most rows, of one token and head, that each form holds at once. Each micro-batch of the
  /// expanded form expands the keys again, so its micro-batches are longer.
  static constexpr int kAbsorbedRows = 64 * 1024;
  static constexpr int kExpandedRows = 384 * 1024;

  MicroBatchArrays take_arrays(Arena& arena) const {
    return MicroBatchArrays::take(arena, absorbed_plan().options().max_sequences);
  }

  bool should_expand(const AttentionArgs& args, int sequence) const {
    if (form() != MlaForm::automatic || !expanded_) return form() == MlaForm::expanded;
    if (has_drafts(mask(), args.mask, args.batch, sequence)) return false;
    const int first = args.batch.query_offsets[sequence];
    const int end = args.batch.query_offsets[sequence + 1];
    double pairs = 0;
    KeyRange bounds;
    for (int token = first; token < end; ++token) {
      const KeyRange range = visible_range(mask(), args.batch, args.mask, sequence, token);
      pairs += range.end - range.begin;
      bounds = covering_range(std::array{bounds, range}, kMaxKvLength);
    }
    return expanding_is_cheaper(end - first, bounds.end - bounds.begin, pairs);
  }

  std::optional<HostExpandedAttention> expanded_;  ///< Absent if no call can need it.
};

}  // namespace latentkv::detail
