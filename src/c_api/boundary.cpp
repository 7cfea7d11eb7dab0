#include "boundary.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <exception>
#include <limits>
#include <new>

namespace latentkv::c_api {
namespace {

static_assert(LATENTKV_VERSION_NUMBER == LATENTKV_PROJECT_VERSION_NUMBER,
              "latentkv.h and CMakeLists.txt must state the same version");

/// Longer messages are truncated. A fixed size lets "out of memory" be reported without allocating.
constexpr std::size_t kMessageBytes = 1024;
thread_local char last_error[kMessageBytes];

constexpr std::size_t kSizeFieldBytes = sizeof(std::size_t);
/// Far above any struct's size, and far below most values that were left uninitialised.
constexpr std::size_t kMaxStructBytes = 4096;

latentkv_status store(const char* function, latentkv_status code, const char* message) {
  std::snprintf(last_error, kMessageBytes, "%s: %s", function, message);
  return code;
}

latentkv_status to_code(StatusCode code) {
  switch (code) {
    case StatusCode::ok: return LATENTKV_OK;
    case StatusCode::invalid_argument: return LATENTKV_ERROR_INVALID_ARGUMENT;
    case StatusCode::unsupported: return LATENTKV_ERROR_UNSUPPORTED;
    case StatusCode::out_of_memory: return LATENTKV_ERROR_OUT_OF_MEMORY;
    case StatusCode::not_found: return LATENTKV_ERROR_NOT_FOUND;
    case StatusCode::io_error: return LATENTKV_ERROR_IO;
    case StatusCode::device_error: return LATENTKV_ERROR_DEVICE;
  }
  return LATENTKV_ERROR_INTERNAL;
}

std::size_t struct_size(const void* caller) {
  std::size_t size = 0;
  std::memcpy(&size, caller, kSizeFieldBytes);
  return size;
}

}  // namespace

latentkv_status report(const char* function, const Status& error) noexcept {
  return store(function, to_code(error.code()), error.message().c_str());
}

latentkv_status report_exception(const char* function) noexcept {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return store(function, LATENTKV_ERROR_OUT_OF_MEMORY, "the heap is out of memory");
  } catch (const std::exception& error) {
    return store(function, LATENTKV_ERROR_INTERNAL, error.what());
  } catch (...) {
    return store(function, LATENTKV_ERROR_INTERNAL, "an exception of unknown type");
  }
}

Status check_not_null(std::string_view name, const void* pointer) {
  return pointer != nullptr ? Status() : detail::invalid(name, " is null");
}

Status check_reserved(std::string_view name, std::int32_t reserved) {
  if (reserved == 0) return {};
  return detail::unsupported(name, ".reserved is ", reserved, ", expected 0");
}

Status check_array(std::string_view name, const void* data, std::size_t count,
                   std::size_t element_bytes) {
  constexpr auto kMaxBytes = static_cast<std::size_t>(std::numeric_limits<std::ptrdiff_t>::max());
  if (count > kMaxBytes / element_bytes) {
    return detail::invalid(name, " is said to have ", count, " entries, more than memory holds");
  }
  if (data != nullptr || count == 0) return {};
  return detail::invalid(name, " is null, expected ", count, " entries");
}

Status check_struct(std::string_view name, const void* caller) {
  LATENTKV_TRY(check_not_null(name, caller));
  const std::size_t size = struct_size(caller);
  // A struct_size that covers only the size field is refused too, as that is what `sizeof` gives
  // for a pointer.
  if (size > kSizeFieldBytes && size <= kMaxStructBytes && size % kSizeFieldBytes == 0) return {};
  return detail::invalid(name, ".struct_size is ", size, ", expected the sizeof of the struct");
}

Status read_struct_bytes(std::string_view name, const void* caller, std::span<std::byte> ours) {
  LATENTKV_TRY(check_struct(name, caller));
  const std::span theirs(static_cast<const std::byte*>(caller), struct_size(caller));
  for (std::size_t offset = ours.size(); offset < theirs.size(); ++offset) {
    if (theirs[offset] != std::byte{0}) {
      return detail::unsupported(name, " sets a field at byte ", offset, ", but this release of ",
                                 "the library knows only its first ", ours.size(), " bytes");
    }
  }
  std::memcpy(ours.data(), caller, std::min(theirs.size(), ours.size()));
  return {};
}

void fill_struct_bytes(void* caller, std::span<const std::byte> ours) {
  const std::span theirs(static_cast<std::byte*>(caller), struct_size(caller));
  for (std::size_t offset = kSizeFieldBytes; offset < theirs.size(); ++offset) {
    theirs[offset] = offset < ours.size() ? ours[offset] : std::byte{0};
  }
}

}  // namespace latentkv::c_api

int32_t latentkv_version() {
  return LATENTKV_VERSION_NUMBER;
}

const char* latentkv_last_error() {
  return latentkv::c_api::last_error;
}
