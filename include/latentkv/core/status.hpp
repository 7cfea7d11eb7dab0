// How every fallible call reports its outcome. Nothing here throws, prints or aborts.
#pragma once

#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace latentkv {

enum class StatusCode {
  ok = 0,
  invalid_argument,  ///< The input is wrong; the message names the field.
  unsupported,       ///< The input is valid, but asks for something that is not implemented.
  out_of_memory,     ///< Memory or cache pages ran out.
  not_found,         ///< A file or tensor does not exist.
  io_error,          ///< A file exists but cannot be read or written.
  device_error,      ///< A GPU's runtime refused a call; the message quotes it.
};

/// Success, or a code with a one-line message. Success allocates nothing.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == StatusCode::ok; }
  StatusCode code() const { return code_; }
  const std::string& message() const { return message_; }

  /// The same error with "`context`: " in front. Success stays success.
  Status with_context(std::string_view context) const {
    return ok() ? Status() : Status(code_, std::string(context) + ": " + message_);
  }

 private:
  StatusCode code_ = StatusCode::ok;
  std::string message_;
};

/// A value, or the error that prevented it. `*` and `->` require `ok()`.
template <class T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Status error)
      : status_(error.ok() ? Status(StatusCode::invalid_argument, "a Result was given no value")
                           : std::move(error)) {}

  bool ok() const { return value_.has_value(); }
  const Status& status() const { return status_; }

  T& operator*() & { return *value_; }
  const T& operator*() const& { return *value_; }
  /// By value, so that `for (auto x : *make())` does not dangle.
  T operator*() && { return std::move(*value_); }
  T* operator->() { return &*value_; }
  const T* operator->() const { return &*value_; }

 private:
  Status status_;
  std::optional<T> value_;
};

namespace detail {

template <class T>
void append_text(std::string& text, const T& part) {
  if constexpr (std::is_same_v<T, bool>) {
    text += part ? "true" : "false";
  } else if constexpr (std::is_arithmetic_v<T> && !std::is_same_v<T, char>) {
    std::array<char, 32> digits{};  // Holds the shortest form of any double.
    const auto written = std::to_chars(digits.data(), digits.data() + digits.size(), part);
    text.append(digits.data(), written.ptr);
  } else {
    text += part;
  }
}

/// Joins strings and numbers, whatever the locale.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append_text(text, parts), ...);
  return text;
}

template <class... Parts>
Status invalid(const Parts&... parts) {
  return Status(StatusCode::invalid_argument, concat(parts...));
}

template <class... Parts>
Status unsupported(const Parts&... parts) {
  return Status(StatusCode::unsupported, concat(parts...));
}

/// Refuses a value outside [low, high], naming the field, the value and the bounds.
inline Status check_range(std::string_view field, long long value, long long low, long long high) {
  if (value >= low && value <= high) return {};
  if (low == high) return invalid(field, " is ", value, ", expected ", low);
  return invalid(field, " is ", value, ", expected ", low, " to ", high);
}

}  // namespace detail
}  // namespace latentkv

/// Returns from the calling function if `expression`, a Status, is an error.
#define LATENTKV_TRY(expression)                         \
  do {                                                   \
    ::latentkv::Status latentkv_outcome = (expression);  \
    if (!latentkv_outcome.ok()) return latentkv_outcome; \
  } while (false)

/// Assigns the value of `expression`, a Result, to `target`, or returns its error:
/// `LATENTKV_ASSIGN(const Plan plan, Plan::create(...));`
#define LATENTKV_ASSIGN(target, expression) \
  LATENTKV_DETAIL_ASSIGN(LATENTKV_DETAIL_JOIN(latentkv_result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations and names.
#define LATENTKV_DETAIL_ASSIGN(result, target, expression) \
  auto result = (expression);                              \
  if (!result.ok()) return result.status();                \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define LATENTKV_DETAIL_JOIN(a, b) LATENTKV_DETAIL_PASTE(a, b)
#define LATENTKV_DETAIL_PASTE(a, b) a##b
