#include "settings.hpp"

#include <algorithm>
#include <bit>
#include <initializer_list>

#include "errors.hpp"

namespace latentkv::python {
namespace {

std::string_view to_string(MlaForm form) {
  if (form == MlaForm::automatic) return "automatic";
  return form == MlaForm::absorbed ? "absorbed" : "expanded";
}

template <class Enum>
Enum parse(std::string_view field, std::string_view name, std::initializer_list<Enum> choices) {
  for (const Enum choice : choices) {
    if (to_string(choice) == name) return choice;
  }
  std::string names;
  for (const Enum choice : choices) {
    names += detail::concat(names.empty() ? "" : ", ", to_string(choice));
  }
  refuse(field, " is '", name, "', expected one of ", names);
}

Result<AttentionShape> make_shape(const ShapeFields& fields) {
  const auto& [kind, heads, kv_heads, key_dim, rope_dim, value_dim, scale] = fields;
  if (kind == "absorbed") return AttentionShape::absorbed(heads, key_dim, rope_dim, scale);
  if (kind == "grouped") return AttentionShape::grouped(heads, kv_heads, key_dim, value_dim, scale);
  if (kind == "expanded") {
    return AttentionShape::expanded(heads, key_dim, rope_dim, value_dim, scale);
  }
  return detail::invalid("kind is '", kind, "', expected absorbed, expanded or grouped");
}

}  // namespace

AttentionShape to_shape(const ShapeFields& fields) {
  const AttentionShape shape = check(make_shape(fields));
  const auto& [kind, heads, kv_heads, key_dim, rope_dim, value_dim, scale] = fields;
  check(detail::check_range("num_kv_heads", kv_heads, shape.num_kv_heads(), shape.num_kv_heads()));
  check(detail::check_range("rope_dim", rope_dim, shape.rope_dim(), shape.rope_dim()));
  check(detail::check_range("value_dim", value_dim, shape.value_dim(), shape.value_dim()));
  return shape;
}

ShapeFields to_fields(const AttentionShape& shape) {
  const char* const with_values = shape.rope_dim() > 0 ? "expanded" : "grouped";
  return {shape.values_alias_keys() ? "absorbed" : with_values,
          shape.num_heads(),
          shape.num_kv_heads(),
          shape.key_dim(),
          shape.rope_dim(),
          shape.value_dim(),
          shape.softmax_scale()};
}

CacheFormat to_format(std::string_view name) {
  return check(parse_cache_format(name));
}

RopeLayout to_rope_layout(std::string_view name) {
  return parse("rope_layout", name,
               {RopeLayout::none, RopeLayout::interleaved, RopeLayout::half_split});
}

MlaOptions to_options(const OptionFields& fields) {
  const auto& [mask, precision, batch_invariant, form] = fields;
  MlaOptions options;
  options.plan.mask =
      parse("mask", mask,
            {MaskKind::causal, MaskKind::none, MaskKind::ranges, MaskKind::tree, MaskKind::sparse});
  options.plan.precision = parse("precision", precision, {Precision::exact, Precision::fast});
  options.plan.batch_invariant = batch_invariant;
  options.form = parse("form", form, {MlaForm::automatic, MlaForm::absorbed, MlaForm::expanded});
  return options;
}

int capacity_for(std::string_view name, std::int64_t count) {
  check(detail::check_range(name, count, 0, kMaxKvLength));
  return static_cast<int>(std::bit_ceil(static_cast<std::uint32_t>(count)));
}

}  // namespace latentkv::python
