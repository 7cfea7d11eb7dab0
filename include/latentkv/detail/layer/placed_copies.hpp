// A module's tensors, and their copies in the memory of back ends.
#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "latentkv/attention/backend.hpp"

namespace latentkv::detail {

/// Layers on one back end share a copy, which lives as long as the last of them. Thread-safe.
template <class Tensors>
class PlacedCopies {
 public:
  explicit PlacedCopies(Tensors on_host) : on_host_(std::move(on_host)) {}

  const Tensors& on_host() const { return on_host_; }

  /// `place(backend, tensors)` must be declared where this is called.
  Result<std::shared_ptr<const Tensors>> placed_on(const BackendPtr& backend) const {
    const std::lock_guard lock(mutex_);
    std::erase_if(copies_, [](const Copy& copy) { return copy.tensors.expired(); });
    for (const Copy& copy : copies_) {
      std::shared_ptr<const Tensors> tensors = copy.tensors.lock();
      if (tensors != nullptr && copy.backend.lock() == backend) return tensors;
    }
    const auto tensors = std::make_shared<Tensors>(on_host_);
    LATENTKV_TRY(place(*backend, *tensors));
    copies_.push_back({backend, tensors});
    return std::shared_ptr<const Tensors>(tensors);
  }

 private:
  struct Copy {
    std::weak_ptr<const Backend> backend;
    std::weak_ptr<const Tensors> tensors;
  };

  Tensors on_host_;
  mutable std::mutex mutex_;
  mutable std::vector<Copy> copies_;
};

}  // namespace latentkv::detail
