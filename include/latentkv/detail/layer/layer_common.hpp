// What the layers have in common: checks, RoPE, sliding windows, gate and output.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/attention/plan.hpp"
#include "latentkv/detail/attention/check_step.hpp"
#include "latentkv/detail/cache/lookback.hpp"
#include "latentkv/detail/cache/part.hpp"
#include "latentkv/detail/layer/placement.hpp"
#include "latentkv/detail/layer/private_operations.hpp"
#include "latentkv/detail/layer/rows.hpp"
#include "latentkv/detail/layer/workspace.hpp"
#include "latentkv/layer/layer_args.hpp"
#include "latentkv/layer/rope_table.hpp"

namespace latentkv::detail {

/// Runs the weight matmuls of one call.
struct Projector {
  const Backend& backend;
  bool batch_invariant;
  Stream stream;

  Status multiply(ProductArgs product) const {
    product.batch_invariant = batch_invariant;
    return backend.multiply(product, stream);
  }

  /// A token's heads must be contiguous in `output`; its token stride is free.
  Status project(const Linear& linear, InputView input, const Rows& output) const {
    return multiply(linear.product(input, output.output(), output.tokens));
  }
};

/// Rotates each token by its own row of `cos_sin`. Nothing is rotated if `cos_sin` is 0 wide.
inline Rotation rotation_by(const Rows& cos_sin, RopeLayout layout, int first_column = 0) {
  if (layout == RopeLayout::none || cos_sin.width == 0) return {};
  return {.layout = layout,
          .cos_sin = cos_sin.input(),
          .table_rows = cos_sin.tokens,
          .width = cos_sin.width,
          .first_column = first_column};
}

/// An indexer's keys lie on the same pages as the `rows` that it selects.
inline Status check_index_cache(const CacheView& keys, const RowLayout& layout,
                                const CacheView& rows) {
  LATENTKV_TRY(check_layout("index_cache.layout", keys.layout, layout));
  LATENTKV_TRY(check_cache(keys).with_context("index_cache"));
  LATENTKV_TRY(
      check_range("index_cache.page_size", keys.page_size, rows.page_size, rows.page_size));
  return check_range("index_cache.num_pages", keys.num_pages, rows.num_pages, kMaxCount);
}

class LayerCommon {
 public:
  struct Scratch {
    Rows cos_sin;           ///< [tokens, 1, rotated columns]
    Rows attention_output;  ///< [tokens, heads, v]
    Rows gate;              ///< [tokens, heads, v or 1], if the gate is a projection of the input.
    KeyRange* windows;      ///< [tokens]
    float* query_scales;    ///< [tokens]
    // For a learned query scale, of the module or of its indexer.
    Rows log_positions;  ///< [tokens, 1, 1]: 1 + ln(position + 1).
    float* head_scales;  ///< [tokens, heads]
    // For a shared row, as `cos_sin`; otherwise 0 wide.
    Rows inverse_cos_sin;
    Rows entry_cos_sin;  ///< For the first position of the entry that the token would complete.
    std::int64_t* sorted_slots;  ///< [tokens]

    /// For `count` tokens from `first`. The heads' outputs and gates hold only one slice at a time.
    Scratch slice(int first, int count) const {
      Scratch part = *this;
      part.cos_sin = cos_sin.token_range(first, count);
      part.attention_output.tokens = part.gate.tokens = count;
      part.query_scales += first;
      part.log_positions = log_positions.token_range(first, count);
      return part;
    }
  };

  /// `options` are the layer's; `attention_options` derives those of its attention.
  /// `rope_alpha` is as for `RopeTable::with_learned_frequencies`, or empty.
  static Result<LayerCommon> create(BackendPtr backend, const AttentionConfig& config,
                                    const PlanOptions& options,
                                    std::span<const float> rope_alpha = {}) {
    if (backend == nullptr) return invalid("backend is null");
    LATENTKV_TRY(check_plan_options(options));
    const AttentionFields& fields = config.fields();
    LATENTKV_TRY(check_workspace_rows("max_query_tokens", options.max_query_tokens,
                                      max_token_width(config)));
    if (options.mask != MaskKind::causal && (fields.indexer || fields.sliding_window > 0)) {
      return unsupported("mask is ", to_string(options.mask), ", expected causal: the module's ",
                         fields.indexer ? "indexer" : "sliding window", " makes its own mask");
    }
    LayerCommon common(std::move(backend), config, options);
    LATENTKV_TRY(check_range("max_query_tokens", options.max_query_tokens, 1,
                             kMaxCount / std::max(common.scaled_heads(), 1)));
    if (!rope_alpha.empty()) {
      LATENTKV_ASSIGN(common.rope_, common.rope_.with_learned_frequencies(rope_alpha));
    }
    LATENTKV_TRY(place(common.backend(), common.rope_.frequencies_));
    return common;
  }

