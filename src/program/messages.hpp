// Builds messages and errors from strings and numbers.
#pragma once

#include <array>
#include <charconv>
#include <string>
#include <type_traits>

#include "latentkv/core/status.hpp"

namespace latentkv::cli {

template <class Part>
void append_part(std::string& text, const Part& part) {
  if constexpr (std::is_arithmetic_v<Part> && !std::is_same_v<Part, char>) {
    std::array<char, 32> digits{};  // Enough for the shortest form of any double.
    char* const end = std::to_chars(digits.data(), digits.data() + digits.size(), part).ptr;
    text.append(digits.data(), end);
  } else {
    text += part;
  }
}

/// Joins strings and numbers. The locale has no effect on the numbers.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append_part(text, parts), ...);
  return text;
}

template <class... Parts>
Status invalid(const Parts&... parts) {
  return {StatusCode::invalid_argument, concat(parts...)};
}

template <class... Parts>
Status unsupported(const Parts&... parts) {
  return {StatusCode::unsupported, concat(parts...)};
}

}  // namespace latentkv::cli
