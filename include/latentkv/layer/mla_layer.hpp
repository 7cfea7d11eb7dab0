// A whole MLA module, for every family: the config's options say which steps run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "latentkv/detail/layer/indexer.hpp"
#include "latentkv/detail/layer/layer_common.hpp"
#include "latentkv/layer/latent_attention.hpp"

namespace latentkv {

/// Projections, norms, RoPE, cache write, key selection, attention, gate and output projection.
/// Immutable; concurrent calls need separate workspaces. After `create`, no successful call
/// allocates, and a failed one has written to the workspace only.
class MlaLayer {
 public:
  /// For a device, uploads the weights, unless another layer on `backend` already has them. The
  /// layer does not keep their host copy alive.
  static Result<MlaLayer> create(const BackendPtr& backend, const MlaWeights& weights,
                                 const MlaOptions& options) {
    const AttentionConfig& config = weights.config();
    LATENTKV_ASSIGN(detail::LayerCommon common,
                    detail::LayerCommon::create(backend, config, options.plan,
                                                weights.tensors_->on_host().rope_alpha));
    MlaOptions inner = options;
    inner.plan = common.attention_options();
    inner.plan.max_query_tokens = detail::max_micro_batch(common.ops(), config.dims().num_heads,
                                                          options.plan.max_query_tokens);
    if (config.fields().indexer) {
      inner.plan.mask = MaskKind::sparse;
      inner.plan.max_kv_length = detail::selection_width(config.fields(), options.plan);
    }
    LATENTKV_ASSIGN(const AttentionShape shape, config.expanded_shape());
    LATENTKV_ASSIGN(
        Attention attention,
        detail::make_mla_attention(backend, common.ops(), shape, config.dims().kv_lora_rank, inner,
                                   config.fields().sliding_window));
    LATENTKV_ASSIGN(Tensors tensors, weights.tensors_->placed_on(backend));
    return MlaLayer(std::move(tensors), std::move(common), std::move(attention),
                    inner.plan.max_query_tokens);
  }

  const AttentionConfig& config() const { return common_.config(); }
  /// The kernel that decoding runs.
  std::string_view kernel_name() const { return attention_->kernel_name(); }

  /// The entries of `LayerArgs::selection` for each token; 0 without sparse attention.
  int selection_width() const { return detail::selection_width(fields(), common_.options()); }

  /// The size of a call's workspace, at any alignment. Layers that run one after another may share
  /// one workspace.
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// Caches the batch's new tokens at `args.slots` and writes `args.output`. A module that shares a
  /// cache only reads `cache`, so its source must have run the step already.
  Status forward(const CacheView& cache, const LayerArgs& args, std::span<std::byte> workspace,
                 Stream stream = {}) const {
    LATENTKV_TRY(detail::check_workspace(workspace, workspace_bytes()));
    detail::Arena arena(workspace);
    LATENTKV_ASSIGN(const detail::LayerStep step,
                    common_.begin_step(plan().layout(), cache, args, workspace, arena, stream));
    if (step.tokens == 0) return {};
    const Scratch scratch = partition(arena, step.tokens);
    const AttentionArgs attention = attention_args(step, args, scratch);
    LATENTKV_TRY(attention_->check(attention));

    LATENTKV_TRY(project_latents(step, args.input, scratch));
    const detail::FusedOps latent_ops = finish_latents(step, cache, args, scratch);
    const bool is_one_batch = step.tokens <= max_micro_batch_;
    if (is_one_batch && !tensors_->indexer) {
      return attend(step, cache, args, attention, latent_ops, scratch);
    }
    LATENTKV_TRY(step.ops.run(latent_ops));
    if (tensors_->indexer) {
      LATENTKV_TRY(indexer().select(step, args, scratch.query_latent.input(), scratch.indexer,
                                    selection(args, scratch).data()));
    }
    return is_one_batch ? attend(step, cache, args, attention, {}, scratch)
                        : attend_in_micro_batches(step, cache, args, attention, scratch);
  }

  /// Checks every index of a call whose index arrays are in host memory, and that they agree.
  /// `forward` does so itself on a CPU, but cannot on a GPU.
  Status validate(const CacheView& cache, const LayerArgs& args) const {
    return common_.validate(plan().layout(), cache, args);
  }

 private:
  friend class StepSchedule;

  using Tensors = std::shared_ptr<const detail::MlaTensors>;
  using Attention = std::shared_ptr<const detail::MlaAttention>;

