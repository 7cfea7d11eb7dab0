// A whole DeepSeek-V4 attention module: sliding, compressed sparse (CSA) or heavily compressed
// (HCA).
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "latentkv/detail/layer/compressed_history.hpp"
#include "latentkv/detail/layer/padded_attention.hpp"
#include "latentkv/layer/shared_row_weights.hpp"

namespace latentkv {

/// Has the same contract as MlaLayer.
class SharedRowLayer {
 public:
  /// `options.cache_format` is the window's format. `options.extra_cache_format` is the entries',
  /// and by default the same.
  static Result<SharedRowLayer> create(const BackendPtr& backend, const SharedRowWeights& weights,
                                       const PlanOptions& options) {
    const AttentionConfig& config = weights.config();
    LATENTKV_ASSIGN(detail::LayerCommon common,
                    detail::LayerCommon::create(backend, config, options));
    const int entries = detail::CompressedHistory::list_width(config.fields(), options);
    const std::int64_t keys = std::int64_t{window_width(config, options)} + entries;
    LATENTKV_TRY(
        detail::check_range("the keys of a query (sliding_window and max_kv_length bound them)",
                            keys, 1, kMaxKvLength));
    LATENTKV_TRY(detail::check_workspace_rows("max_query_tokens", options.max_query_tokens, keys));
    PlanOptions sparse = options;
    sparse.mask = MaskKind::sparse;
    sparse.max_kv_length = static_cast<int>(keys);
    sparse.extra_cache_format.reset();
    if (entries > 0)
      sparse.extra_cache_format = options.extra_cache_format.value_or(options.cache_format);
    LATENTKV_ASSIGN(Plan plan, Plan::create(backend, config.shape(), sparse));
    LATENTKV_ASSIGN(Tensors tensors, weights.tensors_->placed_on(backend));
    return SharedRowLayer(std::move(tensors), std::move(common), std::move(plan));
  }

  const AttentionConfig& config() const { return common_.config(); }
  std::string_view kernel_name() const { return plan_.kernel_name(); }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// The entries of `LayerArgs::selection` for each token, which are slots of compressed entries; 0
  /// without an indexer.
  int selection_width() const {
    return fields().indexer ? detail::CompressedHistory::list_width(fields(), common_.options())
                            : 0;
  }

  /// Caches the new tokens' rows in `window`, at `args.slots`, and their entries and state in
  /// `args.compressed`. Writes `args.output`. The window needs pages only for the rows that the
  /// step sees.
  Status forward(const CacheView& window, const LayerArgs& args, std::span<std::byte> workspace,
                 Stream stream = {}) const {
    LATENTKV_TRY(detail::check_workspace(workspace, workspace_bytes()));
    LATENTKV_ASSIGN(const int tokens, common_.check(window, args));
    if (tokens == 0) return {};
    LATENTKV_TRY(common_.check_paged_rows(window, args.batch.page_table, args.batch));
    if (common_.reads_indices()) LATENTKV_TRY(common_.check_window_pages(window, args.batch));
    if (has_history()) LATENTKV_TRY(history().check(args, tokens));
    detail::Arena arena(workspace);
    const Scratch scratch = partition(arena, tokens);
    const AttentionArgs attention = attention_args(args, scratch);
    const detail::PaddedAttention padded{common_.backend(), plan_};
    LATENTKV_TRY(padded.check_sizes(window, attention));
    LATENTKV_TRY(common_.check_addresses(args, workspace));
    LATENTKV_TRY(common_.check_agrees(window, args, scratch.common));

    LATENTKV_TRY(common_.set_up_tokens(args, scratch.common, stream));
    LATENTKV_TRY(make_queries(args, scratch, stream));
    LATENTKV_TRY(update_window(window, args, scratch, stream));
    if (has_history()) {
      LATENTKV_TRY(history().update(args, scratch.common, scratch.history, stream));
      LATENTKV_TRY(history().list_entries(args, scratch.query_latent.input(), scratch.common,
                                          scratch.history, stream));
    }
    LATENTKV_TRY(padded.attend(window, attention, tokens, scratch.offsets, scratch.plan, stream));
    return project_output(args, scratch, stream);
  }

