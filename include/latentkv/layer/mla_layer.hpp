// A whole MLA module, for every family: the config's options say which steps run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "latentkv/cache/index_layout.hpp"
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
    inner.plan.max_query_tokens = LatentAttention::slice_capacity(
        *backend, LatentAttention::kExpandedRows, config.dims().num_heads, options.plan);
    if (const std::optional<IndexerConfig>& indexer = config.fields().indexer) {
      inner.plan.mask = MaskKind::sparse;
      inner.plan.max_kv_length = detail::SelectionShape::of(*indexer, options.plan).width;
    }
    LATENTKV_ASSIGN(const AttentionShape shape, config.expanded_shape());
    LATENTKV_ASSIGN(LatentAttention attention,
                    LatentAttention::create(backend, shape, config.dims().kv_lora_rank, inner));
    LATENTKV_ASSIGN(Tensors tensors, weights.tensors_->placed_on(backend));
    return MlaLayer(std::move(tensors), std::move(common), std::move(attention));
  }

  const AttentionConfig& config() const { return common_.config(); }
  /// The kernel that decoding runs.
  std::string_view kernel_name() const { return attention_.kernel_name(); }

  /// The entries of `LayerArgs::selection` for each token; 0 without sparse attention.
  int selection_width() const {
    const std::optional<IndexerConfig>& indexer = config().fields().indexer;
    return indexer ? detail::SelectionShape::of(*indexer, common_.options()).width : 0;
  }

  /// The size of a call's workspace, at any alignment. Layers that run one after another may share
  /// one workspace.
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// Caches the batch's new tokens at `args.slots` and writes `args.output`. A module that shares a
  /// cache only reads `cache`, so its source must have run the step already.
  Status forward(const CacheView& cache, const LayerArgs& args, std::span<std::byte> workspace,
                 Stream stream = {}) const {
    LATENTKV_TRY(detail::check_workspace(workspace, workspace_bytes()));
    LATENTKV_ASSIGN(const int tokens, common_.check(cache, args));
    if (tokens == 0) return {};
    detail::Arena arena(workspace);
    const Scratch scratch = partition(arena, tokens);
    if (selection_width() > 0) LATENTKV_TRY(check_sparse(cache, args, tokens));
    const AttentionArgs attention = attention_args(args, scratch);
    LATENTKV_TRY(common_.check_addresses(args, workspace));
    LATENTKV_TRY(common_.set_up_tokens(args, scratch.common, stream));
    // The indexer has not written its selection yet, so only sizes are checked here. `check_sparse`
    // has checked the pages that the selection comes from.
    LATENTKV_TRY(tensors_->indexer
                     ? attention_.padded().check_sizes(cache, attention)
                     : attention_.check_call(cache, tensors_->kv_b_proj.view(), attention, tokens,
                                             common_.options().max_query_tokens));
    LATENTKV_TRY(common_.check_agrees(cache, args, scratch.common));

    if (tensors_->q_a_proj) LATENTKV_TRY(make_query_latent(args, scratch, stream));
    if (tensors_->kv_a_proj) LATENTKV_TRY(cache_latents(cache, args, scratch, stream));
    if (tensors_->indexer) {
      LATENTKV_TRY(indexer().select(args, scratch.query_latent.input(), scratch.common,
                                    scratch.indexer, selection(args, scratch).data(), stream));
    }
    return tokens <= slice_capacity()
               ? attend(cache, args, attention, {.end_token = tokens}, scratch, stream)
               : attend_in_slices(cache, args, attention, scratch, stream);
  }

  /// Checks every index of a call whose index arrays are in host memory, and that they agree.
  /// `forward` does so itself on a CPU, but cannot on a GPU.
  Status validate(const CacheView& cache, const LayerArgs& args) const {
    return common_.validate(cache, args);
  }

 private:
  using Tensors = std::shared_ptr<const detail::MlaTensors>;

  struct Scratch {
    detail::LayerCommon::Scratch common;
    /// [tokens, 1, q_lora_rank], normalised. The raw latent follows if the gate reads it.
    detail::Rows query_latent;
    /// [tokens, heads, nope + rope], each row followed by its gate logits if the query projection
    /// makes them. Like the heads' outputs, it holds one slice of the step at a time.
    detail::Rows queries;
    detail::Rows latents;  ///< [tokens, 1, rank + rope]
    std::span<std::byte> attention;
    detail::SliceArrays slice;
    detail::Rows input_copy;  ///< [tokens, 1, input width], if slices read the input.
    detail::Indexer::Scratch indexer;
    std::int32_t* selection;  ///< [tokens, selection_width]
  };

  MlaLayer(Tensors tensors, detail::LayerCommon common, LatentAttention attention)
      : tensors_(std::move(tensors)), common_(std::move(common)), attention_(std::move(attention)) {
    detail::Arena arena;
    partition(arena, 0);
    workspace_bytes_ = arena.bytes();
  }

  const AttentionFields& fields() const { return config().fields(); }
  const AttentionDims& dims() const { return config().dims(); }
  int slice_capacity() const { return attention_.max_query_tokens_; }
  bool slices_read_input() const {
    const bool has_slices = slice_capacity() < common_.options().max_query_tokens;
    return has_slices && (!tensors_->q_a_proj || tensors_->output.gate);
  }
  bool gates_from_query() const { return fields().output_gate == OutputGate::from_query; }

  detail::Indexer indexer() const { return {*fields().indexer, *tensors_->indexer, common_}; }

  Scratch partition(detail::Arena& arena, int tokens) const {
    const int capacity = common_.options().max_query_tokens;
    const int heads = dims().num_heads;
    const int latent_width = tensors_->q_a_proj ? tensors_->query.inputs() : 0;
    Scratch scratch{common_.partition(arena, tokens, slice_capacity()),
                    detail::take_rows(arena, capacity, tokens, 1, latent_width),
                    detail::take_rows(arena, slice_capacity(), tokens, heads,
                                      tensors_->query.outputs() / heads),
                    detail::take_rows(arena, capacity, tokens, 1, dims().head_size()),
                    detail::take_bytes(arena, attention_.workspace_bytes()),
                    detail::SliceArrays::take(arena, common_.options().max_sequences),
                    detail::take_rows(arena, capacity, tokens, 1,
                                      slices_read_input() ? fields().input_width() : 0)};
    if (tensors_->indexer) {
      scratch.indexer = indexer().partition(arena, tokens);
      scratch.selection = arena.take<std::int32_t>(std::int64_t{capacity} * selection_width());
    }
    return scratch;
  }

  /// The sparse kernel reads no page table, so what the indexer reads is checked here.
  Status check_sparse(const CacheView& cache, const LayerArgs& args, int tokens) const {
    using namespace detail;
    if (!tensors_->indexer || !args.selection.empty()) {
      LATENTKV_TRY(
          check_size("selection", args.selection.size(), std::int64_t{tokens} * selection_width()));
    }
    if (!tensors_->indexer) return {};
    if (!args.index_cache) return invalid("index_cache is absent, but the module has an indexer");
    const CacheView& keys = *args.index_cache;
    LATENTKV_ASSIGN(const RowLayout layout, index_layout(*fields().indexer, keys.layout.format()));
    LATENTKV_TRY(check_index_cache(keys, layout, cache));
    LATENTKV_TRY(common_.check_paged_rows(cache, args.batch.page_table, args.batch));
    if (!common_.reads_indices()) return {};
    return check_mask_and_pages(common_.options(), cache, {.batch = args.batch});
  }

  /// The caller's selection array if there is one, or else the workspace's.
  std::span<std::int32_t> selection(const LayerArgs& args, const Scratch& scratch) const {
    const std::size_t entries =
        static_cast<std::size_t>(scratch.queries.tokens) * selection_width();
    return {args.selection.empty() ? scratch.selection : args.selection.data(), entries};
  }

  AttentionArgs attention_args(const LayerArgs& args, const Scratch& scratch) const {
    MaskData mask = common_.mask(args, scratch.common);
    if (fields().indexer) {
      mask = {.sparse_slots = selection(args, scratch), .sparse_width = selection_width()};
    }
    return {.batch = args.batch,
            .mask = mask,
            .query = scratch.queries.input(),
            .query_rope = scratch.queries.input().from(0, 0, dims().qk_nope_head_dim),
            .output = scratch.common.attention_output.output(),
            .sinks = tensors_->output.sinks.span()};
  }

  RowNorm latent_norm(const detail::SharedArray<float>& weight) const {
    return {NormKind::rms, {weight.data()}, {}, static_cast<float>(fields().latent_norm_eps)};
  }

  Status make_query_latent(const LayerArgs& args, const Scratch& scratch, Stream stream) const {
    const int rank = dims().q_lora_rank;
    const detail::Rows normalised = scratch.query_latent.columns(0, rank);
    const detail::Rows raw = scratch.query_latent.columns(gates_from_query() ? rank : 0, rank);
    LATENTKV_TRY(common_.projector(stream).project(*tensors_->q_a_proj, args.input, raw));
    TransformArgs norm = normalised.in_place();
    norm.input = raw.input();
    norm.norm = latent_norm(tensors_->q_a_norm);
    return common_.backend().transform_rows(norm, stream);
  }

  /// Makes the slice's queries, attends, and writes its output. `attention` is the slice's.
  Status attend(const CacheView& cache, LayerArgs args, const AttentionArgs& attention,
                const detail::BatchSlice& slice, const Scratch& scratch, Stream stream) const {
    const int first = slice.first_token;
    args.input = args.input.from(first);
    args.output = args.output.from(first);
    const detail::LayerCommon::Scratch common = scratch.common.slice(first, slice.tokens());
    const detail::Rows projected = scratch.queries.token_range(0, slice.tokens());
    const InputView source =
        tensors_->q_a_proj ? scratch.query_latent.input().from(first) : args.input;
    LATENTKV_TRY(common_.projector(stream).project(tensors_->query, source, projected));
    const detail::Rows queries = projected.columns(0, dims().qk_head_dim());
    LATENTKV_TRY(common_.scale_heads(queries, tensors_->query_scale, common, stream));
    LATENTKV_TRY(
        common_.rotate_and_scale_queries(queries, dims().qk_nope_head_dim, common, stream));

    LATENTKV_TRY(attention_.attend_checked(cache, tensors_->kv_b_proj.view(), attention,
                                           slice.tokens(), scratch.attention, stream));
    if (gates_from_query()) {
      const detail::Rows gate = projected.columns(dims().qk_head_dim(), dims().value_dim());
      LATENTKV_TRY(common_.apply_gate(common.attention_output, gate, stream));
    }
    return common_.project_output(tensors_->output, args, common, stream);
  }

  Status attend_in_slices(const CacheView& cache, LayerArgs args, const AttentionArgs& attention,
                          const Scratch& scratch, Stream stream) const {
    // An output with wider rows, in the input's memory, would overwrite the next slice's input.
    if (slices_read_input()) {
      TransformArgs copy = scratch.input_copy.in_place();
      copy.input = std::exchange(args.input, scratch.input_copy.input());
      LATENTKV_TRY(common_.backend().transform_rows(copy, stream));
    }
    const Batch& batch = args.batch;
    detail::BatchSlice slice;
    while ((slice = slice.next(batch, batch.num_sequences(), slice_capacity())).tokens() > 0) {
      AttentionArgs part = attention;
      scratch.slice.narrow(part, attention_.mask(), slice);
      LATENTKV_TRY(attend(cache, args, part, slice, scratch, stream));
    }
    return {};
  }

  Status cache_latents(const CacheView& cache, const LayerArgs& args, const Scratch& scratch,
                       Stream stream) const {
    LATENTKV_TRY(
        common_.projector(stream).project(*tensors_->kv_a_proj, args.input, scratch.latents));
    if (fields().rope_key_norm) {
      TransformArgs norm =
          scratch.latents.columns(dims().kv_lora_rank, dims().rope_dim()).in_place();
      norm.norm = latent_norm(tensors_->rope_key_norm);
      LATENTKV_TRY(common_.backend().transform_rows(norm, stream));
    }
    const LatentRows rows{.latent = scratch.latents.input(),
                          .rope = scratch.latents.input().from(0, 0, dims().kv_lora_rank),
                          .norm = latent_norm(tensors_->kv_a_norm),
                          .rotation = common_.rotation(scratch.common),
                          .scale = static_cast<float>(fields().latent_scale)};
    return common_.backend().write_latents(cache, args.slots.first(scratch.latents.tokens), rows,
                                           stream);
  }

  Tensors tensors_;  ///< In the back end's memory.
  detail::LayerCommon common_;
  LatentAttention attention_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace latentkv
