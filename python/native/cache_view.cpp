#include "cache_view.hpp"

#include <cstdint>

#include "errors.hpp"

namespace latentkv::python {
namespace {

constexpr int kPlaneAxes = 4;  // [pages, page_size, heads, width]

CacheFormat format_of(const Array& array) {
  const std::optional<DType> type = array.float_type();
  if (!type) {
    refuse(array.name(), " has type ", array.type_name(),
           ", expected a floating-point type of up to 32 bits, or uint8 and a format");
  }
  switch (*type) {
    case DType::f32: return CacheFormat::f32;
    case DType::f16: return CacheFormat::f16;
    case DType::bf16: return CacheFormat::bf16;
    case DType::fp8_e4m3: return CacheFormat::fp8;
    default: return CacheFormat::fp8_fnuz;
  }
}

/// Any format may be held as bytes. Engines also hold FP8 rows with scales as float8.
void expect_holds(const Array& array, CacheFormat format) {
  if (format == CacheFormat::f32) return array.expect_type({"float32", "uint8"});
  if (format == CacheFormat::f16) return array.expect_type({"float16", "uint8"});
  if (format == CacheFormat::bf16) return array.expect_type({"bfloat16", "uint8"});
  if (format == CacheFormat::fp8_fnuz) return array.expect_type({"float8_e4m3fnuz", "uint8"});
  const bool has_e4m3_codes = format == CacheFormat::fp8 || format == CacheFormat::fp8_block ||
                              (detail::has_scale_plane(format) &&
                               detail::block_scaling(format).codes == detail::CodeType::e4m3);
  if (has_e4m3_codes) return array.expect_type({"float8_e4m3fn", "uint8", "int8"});
  array.expect_type({"uint8", "int8"});
}

/// The plane of an array [pages, page_size, heads, bytes of a head]. One head needs no axis.
CachePlane to_plane(Array& array, const CacheView& cache, int heads, std::int64_t bytes) {
  expect_holds(array, cache.layout.format());
  const std::int64_t element = array.element_bytes();
  if (heads == 1) array.add_head_axis(kPlaneAxes);
  array.expect_shape({cache.num_pages, cache.page_size, heads, bytes / element});
  array.expect_contiguous_rows();
  return {array.data(), array.stride(0) * element, array.stride(1) * element,
          array.stride(2) * element};
}

/// Lays the parts out in each page as CacheView::packed does, but with the array's own strides.
void place_packed(Array& rows, CacheView& cache) {
  const RowLayout& layout = cache.layout;
  const CachePlane whole = to_plane(rows, cache, 1, layout.row_bytes());
  const bool scales_follow_page = detail::block_scaling(layout.format()).scales_follow_page;
  if (scales_follow_page && whole.token_stride != layout.row_bytes()) {
    refuse(rows.name(), " has tokens ", whole.token_stride, " bytes apart, expected ",
           layout.row_bytes(), ": each page of ", to_string(layout.format()), " is contiguous");
  }
  const std::span first_page(rows.data(), layout.row_bytes() * cache.page_size);
  const std::int64_t num_pages = cache.num_pages;
  cache = check(CacheView::packed(layout, first_page, cache.page_size));
  cache.num_pages = num_pages;
  for (CachePlane* const plane : {&cache.key, &cache.rope, &cache.value, &cache.scales}) {
    plane->page_stride = whole.page_stride;
    if (!scales_follow_page) plane->token_stride = whole.token_stride;
  }
}

void place_part(const std::string& name, Array* array, const CacheView& cache, int heads, int bytes,
                CachePlane& plane) {
  if (array == nullptr && bytes > 0)
    refuse(name, " is missing, but another part has its own array");
  if (array != nullptr) plane = to_plane(*array, cache, heads, bytes);
}

}  // namespace

CacheView take_cache(Call& call, const std::string& name, const CacheFields& fields,
                     Access access) {
  const auto& [shape, format_name, fp8_scale, fp8_value_scale] = fields;
  Array& data = call.take(name + ".data", access);
  Array* const rope = call.take_optional(name + ".rope", access);
  Array* const value = call.take_optional(name + ".value", access);
  const CacheFormat format = format_name ? to_format(*format_name) : format_of(data);
  const RowLayout layout = check(RowLayout::create(to_shape(shape), format));

  if (data.ndim() != kPlaneAxes) data.expect_shape({kAny, kAny, kAny});
  check_range_of("page count", name, data.size(0), 1, INT32_MAX);
  check_range_of("page size", name, data.size(1), 1, INT32_MAX);
  CacheView cache{layout, data.size(0), static_cast<int>(data.size(1))};
  if (rope == nullptr && value == nullptr) {
    place_packed(data, cache);
  } else {
    const int heads = layout.num_kv_heads();
    cache.key = to_plane(data, cache, heads, layout.key_bytes() + layout.scale_bytes());
    cache.scales = cache.key;
    cache.scales.data = data.data() + layout.key_bytes();
    place_part(name + ".rope", rope, cache, 1, layout.rope_bytes(), cache.rope);
    place_part(name + ".value", value, cache, heads, layout.value_bytes(), cache.value);
  }

  const bool has_scale = format == CacheFormat::fp8 || format == CacheFormat::fp8_fnuz;
  if (fp8_scale != 1 && !has_scale) {
    refuse(name, ".fp8_scale is given, but the format is ", to_string(format));
  }
  if (fp8_value_scale != 1 && (!has_scale || layout.value_bytes() == 0)) {
    refuse(name, ".fp8_value_scale is given, but the cache has no values of their own in fp8");
  }
  cache.fp8_scale = fp8_scale;
  cache.fp8_value_scale = fp8_value_scale;
  return cache;
}

}  // namespace latentkv::python