  struct Scratch {
    /// [tokens, 1, q_lora_rank]. The latent before its norm follows, if the gate reads it.
    detail::Rows query_latent;
    detail::Rows latents;  ///< [tokens, 1, rank + rope], in f32: the cache write rounds them.
    /// [tokens, heads, nope + rope], each row followed by its gate logits if the query projection
    /// makes them. Like `heads`, it holds one micro-batch at a time.
    detail::Rows queries;
    detail::HeadOutputs heads;
    float* head_scales;  ///< [tokens, heads], for a learned query scale.
    std::span<std::byte> attention;
    detail::MicroBatchArrays micro_batch;
    detail::Rows input_copy;  ///< [tokens, 1, input width], if micro-batches read the input.
    detail::Indexer::Scratch indexer;
    std::int32_t* selection;  ///< [tokens, selection_width]
  };

  MlaLayer(Tensors tensors, detail::LayerCommon common, Attention attention, int max_micro_batch)
      : tensors_(std::move(tensors)),
        common_(std::move(common)),
        attention_(std::move(attention)),
        max_micro_batch_(max_micro_batch),
        attention_bytes_(attention_->workspace_bytes()) {
    detail::Arena arena = common_.measuring_arena();
    partition(arena, 0);
    workspace_bytes_ = arena.bytes();
  }

  const AttentionFields& fields() const { return config().fields(); }
  const AttentionDims& dims() const { return config().dims(); }
  const Plan& plan() const { return attention_->absorbed_plan(); }
  bool micro_batches_read_input() const {
    const bool has_several = max_micro_batch_ < common_.options().max_query_tokens;
    return has_several && (!tensors_->q_a_proj || tensors_->output.gate);
  }
  bool gates_from_query() const { return fields().output_gate == OutputGate::from_query; }

  detail::Indexer indexer() const { return {*fields().indexer, *tensors_->indexer, common_}; }

  Scratch partition(detail::Arena& arena, int tokens) const {
    using detail::take_rows;
    const int capacity = common_.options().max_query_tokens;
    const DType type = common_.ops().activation_type();
    const int heads = dims().num_heads;
    const int latent_width = tensors_->q_a_proj ? tensors_->query.inputs() : 0;
    const int copied_width = micro_batches_read_input() ? fields().input_width() : 0;
    Scratch scratch{
        take_rows(arena, capacity, tokens, 1, latent_width, type),
        take_rows(arena, capacity, tokens, 1, dims().head_size()),
        take_rows(arena, max_micro_batch_, tokens, heads, tensors_->query.outputs() / heads, type),
        detail::HeadOutputs::take(arena, fields(), max_micro_batch_, tokens, type),
        arena.take<float>(fields().learned_query_scale ? max_micro_batch_ * heads : 0),
        detail::take_bytes(arena, attention_bytes_),
        detail::MicroBatchArrays::take(arena, common_.options().max_sequences),
        take_rows(arena, capacity, tokens, 1, copied_width)};
    if (tensors_->indexer) {
      scratch.indexer = indexer().partition(arena, tokens);
      scratch.selection = arena.take<std::int32_t>(std::int64_t{capacity} * selection_width());
    }
    return scratch;
  }

  /// The caller's selection array if there is one, or else the workspace's.
  std::span<std::int32_t> selection(const LayerArgs& args, const Scratch& scratch) const {
    const std::size_t entries =
        static_cast<std::size_t>(scratch.queries.tokens) * selection_width();
    return {args.selection.empty() ? scratch.selection : args.selection.data(), entries};
  }

  AttentionArgs attention_args(const detail::LayerStep& step, const LayerArgs& args,
                               const Scratch& scratch) const {
    MaskData mask = step.tables.mask(fields(), args);
    if (fields().indexer) {
      mask = {.sparse_slots = selection(args, scratch), .sparse_width = selection_width()};
    }
    return {.batch = args.batch,
            .mask = mask,
            .query = scratch.queries.input(),
            .query_rope = scratch.queries.input().from(0, 0, dims().qk_nope_head_dim),
            .output = scratch.heads.values.output(),
            .sinks = tensors_->output.sinks.span()};
  }

  RowNorm latent_norm(const detail::SharedArray<float>& weight) const {
    return detail::rms_norm(weight, fields().latent_norm_eps);
  }

  detail::Rows raw_query_latent(const Scratch& scratch) const {
    const int rank = dims().q_lora_rank;
    return scratch.query_latent.columns(gates_from_query() ? rank : 0, rank);
  }

  /// Runs `q_a_proj` and `kv_a_proj_with_mqa`, those that the module has.
  Status project_latents(const detail::LayerStep& step, InputView input,
                         const Scratch& scratch) const {
    ProductArgs products[2];
    std::size_t count = 0;
    if (tensors_->q_a_proj) {
      products[count++] = detail::projection(*tensors_->q_a_proj, input, raw_query_latent(scratch));
    }
    if (tensors_->kv_a_proj) {
      products[count++] = detail::projection(*tensors_->kv_a_proj, input, scratch.latents);
    }
    LATENTKV_TRY(step.ops.run({.products = {products, count}}));
    if (!tensors_->kv_a_proj || !fields().rope_key_norm) return {};
    TransformArgs norm = scratch.latents.columns(dims().kv_lora_rank, dims().rope_dim()).in_place();
    norm.norm = latent_norm(tensors_->rope_key_norm);
    return step.ops.transform(norm);
  }

