#include "views.hpp"

#include "boundary.hpp"
#include "enums.hpp"

using namespace latentkv;
using namespace latentkv::c_api;

namespace {

template <class View, class CView>
Result<View> convert_view(std::string_view name, const CView& view) {
  LATENTKV_TRY(check_reserved(name, view.reserved));
  const Result<DType> dtype = kDTypeTable.from_c("dtype", view.dtype);
  if (!dtype.ok()) return dtype.status().with_context(name);
  return View{view.data, *dtype, view.token_stride, view.head_stride};
}

/// Checks a field that the shape's kind implies. It may be left at 0, but must not contradict the
/// kind.
Status check_implied(std::string_view name, int value, int expected) {
  return value == 0 ? Status() : detail::check_range(name, value, expected, expected);
}

Result<AttentionShape> make_shape(const latentkv_shape& shape) {
  LATENTKV_TRY(
      detail::check_range("kind", shape.kind, LATENTKV_SHAPE_ABSORBED, LATENTKV_SHAPE_GROUPED));
  LATENTKV_TRY(detail::check_range("key_dim", shape.key_dim, 1, kMaxHeadWidth));
  if (shape.kind == LATENTKV_SHAPE_ABSORBED) {
    LATENTKV_TRY(check_implied("num_kv_heads", shape.num_kv_heads, 1));
    LATENTKV_TRY(check_implied("value_dim", shape.value_dim, shape.key_dim));
    return AttentionShape::absorbed(shape.num_heads, shape.key_dim, shape.rope_dim,
                                    shape.softmax_scale);
  }
  LATENTKV_TRY(detail::check_range("value_dim", shape.value_dim, 1, kMaxHeadWidth));
  if (shape.kind == LATENTKV_SHAPE_EXPANDED) {
    LATENTKV_TRY(check_implied("num_kv_heads", shape.num_kv_heads, shape.num_heads));
    return AttentionShape::expanded(shape.num_heads, shape.key_dim, shape.rope_dim, shape.value_dim,
                                    shape.softmax_scale);
  }
  LATENTKV_TRY(check_implied("rope_dim", shape.rope_dim, 0));
  return AttentionShape::grouped(shape.num_heads, shape.num_kv_heads, shape.key_dim,
                                 shape.value_dim, shape.softmax_scale);
}

/// A RowLayout is made from a shape. Any shape with the view's widths gives the same layout.
Result<RowLayout> layout_of(const latentkv_cache_view& view) {
  LATENTKV_ASSIGN(const CacheFormat format, kFormatTable.from_c("format", view.format));
  LATENTKV_TRY(detail::check_range("num_kv_heads", view.num_kv_heads, 1, kMaxHeads));
  latentkv_shape_kind kind = LATENTKV_SHAPE_ABSORBED;
  if (view.stored_value_dim != 0) {
    kind = view.rope_dim != 0 ? LATENTKV_SHAPE_EXPANDED : LATENTKV_SHAPE_GROUPED;
  }
  const latentkv_shape widths{.kind = kind,
                              .num_heads = view.num_kv_heads,
                              .num_kv_heads = view.num_kv_heads,
                              .key_dim = view.key_dim,
                              .rope_dim = view.rope_dim,
                              .value_dim = view.stored_value_dim,
                              .softmax_scale = 1};
  LATENTKV_ASSIGN(const AttentionShape shape, make_shape(widths));
  return RowLayout::create(shape, format);
}

Result<RowLayout> layout_of(const latentkv_shape* shape, latentkv_cache_format format) {
  LATENTKV_ASSIGN(const AttentionShape checked, to_shape(shape));
  LATENTKV_ASSIGN(const CacheFormat stored, kFormatTable.from_c("format", format));
  return RowLayout::create(checked, stored);
}

template <class To, class From>
To convert_plane(const From& plane) {
  return {plane.data, plane.page_stride, plane.token_stride, plane.head_stride};
}

}  // namespace

