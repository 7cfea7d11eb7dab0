// MLA between the projections: from each head's query to each head's output, over the latent cache.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "latentkv/attention/plan.hpp"
#include "latentkv/detail/attention/check_operations.hpp"
#include "latentkv/detail/layer/attention_checks.hpp"
#include "latentkv/detail/layer/make_mla_attention.hpp"
#include "latentkv/layer/mla_options.hpp"

namespace latentkv {

/// For an engine that runs its own projections. It holds no weights, so one object serves all
/// layers of a shape. Immutable and cheap to copy; concurrent calls need separate workspaces.
class LatentAttention {
 public:
  /// `expanded` is `AttentionShape::expanded`, or a config's `expanded_shape()`: the widths of the
  /// queries and the output. `kv_lora_rank` is the width of the cached latent.
  static Result<LatentAttention> create(const BackendPtr& backend, const AttentionShape& expanded,
                                        int kv_lora_rank, const MlaOptions& options) {
    if (backend == nullptr) return detail::invalid("backend is null");
    const detail::LayerOps ops(*backend, options.plan);
    LATENTKV_ASSIGN(Attention attention,
                    detail::make_mla_attention(backend, ops, expanded, kv_lora_rank, options));
    return LatentAttention(backend, ops, expanded, options.plan, std::move(attention));
  }

  /// The layout that the cache must have.
  const RowLayout& layout() const { return attention_->absorbed_plan().layout(); }

  /// The kernel that decoding runs.
  std::string_view kernel_name() const { return attention_->kernel_name(); }

  /// The size of a call's workspace, at any alignment. It does not grow with the context.
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// `cache` already holds the queries' own tokens. `kv_b_proj` is [heads * (nope + v), rank].
  /// `args.query` is [tokens, heads, nope] and `args.output` is [tokens, heads, v]; the rest is as
  /// for `Plan::attend`, except that every call makes its own schedule.
  ///
  /// `tokens` is at least the last query offset. A device back end, whose offsets host code cannot
  /// read, computes `tokens` rows, and writes zeros to the rows outside the batch.
  Status attend(const CacheView& cache, const WeightView& kv_b_proj, const AttentionArgs& args,
                int tokens, std::span<std::byte> workspace, Stream stream = {}) const {
    LATENTKV_TRY(detail::check_workspace(workspace, workspace_bytes()));
    LATENTKV_TRY(check_sizes(cache, kv_b_proj, args));
    if (args.batch.num_sequences() == 0) return {};
    LATENTKV_TRY(ops_.device() != nullptr ? check_on_device(cache, args, tokens, workspace)
                                          : check_on_host(cache, args, tokens));
    if (tokens == 0) return {};
    return attention_->attend(ops_.on(stream), {cache, kv_b_proj, args, tokens},
                              detail::Arena(workspace));
  }

 private:
  using Attention = std::shared_ptr<const detail::MlaAttention>;

  LatentAttention(BackendPtr backend, const detail::LayerOps& ops, const AttentionShape& shape,
                  const PlanOptions& options, Attention attention)
      : backend_(std::move(backend)),
        ops_(ops),
        shape_(shape),
        options_(options),
        attention_(std::move(attention)),
        workspace_bytes_(attention_->workspace_bytes()) {}

  Status check_sizes(const CacheView& cache, const WeightView& kv_b_proj,
                     const AttentionArgs& args) const {
    using namespace detail;
    const int rows = shape_.num_heads() * (shape_.key_dim() + shape_.value_dim());
    const int rank = layout().key_dim();
    LATENTKV_TRY(check_weights(kv_b_proj).with_context("kv_b_proj"));
    LATENTKV_TRY(check_range("kv_b_proj.rows", kv_b_proj.rows, rows, rows));
    LATENTKV_TRY(check_range("kv_b_proj.cols", kv_b_proj.cols, rank, rank));
    LATENTKV_TRY(attention_->check(args));
    LATENTKV_TRY(check_layout("cache.layout", cache.layout, layout()));
    LATENTKV_TRY(check_cache(cache));
    LATENTKV_TRY(check_batch_sizes(options_, args));
    return check_extra_keys(shape_, options_, cache, args);
  }

  Status check_on_host(const CacheView& cache, const AttentionArgs& args, int tokens) const {
    LATENTKV_TRY(detail::check_indices(shape_, options_, cache, args));
    LATENTKV_TRY(detail::check_total_kv_length(args.batch));
    return detail::check_range("tokens", tokens, args.batch.query_offsets.back(),
                               detail::kMaxCount);
  }

  Status check_on_device(const CacheView& cache, const AttentionArgs& args, int tokens,
                         std::span<std::byte> workspace) const {
    using namespace detail;
    LATENTKV_TRY(check_range("tokens (the plan's max_query_tokens bounds it)", tokens, 0,
                             options_.max_query_tokens));
    if (tokens == 0) return {};
    LATENTKV_TRY(check_query_views(shape_, args, tokens));
    LATENTKV_TRY(
        check_addresses(*ops_.device(), {{"workspace", workspace}, {"output", args.output.data}}));
    return check_device_batch(*ops_.device(), options_.mask, cache, args.batch, args.mask, tokens);
  }

  BackendPtr backend_;
  detail::LayerOps ops_;
  AttentionShape shape_;  ///< The expanded shape.
  PlanOptions options_;
  Attention attention_;
  std::size_t workspace_bytes_;
};

}  // namespace latentkv