  const Backend& backend() const { return *backend_; }
  const AttentionConfig& config() const { return config_; }
  const PlanOptions& options() const { return options_; }
  PrivateOperations operations(Stream stream = {}) const { return {*backend_, stream}; }
  Projector projector(Stream stream) const { return {*backend_, options_.batch_invariant, stream}; }

  /// The options of the attention inside the layer.
  PlanOptions attention_options() const {
    PlanOptions inner = options_;
    if (config_.fields().sliding_window > 0) inner.mask = MaskKind::ranges;
    return inner;
  }

  Scratch partition(Arena& arena, int tokens) const {
    return partition(arena, tokens, options_.max_query_tokens);
  }

  Scratch partition(Arena& arena, int tokens, int slice_capacity) const {
    const AttentionDims& dims = config_.dims();
    const OutputGate gate = config_.fields().output_gate;
    int gate_width = 0;
    if (gate == OutputGate::per_value) gate_width = dims.value_dim();
    if (gate == OutputGate::per_head) gate_width = 1;
    const int capacity = options_.max_query_tokens;
    const bool has_entries = config_.fields().compress_ratio > 0;
    return {take_rows(arena, capacity, tokens, 1, rope_.width()),
            take_rows(arena, slice_capacity, tokens, dims.num_heads, dims.value_dim()),
            take_rows(arena, slice_capacity, tokens, dims.num_heads, gate_width),
            arena.take<KeyRange>(capacity),
            arena.take<float>(capacity),
            take_rows(arena, capacity, tokens, 1, scaled_heads() > 0 ? 1 : 0),
            arena.take<float>(std::int64_t{capacity} * scaled_heads()),
            take_rows(arena, capacity, tokens, 1, dims.shared_row ? rope_.width() : 0),
            take_rows(arena, capacity, tokens, 1, has_entries ? rope_.width() : 0),
            arena.take<std::int64_t>(capacity)};
  }

  /// Checks everything except the pages and the mask, which attention checks. Returns the number of
  /// tokens.
  Result<int> check(const CacheView& cache, const LayerArgs& args) const {
    return check(cache, args, reads_indices());
  }

  /// Whether host code can read a call's index arrays.
  bool reads_indices() const { return !backend_->is_device(); }

  static const std::uint64_t* drafts(const LayerArgs& args) {
    return args.mask.drafts.empty() ? nullptr : args.mask.drafts.data();
  }

  /// The last check of a call, once the others have passed.
  Status check_agrees(const CacheView& cache, const LayerArgs& args, const Scratch& scratch) const {
    return reads_indices() ? check_step_agrees(options_.mask, cache, args, scratch.sorted_slots)
                           : Status();
  }

  /// Checks a call whose index arrays are in host memory, whatever the back end.
  Status validate(const CacheView& cache, const LayerArgs& args) const {
    LATENTKV_ASSIGN(const int tokens, check(cache, args, /*on_host=*/true));
    if (tokens == 0) return {};
    if (config_.fields().sliding_window > 0) {
      LATENTKV_TRY(check_window_pages(cache, args.batch));
    } else {
      const AttentionArgs attention{.batch = args.batch, .mask = args.mask};
      LATENTKV_TRY(check_mask_and_pages(options_, cache, attention));
    }
    if (config_.fields().indexer && config_.fields().indexer->shared) {
      const int width = SelectionShape::of(*config_.fields().indexer, options_).width;
      LATENTKV_TRY(check_slot_lists("selection", "", {args.selection, width}, 0, tokens, cache));
    }
    std::vector<std::int64_t> sorted_slots(tokens);
    return check_step_agrees(options_.mask, cache, args, sorted_slots.data());
  }

