// The steps on a layer's heads before and after attention: RoPE, query scales, gate and output.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/detail/layer/token_tables.hpp"
#include "latentkv/layer/weights.hpp"

namespace latentkv::detail {

/// A token's heads must be contiguous in `output`; its token stride is free.
inline ProductArgs projection(const Linear& linear, InputView input, const Rows& output) {
  return linear.product(input, output.output(), output.tokens);
}

inline RowNorm rms_norm(const SharedArray<float>& weight, double epsilon) {
  return {NormKind::rms, {weight.data()}, {}, static_cast<float>(epsilon)};
}

inline bool scales_queries(const AttentionFields& fields) {
  return fields.rope.llama_4_scaling_beta != 0 || fields.query_scale != 1;
}

/// Rotates the queries from column `first_rotated` on. If the module `scales_queries`, it also
/// scales all their columns. It has no tokens if there is nothing to do.
inline TransformArgs query_transform(const AttentionFields& fields, const Rows& queries,
                                     int first_rotated, const TokenTables& tables) {
  const int first = scales_queries(fields) ? 0 : first_rotated;
  TransformArgs transform = queries.columns(first, queries.width - first).in_place();
  transform.rotation = rotation_by(tables.cos_sin, fields.rope.layout, first_rotated - first);
  if (!scales_queries(fields) && transform.rotation.layout == RopeLayout::none) return {};
  transform.scale = static_cast<float>(fields.query_scale);
  if (fields.rope.llama_4_scaling_beta != 0) {
    transform.token_scales = {tables.query_scales, static_cast<std::size_t>(queries.tokens)};
  }
  return transform;
}

/// Applies a learned query scale, if `weights` has one. A token's heads must follow the previous
/// token's in `queries`. `scales` [tokens, heads] is scratch.
inline Status scale_heads(const LayerOps& ops, const Rows& queries,
                          const QueryScaleTensors& weights, const TokenTables& tables,
                          float* scales) {
  if (weights.slope.data() == nullptr) return {};
  // An outer product, which stays in f32 whatever the activations' type.
  ProductArgs product{
      .weights = WeightView::dense(weights.slope.data(), DType::f32, queries.heads, 1),
      .input = tables.log_positions.input(),
      .output = OutputView::dense(scales, DType::f32, 1, queries.heads),
      .tokens = queries.tokens};
  product.bias = weights.offset.span();
  product.batch_invariant = ops.batch_invariant();
  LATENTKV_TRY(ops.backend().multiply(product, ops.stream()));
  // `transform_rows` has one scale for each token, so each head passes as a token.
  Rows flat{queries.view, queries.tokens * queries.heads, 1, queries.width};
  flat.view.token_stride = queries.view.head_stride;
  TransformArgs scaling = flat.in_place();
  scaling.token_scales = {scales, static_cast<std::size_t>(flat.tokens)};
  return ops.transform(scaling);
}

/// `logits` is as wide as `values`, or one wide for a gate on each head.
inline Status apply_gate(const LayerOps& ops, const Rows& values, const Rows& logits) {
  TransformArgs gating = values.in_place();
  gating.gate = logits.input();
  gating.gate_per_head = logits.width == 1;
  return ops.transform(gating);
}

/// Attention's output, on its way to the layer's.
struct HeadOutputs {
  Rows values;  ///< [tokens, heads, v]
  Rows gate;    ///< [tokens, heads, v or 1], if the gate is a projection of the input.

  static HeadOutputs take(Arena& arena, const AttentionFields& fields, int capacity, int tokens,
                          DType type) {
    const AttentionDims& dims = fields.dims;
    int gate_width = 0;
    if (fields.output_gate == OutputGate::per_value) gate_width = dims.value_dim();
    if (fields.output_gate == OutputGate::per_head) gate_width = 1;
    return {take_rows(arena, capacity, tokens, dims.num_heads, dims.value_dim(), type),
            take_rows(arena, capacity, tokens, dims.num_heads, gate_width, type)};
  }

  HeadOutputs first(int tokens) const {
    return {values.token_range(0, tokens), gate.token_range(0, tokens)};
  }

  /// Gates the values, if the module has a gate projection, and projects them.
  Status project(const LayerOps& ops, const OutputTensors& weights, InputView input,
                 OutputView output) const {
    if (weights.gate) {
      LATENTKV_TRY(ops.multiply({projection(*weights.gate, input, gate)}));
      LATENTKV_TRY(apply_gate(ops, values, gate));
    }
    return ops.multiply({weights.o_proj.product(values.input(), output, values.tokens)});
  }
};

}  // namespace latentkv::detail
