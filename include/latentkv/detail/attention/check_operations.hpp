// Checks of the operations around attention. They read no array, so every back end makes them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include "latentkv/attention/operations.hpp"
#include "latentkv/detail/attention/check_arguments.hpp"
#include "latentkv/detail/cache/part.hpp"

namespace latentkv::detail {

template <class View>
Status check_cache_access(const CacheView& cache, std::int64_t tokens,
                          const TokenRows<View>& rows) {
  LATENTKV_TRY(check_cache(cache));
  const auto check_part = [&](std::string_view name, const View& view, const CachePart& part) {
    if (part.width == 0 || tokens == 0) return Status();
    if constexpr (std::is_same_v<View, OutputView>) {
      return check_output(name, view, tokens, part.heads, part.width);
    } else {
      return check_view(name, view);
    }
  };
  LATENTKV_TRY(check_part("rows.key", rows.key, CachePart::key(cache)));
  LATENTKV_TRY(check_part("rows.rope", rows.rope, CachePart::rope(cache)));
  return check_part("rows.value", rows.value, CachePart::value(cache));
}

inline Status check_copy(const CacheView& source, std::span<const std::int64_t> from,
                         const CacheView& target, std::span<const std::int64_t> to) {
  LATENTKV_TRY(check_cache(source).with_context("source"));
  LATENTKV_TRY(check_cache(target).with_context("target"));
  LATENTKV_TRY(check_layout("target.layout", target.layout, source.layout));
  if (source.fp8_scale != target.fp8_scale || source.fp8_value_scale != target.fp8_value_scale) {
    return invalid("the target's FP8 scales are ", target.fp8_scale, " and ",
                   target.fp8_value_scale, ", expected the source's ", source.fp8_scale, " and ",
                   source.fp8_value_scale);
  }
  return check_range("the size of to", std::ssize(to), std::ssize(from), std::ssize(from));
}

inline Status check_norm(const RowNorm& norm) {
  LATENTKV_TRY(
      check_range("norm.kind", static_cast<int>(norm.kind), 0, static_cast<int>(NormKind::layer)));
  if (norm.kind == NormKind::none) {
    if (norm.weight.data == nullptr) return {};
    return invalid("norm.weight is given, but norm.kind is none");
  }
  if (is_nan(norm.epsilon) || norm.epsilon < 0) {
    return invalid("norm.epsilon is ", norm.epsilon, ", expected 0 or more");
  }
  LATENTKV_TRY(check_view("norm.weight", norm.weight));
  return norm.bias.data == nullptr ? Status() : check_view("norm.bias", norm.bias);
}

/// Checks a rotation of `tokens` rows of `width` columns.
inline Status check_rotation(const Rotation& rotation, std::int64_t tokens, int width) {
  LATENTKV_TRY(check_range("rotation.layout", static_cast<int>(rotation.layout), 0,
                           static_cast<int>(RopeLayout::half_split)));
  if (rotation.deinterleave && rotation.layout != RopeLayout::interleaved) {
    return invalid("rotation.deinterleave is set, but rotation.layout is not interleaved");
  }
  if (rotation.layout == RopeLayout::none) {
    if (rotation.cos_sin.data == nullptr) return {};
    return invalid("rotation.cos_sin is given, but rotation.layout is none");
  }
  if (rotation.width < 2 || rotation.width > width || rotation.width % 2 != 0) {
    return invalid("rotation.width is ", rotation.width,
                   ", expected a positive even number of at most the rows' ", width, " columns");
  }
  LATENTKV_TRY(
      check_range("rotation.first_column", rotation.first_column, 0, width - rotation.width));
  LATENTKV_TRY(check_view("rotation.cos_sin", rotation.cos_sin));
  const std::int64_t min_rows = rotation.positions.empty() ? tokens : 1;
  LATENTKV_TRY(check_range("rotation.table_rows", rotation.table_rows, min_rows, kMaxCount));
  LATENTKV_TRY(check_stride("rotation.cos_sin", "token_stride", rotation.cos_sin.token_stride,
                            rotation.table_rows, rotation.width));
  if (rotation.positions.empty()) return {};
  return check_size("rotation.positions", rotation.positions.size(), tokens);
}

inline Status check_transform(const TransformArgs& args) {
  LATENTKV_TRY(check_range("tokens", args.tokens, 0, kMaxCount));
  LATENTKV_TRY(check_range("heads", args.heads, 1, kMaxHeads));
  LATENTKV_TRY(check_range("width", args.width, 1, kMaxKvLength));
  if (args.rotation.deinterleave && args.tokens > 0 && args.output.data == args.input.data) {
    return invalid("rotation.deinterleave is set, but output is the input's memory");
  }
  if (args.tokens == 0) return {};
  LATENTKV_TRY(check_view("input", args.input));
  LATENTKV_TRY(check_output("output", args.output, args.tokens, args.heads, args.width));
  LATENTKV_TRY(check_norm(args.norm));
  LATENTKV_TRY(check_rotation(args.rotation, args.tokens, args.width));
  if (!args.token_scales.empty()) {
    LATENTKV_TRY(check_size("token_scales", args.token_scales.size(), args.tokens));
  }
  return args.gate.data == nullptr ? Status() : check_view("gate", args.gate);
}

inline Status check_latent_write(const CacheView& cache, std::int64_t tokens,
                                 const LatentRows& rows) {
  LATENTKV_TRY(check_cache(cache));
  if (cache.layout.stored_value_dim() > 0) {
    return invalid("cache.layout is ", layout_text(cache.layout),
                   ", expected a latent cache, which stores no values");
  }
  if (tokens == 0) return {};
  LATENTKV_TRY(check_view("rows.latent", rows.latent));
  if (cache.layout.rope_dim() > 0) LATENTKV_TRY(check_view("rows.rope", rows.rope));
  LATENTKV_TRY(check_norm(rows.norm));
  return check_rotation(rows.rotation, tokens, cache.layout.rope_dim());
}

inline Status check_merge(const MergeArgs& args) {
  LATENTKV_TRY(check_range("tokens", args.tokens, 0, kMaxCount));
  LATENTKV_TRY(check_range("heads", args.heads, 1, kMaxHeads));
  LATENTKV_TRY(check_range("width", args.width, 1, kMaxHeadWidth));
  LATENTKV_TRY(check_optional("sinks", args.sinks.size(), args.heads));
  if (args.tokens == 0) return {};
  for (std::size_t index = 0; index < args.states.size(); ++index) {
    const AttentionState& state = args.states[index];
    const Status output_status = check_view("output", state.output);
    const Status status = output_status.ok() ? check_f32_view("lse", state.lse) : output_status;
    if (!status.ok()) return status.with_context(concat("states[", index, "]"));
  }
  LATENTKV_TRY(check_output("output", args.output, args.tokens, args.heads, args.width));
  return check_optional_lse(args.lse, args.tokens, args.heads);
}

inline Status check_weights(const WeightView& weights) {
  if (weights.data == nullptr) return invalid("weights.data is null");
  LATENTKV_TRY(check_range("weights.rows", weights.rows, 1, kMaxCount));
  LATENTKV_TRY(check_range("weights.cols", weights.cols, 1, kMaxCount));
  LATENTKV_TRY(check_range("weights.first_row", weights.first_row, 0, kMaxCount - weights.rows));
  LATENTKV_TRY(check_range("weights.first_col", weights.first_col, 0, kMaxCount - weights.cols));
  const int stored_cols = weights.first_col + weights.cols;
  LATENTKV_TRY(check_range("weights.row_stride", weights.row_stride, stored_cols, kMaxCount));
  if (weights.scales == nullptr) return {};
  LATENTKV_TRY(check_range("weights.block_rows", weights.block_rows, 1, kMaxCount));
  LATENTKV_TRY(check_range("weights.block_cols", weights.block_cols, 1, kMaxCount));
  return check_range("weights.scale_row_stride", weights.scale_row_stride,
                     ceil_div(stored_cols, weights.block_cols), kMaxCount);
}

inline Status check_matmul_args(const ProductArgs& args) {
  LATENTKV_TRY(check_weights(args.weights));
  LATENTKV_TRY(check_range("tokens", args.tokens, 0, kMaxCount));
  LATENTKV_TRY(check_range("heads", args.heads, 1, kMaxHeads));
  const int rows_below = kMaxCount - args.weights.first_row - args.weights.rows;
  LATENTKV_TRY(check_range("head_row_step", args.head_row_step, 0, rows_below / args.heads));
  LATENTKV_TRY(
      check_optional("bias", args.bias.size(), std::int64_t{args.heads} * args.output_width()));
  if (args.tokens == 0) return {};
  LATENTKV_TRY(check_view("input", args.input));
  return check_output("output", args.output, args.tokens, args.heads, args.output_width());
}

}  // namespace latentkv::detail