  /// Checks the pages that the step's sliding windows reach.
  Status check_window_pages(const CacheView& cache, const Batch& batch) const {
    const Lookback lookback = Lookback::of_window(config_.fields().sliding_window);
    for (int sequence = 0; sequence < batch.num_sequences(); ++sequence) {
      const int queries = count_queries(batch, sequence);
      const int length = batch.kv_lengths[sequence];
      if (queries == 0) continue;
      LATENTKV_TRY(check_pages(batch.page_table, sequence,
                               {lookback.first_read(std::max(length - queries, 0)), length},
                               cache));
    }
    return {};
  }

  Result<int> check(const CacheView& cache, const LayerArgs& args, bool on_host) const {
    LATENTKV_TRY(check_ticket(args.ticket));
    LATENTKV_TRY(check_batch_sizes(options_, {.batch = args.batch, .mask = args.mask}));
    if (args.batch.num_sequences() == 0) return 0;
    LATENTKV_ASSIGN(const int tokens, count_tokens(args, on_host));
    if (tokens > 0) {
      LATENTKV_TRY(check_view("input", args.input));
      LATENTKV_TRY(check_output("output", args.output, tokens, 1, config_.dims().hidden_size));
    }
    LATENTKV_TRY(check_size("positions", args.positions.size(), tokens));
    LATENTKV_TRY(
        check_optional("prompt_lengths", args.prompt_lengths.size(), args.batch.num_sequences()));
    LATENTKV_TRY(check_size("slots", args.slots.size(), tokens));
    LATENTKV_TRY(check_cache(cache));
    LATENTKV_TRY(check_drafts(args, tokens));
    if (on_host) {
      LATENTKV_TRY(check_entries("positions", args.positions, 0, tokens, 0, kMaxCount));
      LATENTKV_TRY(check_slots("slots", args.slots.first(tokens), cache));
    }
    return tokens;
  }

  /// Checks the addresses that only a step's later operations use, so that a bad one fails before
  /// the step's first write.
  Status check_addresses(const LayerArgs& args, std::span<std::byte> workspace) const {
    const std::pair<std::string_view, const void*> arrays[] = {
        {"workspace", workspace.data()},
        {"output", args.output.data},
        {"selection", args.selection.empty() ? nullptr : args.selection.data()},
        {"index_cache", args.index_cache ? args.index_cache->key.data : nullptr},
        {"index_cache.scales",
         args.index_cache ? CachePart::key(*args.index_cache).scales.data : nullptr}};
    for (const auto& [name, address] : arrays) {
      LATENTKV_TRY(operations().check_address(name, address));
    }
    return {};
  }

  /// Makes the checks that read no array, of a cache whose slots the layer looks up itself.
  Status check_paged_rows(const CacheView& cache, const PageTableView& table,
                          const Batch& batch) const {
    LATENTKV_TRY(check_cache(cache));
    LATENTKV_TRY(check_range("the slot count of a sparse cache", cache.num_slots(), 1, kMaxCount));
    LATENTKV_TRY(check_page_table_size(table, batch.num_sequences()));
    const std::pair<std::string_view, const void*> arrays[] = {
        {"cache.key", cache.key.data},
        {"cache.scales", CachePart::key(cache).scales.data},
        {"page_table.pages", table.pages().empty() ? nullptr : table.pages().data()},
        {"page_table.offsets", table.offsets().empty() ? nullptr : table.offsets().data()}};
    for (const auto& [name, address] : arrays) {
      LATENTKV_TRY(operations().check_address(name, address));
    }
    return {};
  }

  /// Normalises and rotates `rows` in place, and caches them.
  Status cache_shared_rows(const Rows& rows, const SharedArray<float>& norm, double epsilon,
                           const Rotation& rotation, const CacheView& cache,
                           std::span<const std::int64_t> slots, Stream stream) const {
    TransformArgs transform = rows.in_place();
    transform.norm = {NormKind::rms, {norm.data()}, {}, static_cast<float>(epsilon)};
    transform.rotation = rotation;
    LATENTKV_TRY(backend_->transform_rows(transform, stream));
    return backend_->write_cache(cache, slots, {.key = rows.input()}, stream);
  }

