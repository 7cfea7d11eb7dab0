// A TensorSource over tensors that the engine already holds.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/core/tensor.hpp"

namespace latentkv {

/// Copies no data. Weights made from the map keep each tensor's `owner`, and outlive the map.
class TensorMap final : public TensorSource {
 public:
  /// Adds the tensor `name`, or replaces it.
  void set(std::string name, Tensor tensor) { tensors_[std::move(name)] = std::move(tensor); }

  bool contains(std::string_view name) const override { return tensors_.contains(name); }

  Result<Tensor> get(std::string_view name, const TensorShape& expected) const override {
    const std::string subject = detail::concat(kSubject, ": '", name, "' ");
    const std::string wanted = ", expected shape " + detail::shape_text(expected);
    const auto entry = tensors_.find(name);
    if (entry == tensors_.end()) {
      return Status(StatusCode::not_found, detail::concat(subject, "is missing", wanted));
    }
    const Tensor& tensor = entry->second;
    if (tensor.shape != expected) {
      return detail::invalid(subject, "has shape ", detail::shape_text(tensor.shape), wanted);
    }
    if (tensor.data == nullptr) return detail::invalid(subject, "has null data", wanted);
    return tensor;
  }

  Result<StoredTensor> get_stored(std::string_view name) const override {
    const auto entry = tensors_.find(name);
    if (entry == tensors_.end()) {
      return Status(StatusCode::not_found, detail::concat(kSubject, ": '", name, "' is missing"));
    }
    const Tensor& tensor = entry->second;
    const auto bytes = detail::byte_count(tensor.shape, dtype_bytes(tensor.dtype));
    if (!bytes || (*bytes > 0 && tensor.data == nullptr)) {
      return detail::invalid(kSubject, ": '", name, "' has null data or an impossible shape");
    }
    return StoredTensor{
        detail::stored_type_name(tensor.dtype),
        tensor.shape,
        {static_cast<const std::byte*>(tensor.data), static_cast<std::size_t>(*bytes)},
        kSubject};
  }

  std::optional<std::vector<std::string>> names_with_prefix(
      std::string_view prefix) const override {
    return detail::keys_with_prefix(tensors_, prefix);
  }

 private:
  static constexpr std::string_view kSubject = "the caller's tensors";

  std::map<std::string, Tensor, std::less<>> tensors_;
};

}  // namespace latentkv
