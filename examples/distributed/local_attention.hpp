// One rank's KV cache and its attention over a range of heads, without any communication.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "latentkv/attention/paged_cache.hpp"
#include "latentkv/layer/latent_attention.hpp"
#include "module.hpp"

namespace distributed {

class LocalAttention {
 public:
  /// `heads` is not empty. `module` must outlive the result.
  static Result<LocalAttention> create(const Module& module, HeadShard heads,
                                       const PlanOptions& options) {
    const AttentionDims& dims = module.dims();
    LATENTKV_ASSIGN(const AttentionShape shape,
                    AttentionShape::expanded(heads.count, dims.qk_nope_head_dim, dims.rope_dim(),
                                             dims.v_head_dim, module.config().softmax_scale()));
    LATENTKV_ASSIGN(
        LatentAttention attention,
        LatentAttention::create(module.backend(), shape, dims.kv_lora_rank, {.plan = options}));
    // The capacity covers whole sequences. Only the pages that are used take memory.
    CacheOptions cache_options{.cache_format = options.cache_format};
    cache_options.max_tokens =
        std::int64_t{options.max_sequences} * (options.max_kv_length + cache_options.page_size);
    LATENTKV_ASSIGN(PagedCache cache, PagedCache::create(module.backend(), module.config().shape(),
                                                         1, cache_options));
    return LocalAttention(module, heads, std::move(attention), std::move(cache),
                          options.max_sequences);
  }

  std::int64_t cached_tokens() const { return cache_.stats().num_tokens; }

  /// Caches the step's tokens for which `keeps(sequence, position)` holds.
  template <class Keeps>
  Status append(const WorkloadStep& step, const Keeps& keeps) {
    std::vector<std::int64_t> slots(step.tokens(), -1);
    for (int token = 0; token < step.tokens(); ++token) {
      const int sequence = step.sequences[token];
      if (!keeps(sequence, step.positions[token])) continue;
      LATENTKV_ASSIGN(const std::vector<std::int64_t> slot, cache_.append(sequences_[sequence], 1));
      slots[token] = slot[0];
    }
    const AttentionDims& dims = module_->dims();
    const auto rows = InputView::dense(step.latents.data(), DType::f32, 1, dims.head_size());
    return module_->backend()->write_cache(
        cache_.views()[0], slots, {.key = rows, .rope = rows.from(0, 0, dims.kv_lora_rank)});
  }

  /// Writes `output` [tokens, heads, v] and, if given, `lse` [tokens, heads, 1].
  Status attend(const WorkloadStep& step, const MaskData& mask, OutputView output,
                OutputView lse = {}) {
    const AttentionDims& dims = module_->dims();
    const auto queries =
        InputView::dense(step.queries.data(), DType::f32, dims.num_heads, dims.qk_head_dim());
    LATENTKV_ASSIGN(const BatchPages pages, cache_.batch(sequences_));
    return attention_.attend(cache_.views()[0], module_->kv_b_proj(heads_),
                             {.batch = {step.query_offsets, pages.kv_lengths, pages.page_table()},
                              .mask = mask,
                              .query = queries.from(0, heads_.first),
                              .query_rope = queries.from(0, heads_.first, dims.qk_nope_head_dim),
                              .output = output,
                              .lse = lse},
                             step.tokens(), workspace_);
  }

  /// One causal step over whole sequences. Returns the heads' share of the output [tokens, hidden].
  Result<std::vector<float>> forward(const WorkloadStep& step) {
    LATENTKV_TRY(append(step, [](int /*sequence*/, int /*position*/) { return true; }));
    const int width = module_->dims().v_head_dim;
    std::vector<float> attended(static_cast<std::size_t>(step.tokens()) * heads_.count * width);
    LATENTKV_TRY(
        attend(step, {}, OutputView::dense(attended.data(), DType::f32, heads_.count, width)));
    return module_->project(heads_, attended, step.tokens());
  }

 private:
  LocalAttention(const Module& module, HeadShard heads, LatentAttention attention, PagedCache cache,
                 int sequences)
      : module_(&module),
        heads_(heads),
        attention_(std::move(attention)),
        cache_(std::move(cache)),
        workspace_(attention_.workspace_bytes()) {
    for (int sequence = 0; sequence < sequences; ++sequence) {
      sequences_.push_back(cache_.add_sequence());
    }
  }

  const Module* module_;
  HeadShard heads_;
  LatentAttention attention_;
  PagedCache cache_;
  std::vector<SequenceId> sequences_;
  std::vector<std::byte> workspace_;
};

}  // namespace distributed