namespace latentkv::c_api {

Result<InputView> to_view(std::string_view name, const latentkv_input_view& view) {
  return convert_view<InputView>(name, view);
}

Result<OutputView> to_view(std::string_view name, const latentkv_output_view& view) {
  return convert_view<OutputView>(name, view);
}

Result<std::span<std::byte>> to_bytes(std::string_view name, void* data, std::size_t bytes) {
  return to_span(name, static_cast<std::byte*>(data), bytes);
}

Result<AttentionShape> to_shape(const latentkv_shape* caller) {
  LATENTKV_ASSIGN(const latentkv_shape fields, read_struct("shape", caller));
  Result<AttentionShape> shape = make_shape(fields);
  if (!shape.ok()) return shape.status().with_context("shape");
  return shape;
}

Result<CacheView> to_cache(std::string_view name, const latentkv_cache_view* caller) {
  LATENTKV_ASSIGN(const latentkv_cache_view view, read_struct(name, caller));
  const Result<RowLayout> layout = layout_of(view);
  if (!layout.ok()) return layout.status().with_context(name);
  return CacheView{.layout = *layout,
                   .num_pages = view.num_pages,
                   .page_size = view.page_size,
                   .key = convert_plane<CachePlane>(view.key),
                   .rope = convert_plane<CachePlane>(view.rope),
                   .value = convert_plane<CachePlane>(view.value),
                   .fp8_scale = or_default(view.fp8_scale, 1),
                   .fp8_value_scale = or_default(view.fp8_value_scale, 1),
                   .scales = convert_plane<CachePlane>(view.scales)};
}

Result<WeightView> to_weights(const latentkv_weight_view* caller) {
  LATENTKV_ASSIGN(const latentkv_weight_view view, read_struct("weights", caller));
  LATENTKV_ASSIGN(const DType dtype, kDTypeTable.from_c("weights.dtype", view.dtype));
  WeightView weights{.data = view.data,
                     .dtype = dtype,
                     .row_stride = view.row_stride,
                     .rows = view.rows,
                     .cols = view.cols,
                     .first_row = view.first_row,
                     .first_col = view.first_col};
  if (view.scales != nullptr) {
    weights.scales = view.scales;
    weights.scale_row_stride = view.scale_row_stride;
    weights.block_rows = view.block_rows;
    weights.block_cols = view.block_cols;
  }
  return weights;
}

latentkv_cache_view describe(const CacheView& cache) {
  return {.struct_size = sizeof(latentkv_cache_view),
          .format = kFormatTable.to_c(cache.layout.format()),
          .num_kv_heads = cache.layout.num_kv_heads(),
          .key_dim = cache.layout.key_dim(),
          .rope_dim = cache.layout.rope_dim(),
          .stored_value_dim = cache.layout.stored_value_dim(),
          .page_size = cache.page_size,
          .num_pages = cache.num_pages,
          .key = convert_plane<latentkv_cache_plane>(cache.key),
          .rope = convert_plane<latentkv_cache_plane>(cache.rope),
          .value = convert_plane<latentkv_cache_plane>(cache.value),
          .fp8_scale = cache.fp8_scale,
          .fp8_value_scale = cache.fp8_value_scale,
          .scales = convert_plane<latentkv_cache_plane>(cache.scales)};
}

Result<std::vector<SequenceId>> to_ids(const latentkv_sequence_id* ids, std::size_t count) {
  LATENTKV_ASSIGN(const auto given, to_span("ids", ids, count));
  std::vector<SequenceId> converted;
  converted.reserve(count);
  for (const latentkv_sequence_id id : given) {
    converted.push_back(SequenceId{id});
  }
  return converted;
}

}  // namespace latentkv::c_api

latentkv_input_view latentkv_dense_input(const void* data, latentkv_dtype dtype, int32_t heads,
                                         int32_t width) {
  return {data, std::int64_t{heads} * width, width, dtype, 0};
}

latentkv_output_view latentkv_dense_output(void* data, latentkv_dtype dtype, int32_t heads,
                                           int32_t width) {
  return {data, std::int64_t{heads} * width, width, dtype, 0};
}

latentkv_status latentkv_shape_get_row_sizes(const latentkv_shape* shape,
                                             latentkv_cache_format format,
                                             latentkv_row_sizes* sizes) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_ASSIGN(const RowLayout layout, layout_of(shape, format));
    LATENTKV_TRY(check_struct("sizes", sizes));
    fill_struct(sizes, {.key_bytes = layout.key_bytes(),
                        .rope_bytes = layout.rope_bytes(),
                        .value_bytes = layout.value_bytes(),
                        .row_bytes = layout.row_bytes(),
                        .scale_bytes = layout.scale_bytes()});
    return {};
  });
}

latentkv_status latentkv_cache_view_packed(const latentkv_shape* shape,
                                           latentkv_cache_format format, int32_t page_size,
                                           void* memory, size_t bytes, latentkv_cache_view* view) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_ASSIGN(const RowLayout layout, layout_of(shape, format));
    LATENTKV_ASSIGN(const auto rows, to_bytes("memory", memory, bytes));
    LATENTKV_ASSIGN(const CacheView cache, CacheView::packed(layout, rows, page_size));
    LATENTKV_TRY(check_struct("view", view));
    fill_struct(view, describe(cache));
    return {};
  });
}

latentkv_status latentkv_cache_view_planar(const latentkv_shape* shape,
                                           latentkv_cache_format format, int32_t page_size,
                                           void* key, size_t key_bytes, void* rope,
                                           size_t rope_bytes, void* value, size_t value_bytes,
                                           latentkv_cache_view* view) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_ASSIGN(const RowLayout layout, layout_of(shape, format));
    LATENTKV_ASSIGN(const auto keys, to_bytes("key", key, key_bytes));
    LATENTKV_ASSIGN(const auto ropes, to_bytes("rope", rope, rope_bytes));
    LATENTKV_ASSIGN(const auto values, to_bytes("value", value, value_bytes));
    LATENTKV_ASSIGN(const CacheView cache,
                    CacheView::planar(layout, keys, ropes, values, page_size));
    LATENTKV_TRY(check_struct("view", view));
    fill_struct(view, describe(cache));
    return {};
  });
}