  /// The caller's mask, or the ranges of the module's sliding window.
  MaskData mask(const LayerArgs& args, const Scratch& scratch) const {
    if (config_.fields().sliding_window == 0) return args.mask;
    MaskData windows{.ranges = {scratch.windows, static_cast<std::size_t>(scratch.cos_sin.tokens)}};
    windows.drafts = args.mask.drafts;
    return windows;
  }

  /// Fills the scratch's cos/sin rows, windows and query scales.
  Status set_up_tokens(const LayerArgs& args, const Scratch& scratch, Stream stream) const {
    Batch batch = args.batch;
    if (options_.mask == MaskKind::sparse)
      batch.kv_lengths = {};  // A sparse mask leaves the lengths unchecked.
    if (scaled_heads() > 0) {
      // Llama 4's scale, with beta 1 and a context of one token, is 1 + ln(position + 1).
      TokenSetup setup;
      setup.tokens = scratch.log_positions.tokens;
      setup.batch = batch;
      setup.positions = args.positions;
      setup.angles.short_context = 1;
      setup.scaling_beta = 1;
      setup.query_scales = scratch.log_positions.data;
      LATENTKV_TRY(operations(stream).set_up_tokens(setup));
    }
    return operations(stream).set_up_tokens(
        {.tokens = scratch.cos_sin.tokens,
         .batch = batch,
         .positions = args.positions,
         .prompt_lengths = args.prompt_lengths,
         .angles = rope_.angles(),
         .scaling_beta = config_.rope().llama_4_scaling_beta,
         .sliding_window = config_.fields().sliding_window,
         .cos_sin = scratch.cos_sin.data,
         .query_scales = scratch.query_scales,
         .windows = scratch.windows,
         .inverse_cos_sin = data_or_null(scratch.inverse_cos_sin),
         .lagging_cos_sin = data_or_null(scratch.entry_cos_sin),
         .lag = config_.fields().compress_ratio - 1,
         .drafts = drafts(args)});
  }

  Rotation rotation(const Scratch& scratch, int first_column = 0) const {
    return rotation_by(scratch.cos_sin, config_.rope().layout, first_column);
  }

  /// Rotates the queries from column `first_rotated` on, and scales all their columns.
  Status rotate_and_scale_queries(const Rows& queries, int first_rotated, const Scratch& scratch,
                                  Stream stream) const {
    const bool scales_by_position = config_.rope().llama_4_scaling_beta != 0;
    const bool scales = scales_by_position || config_.fields().query_scale != 1;
    const int first = scales ? 0 : first_rotated;
    TransformArgs transform = queries.columns(first, queries.width - first).in_place();
    transform.rotation = rotation(scratch, first_rotated - first);
    if (!scales && transform.rotation.layout == RopeLayout::none) return {};
    transform.scale = static_cast<float>(config_.fields().query_scale);
    if (scales_by_position)
      transform.token_scales = {scratch.query_scales, std::size_t(queries.tokens)};
    return backend_->transform_rows(transform, stream);
  }

  /// Applies a learned query scale, if `weights` has one. A token's heads must follow the previous
  /// token's in `queries`.
  Status scale_heads(const Rows& queries, const QueryScaleTensors& weights, const Scratch& scratch,
                     Stream stream) const {
    if (weights.slope.data() == nullptr) return {};
    ProductArgs product{
        .weights = WeightView::dense(weights.slope.data(), DType::f32, queries.heads, 1),
        .input = scratch.log_positions.input(),
        .output = OutputView::dense(scratch.head_scales, DType::f32, 1, queries.heads),
        .tokens = queries.tokens};
    product.bias = weights.offset.span();
    LATENTKV_TRY(projector(stream).multiply(product));
    // `transform_rows` has one scale for each token, so each head passes as a token.
    const int rows = queries.tokens * queries.heads;
    const Rows flat{queries.data, rows, 1, queries.width, queries.head_stride, queries.head_stride};
    TransformArgs scaling = flat.in_place();
    scaling.token_scales = {scratch.head_scales, static_cast<std::size_t>(rows)};
    return backend_->transform_rows(scaling, stream);
  }

