// Checks that read no array, and so hold for host and device memory alike. None allocates unless it
// fails.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "latentkv/attention/problem.hpp"
#include "latentkv/core/executor.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv::detail {

inline constexpr int kMaxCount = std::numeric_limits<std::int32_t>::max();

inline Status check_size(std::string_view name, std::size_t size, std::int64_t needed) {
  if (static_cast<std::int64_t>(size) >= needed) return {};
  return invalid(name, " has ", size, " entries, expected at least ", needed);
}

inline Status check_bytes(std::string_view name, std::span<std::byte> memory, std::size_t needed) {
  if (memory.size() >= needed) return {};
  return invalid(name, " has ", memory.size(), " bytes, expected at least ", needed);
}

inline Status check_workspace(std::span<std::byte> workspace, std::size_t needed) {
  return check_bytes("workspace", workspace, needed);
}

/// Checks that an optional array is empty or has exactly `expected` entries.
inline Status check_optional(std::string_view name, std::size_t size, std::int64_t expected) {
  if (size == 0 || static_cast<std::int64_t>(size) == expected) return {};
  return invalid(name, " has ", size, " entries, expected 0 or ", expected);
}

template <class Void>
Status check_view(std::string_view name, const BasicView<Void>& view) {
  if (view.data == nullptr) return invalid(name, ".data is null");
  if (dtype_bytes(view.dtype) < 2) {
    return unsupported(name, ".dtype is ", to_string(view.dtype), ", expected f32, f16 or bf16");
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % dtype_bytes(view.dtype) != 0) {
    return invalid(name, ".data is not aligned to its ", dtype_bytes(view.dtype), "-byte elements");
  }
  return {};
}

template <class Void>
Status check_f32_view(std::string_view name, const BasicView<Void>& view) {
  if (view.dtype == DType::f32) return check_view(name, view);
  return unsupported(name, ".dtype is ", to_string(view.dtype), ", expected f32");
}

/// Refuses a stride under which `count` rows of `width` would overlap, such as one left at 0.
inline Status check_stride(std::string_view name, std::string_view field, std::int64_t stride,
                           std::int64_t count, std::int64_t width) {
  if (count <= 1 || stride >= width) return {};
  return invalid(name, ".", field, " is ", stride, ", expected at least ", width);
}

/// An input may repeat rows; an output's rows must not overlap.
inline Status check_output(std::string_view name, const OutputView& view, std::int64_t tokens,
                           int heads, int width) {
  LATENTKV_TRY(check_view(name, view));
  const bool tokens_outermost = heads <= 1 || view.token_stride >= view.head_stride;
  const std::int64_t token_extent = tokens_outermost ? (heads - 1) * view.head_stride : 0;
  const std::int64_t head_extent = tokens_outermost ? 0 : (tokens - 1) * view.token_stride;
  LATENTKV_TRY(check_stride(name, "head_stride", view.head_stride, heads, head_extent + width));
  return check_stride(name, "token_stride", view.token_stride, tokens, token_extent + width);
}

inline Status check_optional_lse(const OutputView& lse, std::int64_t tokens, int heads) {
  if (lse.data == nullptr) return {};
  LATENTKV_TRY(check_f32_view("lse", lse));
  return check_output("lse", lse, tokens, heads, 1);
}

inline Status check_plane(std::string_view name, const CachePlane& plane, const CacheView& cache,
                          int heads, int bytes) {
  if (bytes == 0) return {};
  if (plane.data == nullptr) return invalid(name, ".data is null");
  struct Axis {
    std::string_view field;
    std::int64_t stride;
    std::int64_t count;
  };
  Axis axes[] = {{"head_stride", plane.head_stride, heads},
                 {"token_stride", plane.token_stride, cache.page_size},
                 {"page_stride", plane.page_stride, cache.num_pages}};
  // The axes may nest in any order, but each stride must cover the extent of the axes inside it.
  for (const int first : {0, 1, 0}) {
    if (axes[first].stride > axes[first + 1].stride) std::swap(axes[first], axes[first + 1]);
  }
  std::int64_t extent = bytes;
  for (const Axis& axis : axes) {
    if (axis.count <= 1) continue;
    LATENTKV_TRY(check_stride(name, axis.field, axis.stride, axis.count, extent));
    if (!checked_product({axis.stride, axis.count})) {
      return invalid(name, ".", axis.field, " is ", axis.stride, ", which ", axis.count,
                     " times exceeds 2^63 bytes");
    }
    extent += axis.stride * (axis.count - 1);
  }
  return {};
}

inline Status check_fp8_scale(std::string_view name, float scale) {
  if (scale >= std::numeric_limits<float>::min() && scale < kInfinity) return {};
  return invalid(name, " is ", scale, ", expected a positive finite number");
}

