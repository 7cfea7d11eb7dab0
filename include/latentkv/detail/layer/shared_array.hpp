// A small constant array, in host or in device memory.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "latentkv/attention/backend.hpp"

namespace latentkv::detail {

/// A new buffer of `backend` that holds `bytes`.
inline Result<Buffer> uploaded(const Backend& backend, std::span<const std::byte> bytes) {
  LATENTKV_ASSIGN(Buffer buffer, backend.allocate(bytes.size()));
  LATENTKV_TRY(backend.upload(bytes, buffer.span()));
  return buffer;
}

/// Cheap to copy. A copy or a part keeps the values alive.
template <class T>
class SharedArray {
 public:
  SharedArray() = default;

  SharedArray(std::vector<T> values) {
    const auto stored = std::make_shared<const std::vector<T>>(std::move(values));
    owner_ = stored;
    values_ = *stored;
  }

  std::span<const T> span() const { return values_; }
  /// Null if the array is empty.
  const T* data() const { return values_.empty() ? nullptr : values_.data(); }

  /// An empty array's parts are empty.
  SharedArray part(std::size_t first, std::size_t count) const {
    return values_.empty() ? *this : SharedArray(owner_, values_.subspan(first, count));
  }

  /// Returns the array in memory that `backend` can read. This array must be in host memory.
  Result<SharedArray> placed_on(const Backend& backend) const {
    if (!backend.is_device() || values_.empty()) return *this;
    LATENTKV_ASSIGN(const Buffer buffer, uploaded(backend, std::as_bytes(values_)));
    return SharedArray(buffer.data,
                       {reinterpret_cast<const T*>(buffer.data.get()), values_.size()});
  }

 private:
  SharedArray(std::shared_ptr<const void> owner, std::span<const T> values)
      : owner_(std::move(owner)), values_(values) {}

  std::shared_ptr<const void> owner_;
  std::span<const T> values_;
};

}  // namespace latentkv::detail