  /// `logits` is as wide as `values`, or one wide for a gate on each head.
  Status apply_gate(const Rows& values, const Rows& logits, Stream stream) const {
    TransformArgs gating = values.in_place();
    gating.gate = logits.input();
    gating.gate_per_head = logits.width == 1;
    return backend_->transform_rows(gating, stream);
  }

  /// Gates the heads' outputs, if the module has a gate projection, and projects them.
  Status project_output(const OutputTensors& weights, const LayerArgs& args, const Scratch& scratch,
                        Stream stream) const {
    if (weights.gate) {
      LATENTKV_TRY(projector(stream).project(*weights.gate, args.input, scratch.gate));
      LATENTKV_TRY(apply_gate(scratch.attention_output, scratch.gate, stream));
    }
    return projector(stream).multiply(weights.o_proj.product(
        scratch.attention_output.input(), args.output, scratch.attention_output.tokens));
  }

 private:
  LayerCommon(BackendPtr backend, const AttentionConfig& config, const PlanOptions& options)
      : backend_(std::move(backend)), config_(config), options_(options), rope_(config) {}

  static float* data_or_null(const Rows& rows) { return rows.width > 0 ? rows.data : nullptr; }

  /// The most heads that a learned query scale applies to; 0 if the module has none.
  int scaled_heads() const {
    const AttentionFields& fields = config_.fields();
    const std::optional<IndexerConfig>& indexer = fields.indexer;
    const bool scales_indexer = indexer && !indexer->shared && indexer->learned_query_scale;
    return std::max(fields.learned_query_scale ? fields.dims.num_heads : 0,
                    scales_indexer ? indexer->num_heads : 0);
  }

  /// An upper bound on the values per token of any workspace array.
  static std::int64_t max_token_width(const AttentionConfig& config) {
    const AttentionDims& dims = config.dims();
    std::int64_t values = std::int64_t{dims.num_heads} * (dims.qk_head_dim() + dims.value_dim());
    if (const std::optional<IndexerConfig>& indexer = config.fields().indexer) {
      values += std::int64_t{indexer->num_heads} * indexer->head_dim + indexer->top_k;
      if (indexer->queries_from_input) values += config.fields().input_width();
    }
    return values + dims.head_size() + std::int64_t{2} * dims.q_lora_rank;
  }

  Status check_drafts(const LayerArgs& args, int tokens) const {
    if (args.mask.drafts.empty()) return {};
    const AttentionFields& fields = config_.fields();
    if (!takes_drafts(options_.mask)) {
      return invalid("mask.drafts is given, but the layer's mask is ", to_string(options_.mask));
    }
    if (fields.dims.shared_row || (fields.indexer && fields.indexer->pool_size > 0)) {
      return unsupported("mask.drafts is given, but DeepSeek-V4's layers and indexers that pool ",
                         "their keys take only chains of draft tokens, which need no mask");
    }
    return check_size("mask.drafts", args.mask.drafts.size(), tokens);
  }

  /// A CPU back end checks the offsets and reads the token count from them. With a device back end
  /// the count is `positions.size()`.
  Result<int> count_tokens(const LayerArgs& args, bool on_host) const {
    if (!on_host) {
      LATENTKV_TRY(check_range("the size of positions (the plan's max_query_tokens bounds it)",
                               std::ssize(args.positions), 0, options_.max_query_tokens));
      return static_cast<int>(args.positions.size());
    }
    const Batch& batch = args.batch;
    LATENTKV_TRY(check_range("query_offsets[0]", batch.query_offsets[0], 0, 0));
    LATENTKV_TRY(check_query_offsets(batch, options_.max_query_tokens));
    LATENTKV_TRY(check_entries("kv_lengths", batch.kv_lengths, 0, std::ssize(batch.kv_lengths), 0,
                               options_.max_kv_length));
    return batch.query_offsets.back();
  }

  BackendPtr backend_;
  AttentionConfig config_;
  PlanOptions options_;
  RopeTable rope_;
};

}  // namespace latentkv::detail