inline Status check_cache(const CacheView& cache) {
  const RowLayout& layout = cache.layout;
  const int heads = layout.num_kv_heads();
  LATENTKV_TRY(check_range("cache.page_size", cache.page_size, 1, kMaxCount));
  LATENTKV_TRY(check_range("cache.num_pages", cache.num_pages, 1, kMaxCount));
  LATENTKV_TRY(check_plane("cache.key", cache.key, cache, heads, layout.key_bytes()));
  LATENTKV_TRY(check_plane("cache.rope", cache.rope, cache, 1, layout.rope_bytes()));
  LATENTKV_TRY(check_plane("cache.value", cache.value, cache, heads, layout.value_bytes()));
  LATENTKV_TRY(check_plane("cache.scales", cache.scales, cache, 1, layout.scale_bytes()));
  LATENTKV_TRY(check_fp8_scale("cache.fp8_scale", cache.fp8_scale));
  return check_fp8_scale("cache.fp8_value_scale", cache.fp8_value_scale);
}

inline std::string layout_text(const RowLayout& layout) {
  return concat(to_string(layout.format()), " (kv heads ", layout.num_kv_heads(), ", key ",
                layout.key_dim(), ", rope ", layout.rope_dim(), ", value ",
                layout.stored_value_dim(), ")");
}

inline Status check_layout(std::string_view name, const RowLayout& found,
                           const RowLayout& expected) {
  if (found == expected) return {};
  return invalid(name, " is ", layout_text(found), ", expected ", layout_text(expected));
}

inline Status check_plan_options(const PlanOptions& options) {
  LATENTKV_TRY(
      check_range("mask", static_cast<int>(options.mask), 0, static_cast<int>(MaskKind::sparse)));
  LATENTKV_TRY(check_range("precision", static_cast<int>(options.precision), 0,
                           static_cast<int>(Precision::fast)));
  if (dtype_bytes(options.activation_type) < 2) {
    return unsupported("activation_type is ", to_string(options.activation_type),
                       ", expected f32, f16 or bf16");
  }
  LATENTKV_TRY(check_range("max_sequences", options.max_sequences, 1, kMaxCount - 1));
  LATENTKV_TRY(check_range("max_query_tokens", options.max_query_tokens, 1, kMaxKvLength));
  LATENTKV_TRY(check_range("max_kv_length", options.max_kv_length, 1, kMaxKvLength));
  return check_range("max_workers", options.max_workers, 0, kMaxWorkers);
}

inline Status check_extra_format(const AttentionShape& shape, const PlanOptions& options) {
  if (!options.extra_cache_format) return {};
  if (options.mask != MaskKind::sparse || !shape.values_alias_keys()) {
    return unsupported("extra_cache_format is set, expected a sparse mask and an absorbed shape");
  }
  // Kernels number the keys of both lists in one int, with padding between them.
  LATENTKV_TRY(check_range("max_kv_length", options.max_kv_length, 1, kMaxKvLength / 2));
  return RowLayout::create(shape, *options.extra_cache_format)
      .status()
      .with_context("extra_cache_format");
}

/// `cache` and the mask's width have been checked.
inline Status check_extra_keys(const AttentionShape& shape, const PlanOptions& options,
                               const CacheView& cache, const AttentionArgs& args) {
  if (!args.extra) return {};
  if (!options.extra_cache_format) {
    return invalid("the call has an extra cache, but the plan has no extra_cache_format");
  }
  const CacheView& extra = args.extra->cache;
  LATENTKV_ASSIGN(const RowLayout layout, RowLayout::create(shape, *options.extra_cache_format));
  LATENTKV_TRY(check_layout("extra.cache.layout", extra.layout, layout));
  LATENTKV_TRY(check_cache(extra).with_context("extra"));
  if (extra.fp8_scale != cache.fp8_scale) {
    return invalid("extra.cache.fp8_scale is ", extra.fp8_scale, ", expected the first cache's ",
                   cache.fp8_scale);
  }
  return check_range("extra.width (the plan's max_kv_length bounds both widths together)",
                     args.extra->width, 1, options.max_kv_length - args.mask.sparse_width);
}

inline Status check_page_table_size(const PageTableView& table, int sequences) {
  switch (table.kind()) {
    case PageTableView::Kind::padded:
      LATENTKV_TRY(check_range("page_table.row_stride", table.row_stride(), 0, kMaxCount));
      return check_size("page_table.pages", table.pages().size(),
                        std::int64_t{sequences} * table.row_stride());
    case PageTableView::Kind::compressed:
      return check_size("page_table.offsets", table.offsets().size(), sequences + 1);
    case PageTableView::Kind::contiguous:
      return check_size("page_table.first_slots", table.offsets().size(), sequences);
    case PageTableView::Kind::indirect:
      return check_size("page_table.starts", table.offsets().size(), sequences);
  }
  return {};
}

inline Status check_batch_sizes(const PlanOptions& options, const AttentionArgs& args) {
  const int sequences = args.batch.num_sequences();
  LATENTKV_TRY(check_range("the sequence count (the plan's max_sequences bounds it)", sequences, 0,
                           options.max_sequences));
  if (options.mask == MaskKind::sparse) {
    return check_range("mask.sparse_width (the plan's max_kv_length bounds it)",
                       args.mask.sparse_width, 1, options.max_kv_length);
  }
  if (args.batch.kv_lengths.size() != static_cast<std::size_t>(sequences)) {
    return invalid("kv_lengths has ", args.batch.kv_lengths.size(), " entries, expected ",
                   sequences, ": one fewer than query_offsets");
  }
  return sequences == 0 ? Status() : check_page_table_size(args.batch.page_table, sequences);
}

}  // namespace latentkv::detail
