// A chunk of cached latents, expanded into every head's keys and values.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/layer/layer_ops.hpp"
#include "latentkv/detail/layer/workspace.hpp"

namespace latentkv::detail {

/// Whether what a query sees under `mask` is one range of positions.
constexpr bool is_range_mask(MaskKind mask) {
  return mask == MaskKind::causal || mask == MaskKind::none || mask == MaskKind::ranges;
}

/// Workspace arrays. The chunk's capacity is its plan's `max_kv_length`.
struct KeyChunk {
  std::int64_t* slots;  ///< [keys]: where the latents are cached, or -1.
  Rows latents;         ///< [keys, 1, rank]
  Rows ropes;           ///< [keys, 1, rope]
  Rows expanded;        ///< [keys, heads, nope + v], with each head's keys contiguous.

  /// The options of the plan that attends to chunks of up to `keys` keys in `type`.
  static PlanOptions plan_options(PlanOptions options, int keys, DType type) {
    options.cache_format = CacheFormat::f32;
    if (type == DType::f16) options.cache_format = CacheFormat::f16;
    if (type == DType::bf16) options.cache_format = CacheFormat::bf16;
    options.mask = MaskKind::ranges;
    options.max_kv_length = keys;
    return options;
  }

  static KeyChunk take(Arena& arena, const Plan& plan, int rank, DType type) {
    const AttentionShape& shape = plan.shape();
    const int keys = plan.options().max_kv_length;
    const int width = shape.key_dim() + shape.value_dim();
    KeyChunk chunk{arena.take<std::int64_t>(keys), take_rows(arena, keys, keys, 1, rank, type),
                   take_rows(arena, keys, keys, 1, shape.rope_dim(), type),
                   take_rows(arena, keys, keys, shape.num_heads(), width, type)};
    chunk.expanded.view.token_stride = width;
    chunk.expanded.view.head_stride = std::int64_t{width} * keys;
    return chunk;
  }

  /// Gathers the latents at the first `keys` slots, and takes them through `kv_b_proj`.
  Status expand(const LayerOps& ops, const CacheView& cache, const WeightView& kv_b_proj,
                int keys) const {
    LATENTKV_TRY(ops.backend().gather_cache(cache, {slots, static_cast<std::size_t>(keys)},
                                            {latents.output(), ropes.output()}, ops.stream()));
    InputView for_every_head = latents.input();
    for_every_head.head_stride = 0;
    return ops.multiply({{.weights = kv_b_proj.row_window(0, expanded.width),
                          .input = for_every_head,
                          .output = expanded.output(),
                          .tokens = keys,
                          .heads = expanded.heads,
                          .head_row_step = expanded.width}});
  }

  /// The expanded keys, as a cache of one page.
  CacheView as_cache(const Plan& plan) const {
    const std::int64_t bytes = dtype_bytes(expanded.view.dtype);
    const std::int64_t row = expanded.view.token_stride * bytes;
    const std::int64_t head = expanded.view.head_stride * bytes;
    return {.layout = plan.layout(),
            .num_pages = 1,
            .page_size = expanded.tokens,
            .key = {expanded.view.data, 0, row, head},
            .rope = {ropes.view.data, 0, ropes.width * bytes, 0},
            .value = {expanded.view.at(0, 0, plan.shape().key_dim()), 0, row, head}};
  }
};

}  // namespace latentkv::detail