  /// Checks every index of a call whose index arrays are in host memory, and that they agree.
  /// `forward` does so itself on a CPU, but cannot on a GPU.
  Status validate(const CacheView& cache, const LayerArgs& args) const {
    LATENTKV_TRY(common_.validate(cache, args));
    return has_history() && args.batch.num_sequences() > 0 ? history().validate(args) : Status();
  }

 private:
  using Tensors = std::shared_ptr<const detail::SharedRowTensors>;

  struct Scratch {
    detail::LayerCommon::Scratch common;
    detail::Rows query_latent;     ///< [tokens, 1, q_lora_rank]
    detail::Rows queries;          ///< [tokens, heads, head_dim]
    OutputView final_queries;      ///< `queries`, or a copy in the kernel's 16-bit type.
    detail::Rows rows;             ///< [tokens, 1, head_dim]
    detail::Rows group_outputs;    ///< [tokens, o_groups, o_lora_rank]
    std::int32_t* window_slots;    ///< [tokens, window_width]
    std::int32_t* window_lengths;  ///< [tokens]
    std::int32_t* offsets;         ///< [sequences + 1]
    std::span<std::byte> plan;
    detail::CompressedHistory::Scratch history;
  };

  SharedRowLayer(Tensors tensors, detail::LayerCommon common, Plan plan)
      : tensors_(std::move(tensors)), common_(std::move(common)), plan_(std::move(plan)) {
    detail::Arena arena;
    partition(arena, 0);
    workspace_bytes_ = arena.bytes();
  }

  /// The width decides where the entries' splits start, so batch invariance needs a fixed one.
  static int window_width(const AttentionConfig& config, const PlanOptions& options) {
    const int window = config.fields().sliding_window;
    return options.batch_invariant ? window : std::min(window, options.max_kv_length);
  }

  const AttentionFields& fields() const { return config().fields(); }
  const AttentionDims& dims() const { return config().dims(); }
  int window_width() const { return window_width(config(), common_.options()); }
  bool has_history() const { return tensors_->compressor.has_value(); }
  detail::CompressedHistory history() const { return {*tensors_, common_}; }

  Scratch partition(detail::Arena& arena, int tokens) const {
    using detail::take_rows;
    const std::int64_t capacity = common_.options().max_query_tokens;
    const auto rows = [&](int heads, int width) {
      return take_rows(arena, common_.options().max_query_tokens, tokens, heads, width);
    };
    Scratch scratch{common_.partition(arena, tokens),
                    rows(1, dims().q_lora_rank),
                    rows(dims().num_heads, dims().head_size()),
                    {},
                    rows(1, dims().head_size()),
                    rows(dims().o_groups, dims().o_lora_rank),
                    arena.take<std::int32_t>(capacity * window_width()),
                    arena.take<std::int32_t>(capacity),
                    arena.take<std::int32_t>(common_.options().max_sequences + 1),
                    detail::take_bytes(arena, plan_.workspace_bytes())};
    scratch.final_queries = scratch.queries.output();
    scratch.final_queries.dtype = detail::PrivateOperations::query_type(plan_);
    if (scratch.final_queries.dtype != DType::f32) {
      scratch.final_queries.data =
          arena.take<std::uint16_t>(capacity * scratch.queries.token_stride);
    }
    if (has_history()) scratch.history = history().partition(arena, tokens);
    return scratch;
  }

