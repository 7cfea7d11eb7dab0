// A TensorSource over tensors that the engine already holds.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "latentkv/core/tensor.hpp"

namespace latentkv {

/// Copies no data. Weights made from the map keep each tensor's `owner`, and outlive the map.
class TensorMap final : public TensorSource {
 public:
  /// Adds the tensor `name`, or replaces it.
  void set(std::string name, Tensor tensor) { tensors_[std::move(name)] = std::move(tensor); }

  bool contains(std::string_view name) const override { return tensors_.contains(name); }

  Result<Tensor> get(std::string_view name, const TensorShape& expected) const override {
    const std::string subject = detail::concat("the caller's tensors: '", name, "' ");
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

 private:
  std::map<std::string, Tensor, std::less<>> tensors_;
};

}  // namespace latentkv
