// An array borrowed through DLPack, and the checks that turn it into one of the library's views.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "devices.hpp"
#include "latentkv/core/views.hpp"

namespace latentkv::python {

enum class Access { read, write };

/// In an expected shape, an axis of any length.
inline constexpr std::int64_t kAny = -1;

/// `name` is NumPy's name of a type, such as "float32".
nb::dlpack::dtype to_dlpack_type(std::string_view name);

/// Keeps its memory alive. Every failed check throws, and names the array.
class Array {
 public:
  /// `exported` comes from latentkv._arrays.export: a DLPack producer or capsule, or a tuple of
  /// one, the name of its true type or None, and whether it may be written.
  Array(std::string name, nb::handle exported, Access access);

  const std::string& name() const { return name_; }
  Access access() const { return access_; }
  Device device() const { return Device::from_dlpack(array_.device_type(), array_.device_id()); }
  /// Writable only if the array was taken with Access::write.
  std::byte* data() const { return static_cast<std::byte*>(const_cast<void*>(array_.data())); }
  int ndim() const { return ndim_; }
  std::int64_t size(int axis) const { return shape_.at(axis); }
  /// In elements. Never negative.
  std::int64_t stride(int axis) const { return strides_.at(axis); }
  std::int64_t elements() const { return static_cast<std::int64_t>(array_.size()); }
  int element_bytes() const { return type_.bits / 8; }
  std::string type_name() const;
  bool has_type(std::string_view name) const { return type_ == to_dlpack_type(name); }
  /// Absent unless it is one of the library's floating-point types.
  std::optional<DType> float_type() const;
  bool overlaps(const Array& other) const;

  /// Gives an array that lacks the axis of its heads one of length 1, so that it has `ndim` axes.
  void add_head_axis(int ndim);
  /// Removes that axis if it has length 1, and the array one axis more than `ndim`.
  void squeeze(int axis, int ndim);

  void expect_type(std::initializer_list<std::string_view> names) const;
  void expect_shape(std::initializer_list<std::int64_t> expected) const;
  void expect_contiguous_rows() const;
  void expect_contiguous() const;
  void expect_aligned() const;

  /// The array as [tokens, heads, width] in f32, f16 or bf16. One head needs no axis of its own.
  OutputView rows(std::int64_t tokens, int heads, int width);

 private:
  static constexpr int kMaxAxes = 4;

  /// From the first byte to the end of the last element.
  std::int64_t extent_bytes() const;

  std::string name_;
  Access access_;
  nb::ndarray<nb::ro> array_;
  nb::dlpack::dtype type_;
  int ndim_ = 0;
  std::array<std::int64_t, kMaxAxes> shape_ = {};
  std::array<std::int64_t, kMaxAxes> strides_ = {};
};

}  // namespace latentkv::python
