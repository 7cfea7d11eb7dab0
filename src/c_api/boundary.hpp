// What every C function does at the boundary: turn failures into codes, refuse null pointers, and
// read and fill structs of any release's size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include "latentkv/core/status.hpp"
#include "latentkv/latentkv.h"

namespace latentkv::c_api {

/// Stores the message for `latentkv_last_error`, and returns the code.
latentkv_status report(const char* function, const Status& error) noexcept;
/// `report` for the exception being handled.
latentkv_status report_exception(const char* function) noexcept;

/// Runs the body of the C function named `function`. An exception becomes an error code.
template <class Body>
latentkv_status guarded(const char* function, const Body& body) noexcept {
  try {
    const Status status = body();
    return status.ok() ? LATENTKV_OK : report(function, status);
  } catch (...) {
    return report_exception(function);
  }
}

/// The error of a call that needs latentkv::io, in a build without it.
inline Status no_readers() {
  return detail::unsupported("this build of latentkv has no readers: set LATENTKV_BUILD_IO");
}

Status check_not_null(std::string_view name, const void* pointer);
/// Refuses a reserved field that is not 0: a later release may have given it a meaning.
Status check_reserved(std::string_view name, std::int32_t reserved);
Status check_array(std::string_view name, const void* data, std::size_t count,
                   std::size_t element_bytes);

/// `data` may be null only if `count` is 0.
template <class T>
Result<std::span<T>> to_span(std::string_view name, T* data, std::size_t count) {
  LATENTKV_TRY(check_array(name, data, count, sizeof(T)));
  return std::span(data, count);
}

/// Empty if `data` is null.
template <class T>
std::span<T> optional_span(T* data, std::size_t count) {
  return {data, data == nullptr ? 0 : count};
}

/// Checks the pointer to a struct that starts with `struct_size`, and that size.
Status check_struct(std::string_view name, const void* caller);
Status read_struct_bytes(std::string_view name, const void* caller, std::span<std::byte> ours);
void fill_struct_bytes(void* caller, std::span<const std::byte> ours);

/// The caller's struct in this release's size. Fields that the caller lacks are 0, and a field that
/// this release lacks is refused unless it is 0.
template <class T>
Result<T> read_struct(std::string_view name, const T* caller) {
  T ours{};
  LATENTKV_TRY(read_struct_bytes(name, caller, std::as_writable_bytes(std::span(&ours, 1))));
  return ours;
}

/// Writes the fields that the caller's struct has, and zeroes those that this release lacks.
/// `check_struct` must have passed.
template <class T>
void fill_struct(T* caller, const std::type_identity_t<T>& ours) {
  fill_struct_bytes(caller, std::as_bytes(std::span(&ours, 1)));
}

/// For a field whose 0 stands for a default.
template <class T>
constexpr T or_default(T value, std::type_identity_t<T> fallback) {
  return value == 0 ? fallback : value;
}

}  // namespace latentkv::c_api