  /// The query latent's norm and the cache write. They may run with the query projection.
  detail::FusedOps finish_latents(const detail::LayerStep& step, const CacheView& cache,
                                  const LayerArgs& args, const Scratch& scratch) const {
    detail::FusedOps ops;
    if (tensors_->q_a_proj) {
      ops.input_norm = scratch.query_latent.columns(0, dims().q_lora_rank).in_place();
      ops.input_norm.input = raw_query_latent(scratch).input();
      ops.input_norm.norm = latent_norm(tensors_->q_a_norm);
    }
    if (tensors_->kv_a_proj) {
      ops.write = {&cache,
                   args.slots.first(step.tokens),
                   {.latent = scratch.latents.input(),
                    .rope = scratch.latents.input().from(0, 0, dims().kv_lora_rank),
                    .norm = latent_norm(tensors_->kv_a_norm),
                    .rotation = detail::rotation_by(step.tables.cos_sin, fields().rope.layout),
                    .scale = static_cast<float>(fields().latent_scale)}};
    }
    return ops;
  }

  /// Makes the queries, together with `fused`, attends, and writes the output.
  Status attend(const detail::LayerStep& step, const CacheView& cache, const LayerArgs& args,
                const AttentionArgs& attention, detail::FusedOps fused,
                const Scratch& scratch) const {
    const detail::LayerOps& ops = step.ops;
    const InputView source = tensors_->q_a_proj ? scratch.query_latent.input() : args.input;
    const ProductArgs projection = detail::projection(tensors_->query, source, scratch.queries);
    fused.products = {&projection, 1};
    LATENTKV_TRY(ops.run(fused));
    const detail::Rows queries = scratch.queries.columns(0, dims().qk_head_dim());
    LATENTKV_TRY(
        detail::scale_heads(ops, queries, tensors_->query_scale, step.tables, scratch.head_scales));
    TransformArgs rope =
        detail::query_transform(fields(), queries, dims().qk_nope_head_dim, step.tables);
    // A scale also changes the columns that attention's first matmul reads, so it cannot wait.
    if (detail::scales_queries(fields())) LATENTKV_TRY(ops.transform(std::exchange(rope, {})));

    LATENTKV_TRY(attention_->attend(
        ops, {cache, tensors_->kv_b_proj.view(), attention, step.tokens, rope, step.shared_plan},
        detail::Arena(scratch.attention)));
    if (gates_from_query()) {
      const detail::Rows gate = scratch.queries.columns(dims().qk_head_dim(), dims().value_dim());
      LATENTKV_TRY(detail::apply_gate(ops, scratch.heads.values, gate));
    }
    return scratch.heads.project(ops, tensors_->output, args.input, args.output);
  }

  Status attend_in_micro_batches(const detail::LayerStep& step, const CacheView& cache,
                                 const LayerArgs& args, const AttentionArgs& attention,
                                 const Scratch& scratch) const {
    // An output with wider rows, in the input's memory, would overwrite the next micro-batch's
    // input.
    InputView input = args.input;
    if (micro_batches_read_input()) {
      TransformArgs copy = scratch.input_copy.in_place();
      copy.input = std::exchange(input, scratch.input_copy.input());
      LATENTKV_TRY(step.ops.transform(copy));
    }
    const Batch& batch = args.batch;
    detail::MicroBatch micro;
    while ((micro = micro.next(batch, batch.num_sequences(), max_micro_batch_)).tokens() > 0) {
      const int first = micro.first_token;
      const int tokens = micro.tokens();
      LayerArgs own_args = args;
      own_args.input = input.from(first);
      own_args.output = args.output.from(first);
      AttentionArgs own_attention = attention;
      scratch.micro_batch.narrow(own_attention, plan().options().mask, micro);
      Scratch own_scratch = scratch;
      own_scratch.query_latent = scratch.query_latent.token_range(first, tokens);
      own_scratch.queries = scratch.queries.token_range(0, tokens);
      own_scratch.heads = scratch.heads.first(tokens);
      LATENTKV_TRY(attend({step.ops, tokens, step.tables.token_range(first, tokens)}, cache,
                          own_args, own_attention, {}, own_scratch));
    }
    return {};
  }

  Tensors tensors_;  ///< In the back end's memory.
  detail::LayerCommon common_;
  Attention attention_;
  int max_micro_batch_;  ///< In tokens.
  std::size_t attention_bytes_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace latentkv