  AttentionArgs attention_args(const LayerArgs& args, const Scratch& scratch) const {
    const std::size_t tokens = scratch.rows.tokens;
    const detail::SlotLists lists{{scratch.window_slots, tokens * window_width()},
                                  window_width(),
                                  {scratch.window_lengths, tokens}};
    AttentionArgs attention{
        .batch = args.batch, .mask = lists.as_mask(), .query = scratch.final_queries};
    attention.output = scratch.common.attention_output.output();
    attention.sinks = tensors_->sinks.span();
    if (has_history()) attention.extra = history().keys(args, scratch.history);
    return attention;
  }

  /// RoPE turns a row's last columns.
  Rotation rotation(const detail::Rows& cos_sin) const {
    return detail::rotation_by(cos_sin, fields().rope.layout, dims().head_size() - cos_sin.width);
  }

  RowNorm norm(const detail::SharedArray<float>& weight) const {
    return {NormKind::rms, {weight.data()}, {}, static_cast<float>(fields().latent_norm_eps)};
  }

  Status make_queries(const LayerArgs& args, const Scratch& scratch, Stream stream) const {
    const detail::Projector projector = common_.projector(stream);
    LATENTKV_TRY(projector.project(tensors_->q_a_proj, args.input, scratch.query_latent));
    TransformArgs transform = scratch.query_latent.in_place();
    transform.norm = norm(tensors_->q_a_norm);
    LATENTKV_TRY(common_.backend().transform_rows(transform, stream));
    LATENTKV_TRY(
        projector.project(tensors_->q_b_proj, scratch.query_latent.input(), scratch.queries));
    transform = scratch.queries.in_place();
    transform.output = scratch.final_queries;
    transform.norm = norm(tensors_->head_norm);
    transform.rotation = rotation(scratch.common.cos_sin);
    return common_.backend().transform_rows(transform, stream);
  }

  /// Caches the new rows, and lists those that each query sees.
  Status update_window(const CacheView& window, const LayerArgs& args, const Scratch& scratch,
                       Stream stream) const {
    const int tokens = scratch.rows.tokens;
    LATENTKV_TRY(common_.projector(stream).project(tensors_->kv_proj, args.input, scratch.rows));
    LATENTKV_TRY(common_.cache_shared_rows(
        scratch.rows, tensors_->kv_norm, fields().latent_norm_eps, rotation(scratch.common.cos_sin),
        window, args.slots.first(tokens), stream));
    return common_.operations(stream).list_slots({.batch = args.batch,
                                                  .cache = window,
                                                  .tokens = tokens,
                                                  .tokens_per_row = 1,
                                                  .width = window_width(),
                                                  .slots = scratch.window_slots,
                                                  .lengths = scratch.window_lengths});
  }

  /// The values were rotated as keys, so the output is first rotated back by the query's position.
  Status project_output(const LayerArgs& args, const Scratch& scratch, Stream stream) const {
    const detail::Rows& heads = scratch.common.attention_output;
    const detail::Rows& cos_sin = scratch.common.inverse_cos_sin;
    if (cos_sin.width > 0) {
      TransformArgs rotate = heads.columns(heads.width - cos_sin.width, cos_sin.width).in_place();
      rotate.rotation = detail::rotation_by(cos_sin, fields().rope.layout);
      LATENTKV_TRY(common_.backend().transform_rows(rotate, stream));
    }
    const detail::Projector projector = common_.projector(stream);
    const int groups = dims().o_groups;
    const int rank = dims().o_lora_rank;
    LATENTKV_TRY(projector.multiply(
        {.weights = tensors_->o_a_proj.view().row_window(0, rank),
         .input = InputView::dense(heads.data, DType::f32, groups, tensors_->o_a_proj.inputs()),
         .output = scratch.group_outputs.output(),
         .tokens = heads.tokens,
         .heads = groups,
         .head_row_step = rank}));
    return projector.multiply(
        tensors_->o_b_proj.product(scratch.group_outputs.input(), args.output, heads.tokens));
  }

  Tensors tensors_;  ///< In the back end's memory.
  detail::LayerCommon common_;
  Plan plan_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace latentkv
