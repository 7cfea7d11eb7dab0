#include "array.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <span>
#include <utility>

#include "errors.hpp"

namespace latentkv::python {
namespace {

using TypeCode = nb::dlpack::dtype_code;

struct ElementType {
  std::string_view name;
  TypeCode code;
  std::uint8_t bits;
  std::optional<DType> float_type;

  nb::dlpack::dtype dlpack() const { return {static_cast<std::uint8_t>(code), bits, 1}; }
};

constexpr ElementType kElementTypes[] = {
    {"float32", TypeCode::Float, 32, DType::f32},
    {"bfloat16", TypeCode::Bfloat, 16, DType::bf16},
    {"float16", TypeCode::Float, 16, DType::f16},
    {"int32", TypeCode::Int, 32},
    {"int64", TypeCode::Int, 64},
    {"uint8", TypeCode::UInt, 8},
    {"int8", TypeCode::Int, 8},
    {"float8_e4m3fn", TypeCode::Float8_E4M3FN, 8, DType::fp8_e4m3},
    {"float8_e4m3fnuz", TypeCode::Float8_E4M3FNUZ, 8, DType::fp8_e4m3fnuz},
    {"float8_e5m2", TypeCode::Float8_E5M2, 8},
    {"float8_e8m0fnu", TypeCode::Float8_E8M0FNU, 8},
    {"float64", TypeCode::Float, 64},
    {"int16", TypeCode::Int, 16},
    {"uint16", TypeCode::UInt, 16},
    {"uint32", TypeCode::UInt, 32},
    {"uint64", TypeCode::UInt, 64},
    {"bool", TypeCode::Bool, 8}};

const ElementType* find_type(nb::dlpack::dtype type) {
  for (const ElementType& known : kElementTypes) {
    if (known.dlpack() == type) return &known;
  }
  return nullptr;
}

std::string list_text(std::span<const std::int64_t> sizes) {
  std::string text;
  for (const std::int64_t size : sizes) {
    text += detail::concat(text.empty() ? "" : ", ", size == kAny ? "any" : detail::concat(size));
  }
  return "[" + text + "]";
}

nb::ndarray<nb::ro> import_array(const std::string& name, nb::handle source, Access access) {
  nb::ndarray<> writable;
  if (access == Access::write && nb::try_cast(source, writable, /*convert=*/false)) {
    return nb::ndarray<nb::ro>(writable);
  }
  nb::ndarray<nb::ro> readable;
  if (!nb::try_cast(source, readable, /*convert=*/false)) {
    refuse(name, " cannot be exported through DLPack, expected an array of numbers in native byte ",
           "order");
  }
  if (access == Access::write) refuse(name, " is read-only, but this call writes it");
  return readable;
}

}  // namespace

nb::dlpack::dtype to_dlpack_type(std::string_view name) {
  for (const ElementType& known : kElementTypes) {
    if (known.name == name) return known.dlpack();
  }
  refuse("the type ", name, " is not supported");
}

Array::Array(std::string name, nb::handle exported, Access access)
    : name_(std::move(name)), access_(access) {
  nb::object true_type = nb::none();
  if (nb::isinstance<nb::tuple>(exported)) {
    if (access == Access::write && !nb::cast<bool>(exported[2])) {
      refuse(name_, " is immutable, but this call writes it");
    }
    true_type = exported[1];
    array_ = import_array(name_, exported[0], access);
  } else {
    array_ = import_array(name_, exported, access);
  }
  type_ =
      true_type.is_none() ? array_.dtype() : to_dlpack_type(nb::cast<std::string_view>(true_type));
  if (type_.bits != array_.dtype().bits) refuse(name_, " was exported with another element size");

  ndim_ = static_cast<int>(array_.ndim());
  if (ndim_ > kMaxAxes) refuse(name_, " has ", ndim_, " axes, expected at most ", kMaxAxes);
  if (elements() > 0 && data() == nullptr) refuse(name_, " has no memory");
  // Frameworks put anything in the strides that no element uses, so those become the dense ones.
  std::int64_t dense_stride = 1;
  for (int axis = ndim_ - 1; axis >= 0; --axis) {
    shape_[axis] = array_.shape_ptr()[axis];
    const bool is_used = shape_[axis] > 1 && elements() > 0;
    strides_[axis] = is_used ? array_.stride(axis) : dense_stride;
    if (strides_[axis] < 0) refuse(name_, " has a negative stride on axis ", axis);
    dense_stride = strides_[axis] * shape_[axis];
  }
}

std::string Array::type_name() const {
  if (const ElementType* const known = find_type(type_)) return std::string(known->name);
  return detail::concat("DLPack's code ", int{type_.code}, " with ", int{type_.bits}, " bits");
}

std::optional<DType> Array::float_type() const {
  const ElementType* const known = find_type(type_);
  return known == nullptr ? std::nullopt : known->float_type;
}

std::int64_t Array::extent_bytes() const {
  std::int64_t last = 0;
  for (int axis = 0; axis < ndim_; ++axis) {
    last += (shape_[axis] - 1) * strides_[axis];
  }
  return (last + 1) * element_bytes();
}

bool Array::overlaps(const Array& other) const {
  if (elements() == 0 || other.elements() == 0) return false;
  return data() < other.data() + other.extent_bytes() && other.data() < data() + extent_bytes();
}

void Array::add_head_axis(int ndim) {
  if (ndim_ != ndim - 1) return;
  const int last = ndim_++;
  shape_[last] = std::exchange(shape_[last - 1], 1);
  strides_[last] = strides_[last - 1];
  strides_[last - 1] = strides_[last] * shape_[last];
}

void Array::squeeze(int axis, int ndim) {
  if (ndim_ != ndim + 1 || shape_[axis] != 1) return;
  for (ndim_ = ndim; axis < ndim; ++axis) {
    shape_[axis] = shape_[axis + 1];
    strides_[axis] = strides_[axis + 1];
  }
}

void Array::expect_type(std::initializer_list<std::string_view> names) const {
  if (std::ranges::any_of(names, [&](std::string_view name) { return has_type(name); })) return;
  std::string expected;
  for (const std::string_view name : names) {
    expected += detail::concat(expected.empty() ? "" : " or ", name);
  }
  refuse(name_, " has type ", type_name(), ", expected ", expected);
}

void Array::expect_shape(std::initializer_list<std::int64_t> expected) const {
  const auto fits = [](std::int64_t size, std::int64_t wanted) {
    return wanted == kAny || size == wanted;
  };
  if (std::ranges::equal(std::span(shape_).first(ndim_), expected, fits)) return;
  refuse(name_, " has shape ", list_text({array_.shape_ptr(), array_.ndim()}), ", expected ",
         list_text({expected.begin(), expected.size()}));
}

void Array::expect_contiguous_rows() const {
  if (stride(ndim_ - 1) == 1) return;
  refuse(name_, " has a stride of ", stride(ndim_ - 1), " on its last axis, expected 1");
}

void Array::expect_contiguous() const {
  std::int64_t dense_stride = 1;
  for (int axis = ndim_ - 1; axis >= 0; dense_stride *= shape_[axis--]) {
    if (strides_[axis] == dense_stride) continue;
    refuse(name_, " has strides ", list_text({array_.stride_ptr(), array_.ndim()}),
           ", expected a contiguous array");
  }
}

void Array::expect_aligned() const {
  if (reinterpret_cast<std::uintptr_t>(data()) % element_bytes() == 0) return;
  refuse(name_, " is not aligned to its ", element_bytes(), "-byte elements");
}

OutputView Array::rows(std::int64_t tokens, int heads, int width) {
  expect_type({"float32", "bfloat16", "float16"});
  if (heads == 1) add_head_axis(3);
  expect_shape({tokens, heads, width});
  expect_contiguous_rows();
  expect_aligned();
  return {data(), *float_type(), stride(0), stride(1)};
}

}  // namespace latentkv::python
