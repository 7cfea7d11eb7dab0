// Turns the library's statuses into exceptions, which reach Python as latentkv.Error's subclasses.
#pragma once

#include <exception>
#include <utility>

#include "latentkv/core/status.hpp"

namespace latentkv::python {

struct StatusError : std::exception {
  explicit StatusError(Status error) : status(std::move(error)) {}
  const char* what() const noexcept override { return status.message().c_str(); }

  Status status;
};

inline void check(Status status) {
  if (!status.ok()) throw StatusError(std::move(status));
}

template <class T>
T check(Result<T> result) {
  check(result.status());
  return *std::move(result);
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw StatusError(detail::invalid(parts...));
}

}  // namespace latentkv::python
