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

#include "latentkv/detail/layer/compressed_kv.hpp"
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
    const int entries = detail::CompressedKv::list_width(config.fields(), options);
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
  int selection_width() const { return detail::selection_width(fields(), common_.options()); }

  /// Caches the new tokens' rows in `window`, at `args.slots`, and their entries and state in
  /// `args.compressed`. Writes `args.output`. The window needs pages only for the rows that the
  /// step sees.
  Status forward(const CacheView& window, const LayerArgs& args, std::span<std::byte> workspace,
                 Stream stream = {}) const {
    LATENTKV_TRY(detail::check_workspace(workspace, workspace_bytes()));
    detail::Arena arena(workspace);
    LATENTKV_ASSIGN(const detail::LayerStep step,
                    common_.begin_step(plan_.layout(), window, args, workspace, arena, stream));
    if (step.tokens == 0) return {};
    const detail::LayerOps& ops = step.ops;
    const Scratch scratch = partition(arena, step.tokens);
    LATENTKV_TRY(
        ops.multiply({detail::projection(tensors_->q_a_proj, args.input, scratch.query_latent),
                      detail::projection(tensors_->kv_proj, args.input, scratch.rows)}));
    AttentionArgs attention = attention_args(args, scratch);
    LATENTKV_TRY(make_queries(step, ops.pad(attention, step.tokens, scratch.offsets), scratch));
    LATENTKV_TRY(update_window(step, window, args, scratch));
    if (has_compressed_kv()) {
      LATENTKV_TRY(compressed_kv().update(step, args, scratch.compressed));
      LATENTKV_TRY(compressed_kv().list_entries(step, args, scratch.query_latent.input(),
                                                scratch.compressed));
    }
    LATENTKV_TRY(ops.attend(plan_, window, attention, scratch.plan, step.shared_plan));
    return project_output(step, args.output, scratch);
  }

  /// Checks every index of a call whose index arrays are in host memory, and that they agree.
  /// `forward` does so itself on a CPU, but cannot on a GPU.
  Status validate(const CacheView& cache, const LayerArgs& args) const {
    return common_.validate(plan_.layout(), cache, args);
  }

 private:
  friend class StepSchedule;

  using Tensors = std::shared_ptr<const detail::SharedRowTensors>;

  struct Scratch {
    detail::Rows query_latent;     ///< [tokens, 1, q_lora_rank]
    detail::Rows queries;          ///< [tokens, heads, head_dim]
    OutputView final_queries;      ///< `queries`, or a copy in the kernel's 16-bit type.
    detail::Rows rows;             ///< [tokens, 1, head_dim], in f32: the cache write rounds them.
    detail::Rows head_outputs;     ///< [tokens, heads, head_dim]
    detail::Rows group_outputs;    ///< [tokens, o_groups, o_lora_rank]
    std::int32_t* window_slots;    ///< [tokens, window_width]
    std::int32_t* window_lengths;  ///< [tokens]
    std::int32_t* offsets;         ///< [sequences + 1]
    std::span<std::byte> plan;
    detail::CompressedKv::Scratch compressed;
  };

  SharedRowLayer(Tensors tensors, detail::LayerCommon common, Plan plan)
      : tensors_(std::move(tensors)), common_(std::move(common)), plan_(std::move(plan)) {
    detail::Arena arena = common_.measuring_arena();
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
  const Plan& plan() const { return plan_; }
  int window_width() const { return window_width(config(), common_.options()); }
  bool has_compressed_kv() const { return tensors_->compressor.has_value(); }
  detail::CompressedKv compressed_kv() const { return {*tensors_, common_}; }

  Scratch partition(detail::Arena& arena, int tokens) const {
    using detail::take_rows;
    const std::int64_t capacity = common_.options().max_query_tokens;
    const DType type = common_.ops().activation_type();
    const auto rows = [&](int heads, int width) {
      return take_rows(arena, common_.options().max_query_tokens, tokens, heads, width, type);
    };
    Scratch scratch{
        rows(1, dims().q_lora_rank),
        rows(dims().num_heads, dims().head_size()),
        {},
        take_rows(arena, common_.options().max_query_tokens, tokens, 1, dims().head_size()),
        rows(dims().num_heads, dims().value_dim()),
        rows(dims().o_groups, dims().o_lora_rank),
        arena.take<std::int32_t>(capacity * window_width()),
        arena.take<std::int32_t>(capacity),
        arena.take<std::int32_t>(common_.options().max_sequences + 1),
        detail::take_bytes(arena, plan_.workspace_bytes())};
    scratch.final_queries = scratch.queries.output();
    if (type == DType::f32) scratch.final_queries.dtype = detail::LayerOps::query_type(plan_);
    if (scratch.final_queries.dtype != type) {
      scratch.final_queries.data =
          arena.take<std::uint16_t>(capacity * scratch.queries.view.token_stride);
    }
    if (has_compressed_kv()) scratch.compressed = compressed_kv().partition(arena, tokens);
    return scratch;
  }

  AttentionArgs attention_args(const LayerArgs& args, const Scratch& scratch) const {
    const std::size_t tokens = scratch.rows.tokens;
    const detail::SparseIndices lists{{scratch.window_slots, tokens * window_width()},
                                      window_width(),
                                      {scratch.window_lengths, tokens}};
    AttentionArgs attention{
        .batch = args.batch, .mask = lists.as_mask(), .query = scratch.final_queries};
    attention.output = scratch.head_outputs.output();
    attention.sinks = tensors_->sinks.span();
    if (has_compressed_kv()) attention.extra = compressed_kv().keys(args, scratch.compressed);
    return attention;
  }

  /// RoPE turns a row's last columns.
  Rotation rotation(const detail::Rows& cos_sin) const {
    return detail::rotation_by(cos_sin, fields().rope.layout, dims().head_size() - cos_sin.width);
  }

  RowNorm norm(const detail::SharedArray<float>& weight) const {
    return detail::rms_norm(weight, fields().latent_norm_eps);
  }

  /// Takes the query latent to the final queries, and runs `padding` beside the last step.
  Status make_queries(const detail::LayerStep& step, const detail::PaddingArgs& padding,
                      const Scratch& scratch) const {
    TransformArgs latent_norm = scratch.query_latent.in_place();
    latent_norm.norm = norm(tensors_->q_a_norm);
    LATENTKV_TRY(step.ops.transform(latent_norm));
    LATENTKV_TRY(step.ops.multiply(
        {detail::projection(tensors_->q_b_proj, scratch.query_latent.input(), scratch.queries)}));
    detail::FusedOps finish;
    finish.transform = scratch.queries.in_place();
    finish.transform.output = scratch.final_queries;
    finish.transform.norm = norm(tensors_->head_norm);
    finish.transform.rotation = rotation(step.tables.cos_sin);
    finish.padding = padding;
    return step.ops.run(finish);
  }

  /// Caches the new rows, and lists those that each query sees.
  Status update_window(const detail::LayerStep& step, const CacheView& window,
                       const LayerArgs& args, const Scratch& scratch) const {
    LATENTKV_TRY(detail::cache_shared_rows(step.ops, scratch.rows, norm(tensors_->kv_norm),
                                           rotation(step.tables.cos_sin), window,
                                           args.slots.first(step.tokens)));
    return step.ops.backend().build_window_indices({.batch = args.batch,
                                                    .cache = window,
                                                    .tokens = step.tokens,
                                                    .tokens_per_row = 1,
                                                    .width = window_width(),
                                                    .slots = scratch.window_slots,
                                                    .lengths = scratch.window_lengths},
                                                   step.ops.stream());
  }

  /// The values were rotated as keys, so the output is first rotated back by the query's position.
  Status project_output(const detail::LayerStep& step, OutputView output,
                        const Scratch& scratch) const {
    const detail::Rows& heads = scratch.head_outputs;
    const detail::Rows& cos_sin = step.tables.inverse_cos_sin;
    if (cos_sin.width > 0) {
      TransformArgs rotate = heads.columns(heads.width - cos_sin.width, cos_sin.width).in_place();
      rotate.rotation = detail::rotation_by(cos_sin, fields().rope.layout);
      LATENTKV_TRY(step.ops.transform(rotate));
    }
    const int groups = dims().o_groups;
    const int rank = dims().o_lora_rank;
    InputView by_group = heads.input();
    by_group.head_stride = tensors_->o_a_proj.inputs();
    LATENTKV_TRY(step.ops.multiply({{.weights = tensors_->o_a_proj.view().row_window(0, rank),
                                     .input = by_group,
                                     .output = scratch.group_outputs.output(),
                                     .tokens = step.tokens,
                                     .heads = groups,
                                     .head_row_step = rank}}));
    return step.ops.multiply(
        {tensors_->o_b_proj.product(scratch.group_outputs.input(), output, step.tokens)});
  }

  Tensors tensors_;  ///< In the back end's memory.
  detail::LayerCommon common_;
  Plan plan_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace latentkv
