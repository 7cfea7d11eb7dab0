// Stored tensors, and the interface through which weights find them by name.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "latentkv/core/dtype.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv {

using TensorShape = std::vector<std::int64_t>;

/// A dense row-major array in host memory, at any alignment.
struct Tensor {
  DType dtype = DType::f32;
  TensorShape shape;
  const void* data = nullptr;
  /// Keeps `data` alive. May be empty if the caller keeps it alive instead.
  std::shared_ptr<const void> owner;
};

/// Where weights come from: a checkpoint, a generator of dummy weights, or the engine's own
/// tensors.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual bool contains(std::string_view name) const = 0;

  /// The tensor `name`, which has exactly the shape `expected`. An error names the source, the
  /// tensor, and the shapes found and expected.
  virtual Result<Tensor> get(std::string_view name, const TensorShape& expected) const = 0;
};

namespace detail {

/// The size of a tensor in bytes. Empty if an extent is negative or the count overflows.
inline std::optional<std::int64_t> byte_count(const TensorShape& shape, int element_bytes) {
  std::optional<std::int64_t> count = element_bytes;
  for (const std::int64_t extent : shape) {
    if (count) count = checked_product({*count, extent});
  }
  return count;
}

/// Formats a shape as "[576, 7168]".
inline std::string shape_text(std::span<const std::int64_t> shape) {
  std::string text = "[";
  for (const std::int64_t extent : shape) {
    if (text.size() > 1) text += ", ";
    append_text(text, extent);
  }
  return text + "]";
}

}  // namespace detail
}  // namespace latentkv
