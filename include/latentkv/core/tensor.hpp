// Stored tensors, and the interface through which weights find them by name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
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

/// A tensor of any element type, as it lies in its source. The views last as long as the source.
struct StoredTensor {
  std::string_view dtype;  ///< The name in safetensors or GGUF, such as "BF16", "I32" or "Q4_K".
  TensorShape shape;
  std::span<const std::byte> bytes;  ///< At any alignment.
  std::string_view file;
};

/// Where weights come from: a checkpoint, a generator of dummy weights, or the engine's own
/// tensors. A source that wraps another should forward all four calls.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual bool contains(std::string_view name) const = 0;

  /// The tensor `name`, which has exactly the shape `expected`. An error names the source, the
  /// tensor, and the shapes found and expected.
  virtual Result<Tensor> get(std::string_view name, const TensorShape& expected) const = 0;

  /// The tensor `name`, whatever its type and shape. Optional: only weights that are packed into
  /// integers need it.
  virtual Result<StoredTensor> get_stored(std::string_view name) const {
    return detail::unsupported("tensor '", name, "' comes from a TensorSource without get_stored");
  }

  /// The names that start with `prefix`, or nothing if the source cannot list them. Optional:
  /// without it, loading a module notices only well-known tensors that it leaves unused.
  virtual std::optional<std::vector<std::string>> names_with_prefix(
      [[maybe_unused]] std::string_view prefix) const {
    return std::nullopt;
  }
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

/// safetensors' name for `type`.
constexpr std::string_view stored_type_name(DType type) {
  switch (type) {
    case DType::f32: return "F32";
    case DType::f16: return "F16";
    case DType::bf16: return "BF16";
    case DType::fp8_e4m3: return "F8_E4M3";
    case DType::fp8_e4m3fnuz: return "F8_E4M3FNUZ";
  }
  return "unknown";
}

/// The library's type for one of safetensors' names, if it has one.
constexpr std::optional<DType> to_dtype(std::string_view name) {
  for (const DType type :
       {DType::f32, DType::f16, DType::bf16, DType::fp8_e4m3, DType::fp8_e4m3fnuz}) {
    if (name == stored_type_name(type)) return type;
  }
  return std::nullopt;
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

/// A tensor that owns new memory, which `fill(void* data)` initialises.
template <class Fill>
Result<Tensor> make_tensor(DType type, const TensorShape& shape, const Fill& fill) {
  const std::optional<std::int64_t> bytes = byte_count(shape, dtype_bytes(type));
  // malloc may return null for 0 bytes.
  void* const data = bytes ? std::malloc(*bytes == 0 ? 1 : *bytes) : nullptr;
  if (data == nullptr) {
    return Status(StatusCode::out_of_memory, concat("could not allocate a tensor of shape ",
                                                    shape_text(shape), " in ", to_string(type)));
  }
  const std::shared_ptr<void> owner(data, [](void* block) { std::free(block); });
  fill(data);
  return Tensor{type, shape, data, owner};
}

/// The keys of a sorted map that start with `prefix`.
template <class Map>
std::vector<std::string> keys_with_prefix(const Map& map, std::string_view prefix) {
  std::vector<std::string> keys;
  for (auto next = map.lower_bound(prefix); next != map.end() && next->first.starts_with(prefix);
       ++next) {
    keys.push_back(next->first);
  }
  return keys;
}

}  // namespace detail
}  // namespace latentkv
