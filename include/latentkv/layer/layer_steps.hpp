// What MlaLayer and GqaLayer have in common: checks, angles, sliding windows, gate and output.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "latentkv/attention/plan.hpp"
#include "latentkv/layer/elementwise.hpp"
#include "latentkv/layer/layer_args.hpp"
#include "latentkv/layer/rope_table.hpp"
#include "latentkv/layer/weights.hpp"
#include "latentkv/layer/workspace.hpp"

namespace latentkv::detail {

/// Runs the weight products of one call.
struct Projector {
  const Backend& backend;
  bool batch_invariant;
  Stream stream;

  Status multiply(ProductArgs product) const {
    product.batch_invariant = batch_invariant;
    return backend.multiply(product, stream);
  }

  /// A token's heads lie together in `output`; its tokens may lie apart.
  Status project(const Linear& linear, InputView input, const Rows& output) const {
    return multiply({.weights = linear.view(),
                     .input = input,
                     .output = output.output(),
                     .tokens = output.tokens,
                     .bias = linear.bias()});
  }
};

class LayerSteps {
 public:
  struct Scratch {
    Rows cos_sin;       ///< [tokens, 1, rotated columns]
    Rows attended;      ///< [tokens, heads, v]
    Rows gate;          ///< [tokens, heads, v or 1], where a projection of the input makes it.
    KeyRange* windows;  ///< [tokens]
  };

  /// `options` are the caller's.
  static Result<LayerSteps> create(BackendPtr backend, const AttentionConfig& config,
                                   const PlanOptions& options) {
    if (backend == nullptr) return invalid("backend is null");
    LATENTKV_TRY(check_plan_options(options));
    const AttentionFields& fields = config.fields();
    LATENTKV_TRY(
        check_workspace_rows("max_query_tokens", options.max_query_tokens, widest_token(config)));
    if (options.mask != MaskKind::causal && (fields.indexer || fields.sliding_window > 0)) {
      return unsupported("mask is ", to_string(options.mask), ", expected causal: the module's ",
                         fields.indexer ? "indexer" : "sliding window", " makes its own mask");
    }
    return LayerSteps(std::move(backend), config, options);
  }

  const Backend& backend() const { return *backend_; }
  const PlanOptions& options() const { return options_; }
  Projector projector(Stream stream) const { return {*backend_, options_.batch_invariant, stream}; }

  /// The options of the attention inside the layer.
  PlanOptions attention_options() const {
    PlanOptions inner = options_;
    if (config_.fields().sliding_window > 0) inner.mask = MaskKind::ranges;
    return inner;
  }

  Scratch carve(Arena& arena, int tokens) const {
    const AttentionDims& dims = config_.dims();
    const OutputGate gate = config_.fields().output_gate;
    int gate_width = 0;
    if (gate == OutputGate::per_value) gate_width = dims.value_dim();
    if (gate == OutputGate::per_head) gate_width = 1;
    const int capacity = options_.max_query_tokens;
    return {take_rows(arena, capacity, tokens, 1, rope_.width()),
            take_rows(arena, capacity, tokens, dims.num_heads, dims.value_dim()),
            take_rows(arena, capacity, tokens, dims.num_heads, gate_width),
            arena.take<KeyRange>(capacity)};
  }

  /// Checks all but the pages and the mask, which attention checks. Returns the number of tokens.
  Result<int> check(const CacheView& cache, const LayerArgs& args) const {
    const Batch& batch = args.batch;
    LATENTKV_TRY(check_batch_sizes(options_, {.batch = batch, .mask = args.mask}));
    if (batch.num_sequences() == 0) return 0;
    LATENTKV_TRY(check_range("query_offsets[0]", batch.query_offsets[0], 0, 0));
    LATENTKV_TRY(check_query_offsets(batch, options_.max_query_tokens));
    LATENTKV_TRY(check_entries("kv_lengths", batch.kv_lengths, 0, std::ssize(batch.kv_lengths), 0,
                               options_.max_kv_length));
    const int tokens = batch.query_offsets.back();
    const std::int64_t values = std::int64_t{tokens} * config_.dims().hidden_size;
    LATENTKV_TRY(check_size("input", args.input.size(), values));
    LATENTKV_TRY(check_size("output", args.output.size(), values));
    LATENTKV_TRY(check_size("positions", args.positions.size(), tokens));
    LATENTKV_TRY(check_entries("positions", args.positions, 0, tokens, 0, kMaxCount));
    LATENTKV_TRY(
        check_optional("prompt_lengths", args.prompt_lengths.size(), batch.num_sequences()));
    LATENTKV_TRY(check_size("slots", args.slots.size(), tokens));
    LATENTKV_TRY(check_cache(cache));
    LATENTKV_TRY(check_slots("slots", args.slots.first(tokens), cache));
    return tokens;
  }

  InputView input(const LayerArgs& args) const {
    return InputView::dense(args.input.data(), DType::f32, 1, config_.dims().hidden_size);
  }

  /// The caller's mask, or the ranges of the module's sliding window.
  MaskData mask(const LayerArgs& args, const Scratch& scratch) const {
    const int window = config_.fields().sliding_window;
    if (window == 0) return args.mask;
    const Batch& batch = args.batch;
    for_each_token(batch, [&](int sequence, int token) {
      const int end = causal_end(batch, sequence, token);
      scratch.windows[token] = {end - window, end};
    });
    return {.ranges = {scratch.windows, static_cast<std::size_t>(scratch.attended.tokens)}};
  }

  void fill_angles(const LayerArgs& args, const Scratch& scratch) const {
    for_each_token(args.batch, [&](int sequence, int token) {
      const int prompt_length = args.prompt_lengths.empty() ? 0 : args.prompt_lengths[sequence];
      rope_.fill(args.positions[token], prompt_length, scratch.cos_sin.at(token));
    });
  }

  /// Gates the heads' outputs, if the module has a gate projection, and projects them.
  Status finish(const OutputTensors& weights, const LayerArgs& args, const Scratch& scratch,
                Stream stream) const {
    if (weights.gate) {
      LATENTKV_TRY(projector(stream).project(*weights.gate, input(args), scratch.gate));
      apply_gate(scratch.attended, scratch.gate);
    }
    return projector(stream).multiply(
        weights.o_proj.product(scratch.attended.data, args.output.data(), scratch.attended.tokens));
  }

 private:
  LayerSteps(BackendPtr backend, const AttentionConfig& config, const PlanOptions& options)
      : backend_(std::move(backend)), config_(config), options_(options), rope_(config) {}

  /// At least the number of values that any array of the workspace has for one token.
  static std::int64_t widest_token(const AttentionConfig& config) {
    const AttentionDims& dims = config.dims();
    std::int64_t values = std::int64_t{dims.num_heads} * (dims.qk_head_dim() + dims.value_dim());
    if (const std::optional<IndexerConfig>& indexer = config.fields().indexer) {
      values += std::int64_t{indexer->num_heads} * indexer->head_dim + indexer->top_k;
    }
    return values + dims.head_size() + std::int64_t{2} * dims.q_lora_rank;
  }

  template <class Visit>
  static void for_each_token(const Batch& batch, const Visit& visit) {
    for (int sequence = 0; sequence < batch.num_sequences(); ++sequence) {
      const int end = batch.query_offsets[sequence + 1];
      for (int token = batch.query_offsets[sequence]; token < end; ++token) {
        visit(sequence, token);
      }
    }
  }

  BackendPtr backend_;
  AttentionConfig config_;
  PlanOptions options_;
  RopeTable rope_;
};

}  // namespace latentkv::detail
