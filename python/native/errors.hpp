// Turns the library's statuses into exceptions, which reach Python as latentkv.Error's subclasses.
#pragma once

#include <cstdint>
#include <exception>
#include <string_view>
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

/// Checks "the `quantity` of `owner`". That name is put together only for the error.
inline void check_range_of(std::string_view quantity, std::string_view owner, std::int64_t value,
                           std::int64_t min, std::int64_t max) {
  if (value >= min && value <= max) return;
  check(detail::check_range(detail::concat("the ", quantity, " of ", owner), value, min, max));
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw StatusError(detail::invalid(parts...));
}

}  // namespace latentkv::python
