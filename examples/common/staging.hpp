// Uploads arrays from host memory to a back end, and downloads results.
#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "common/errors.hpp"
#include "latentkv/attention/backend.hpp"

namespace example {

/// A device buffer for one array at a time, which grows as needed. A CPU back end uses the host
/// array in place, so nothing is copied.
template <class T>
class Staging {
 public:
  explicit Staging(latentkv::BackendPtr backend) : backend_(std::move(backend)) {}

  /// Returns the contents of `host` in the back end's memory, valid until the next call.
  Result<std::span<const T>> upload(std::span<const T> host) {
    if (!backend_->is_device()) return host;
    LATENTKV_ASSIGN(const std::span<T> device, reserve(host.size()));
    LATENTKV_TRY(backend_->upload(std::as_bytes(host), memory_.span()));
    return std::span<const T>(device);
  }

  /// Returns memory for the back end to write to, which `download` then copies to `host`.
  Result<std::span<T>> output_buffer(std::span<T> host) {
    return backend_->is_device() ? reserve(host.size()) : host;
  }

  Status download(std::span<T> host) const {
    if (!backend_->is_device()) return {};
    return backend_->download(memory_.span().first(host.size_bytes()),
                              std::as_writable_bytes(host));
  }

 private:
  Result<std::span<T>> reserve(std::size_t count) {
    if (memory_.size < count * sizeof(T)) {
      LATENTKV_ASSIGN(memory_, backend_->allocate(count * sizeof(T)));
    }
    return std::span(reinterpret_cast<T*>(memory_.data.get()), count);
  }

  latentkv::BackendPtr backend_;
  latentkv::Buffer memory_;
};

}  // namespace example
