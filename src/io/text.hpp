// Text that comes from files: making it safe to print, and recognising the wrong kind of file.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <concepts>
#include <cstddef>
#include <limits>
#include <locale>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "latentkv/core/status.hpp"

namespace latentkv::detail {

inline constexpr std::string_view kWhitespace = " \t\r\n";
inline constexpr std::string_view kUtf8Bom = "\xEF\xBB\xBF";

struct CodePoint {
  char32_t value = 0;
  std::size_t bytes = 0;
};

/// The first UTF-8 character of `text`, which must not be empty, if it is well formed.
inline std::optional<CodePoint> first_code_point(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return CodePoint{lead, 1};
  const std::size_t bytes = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC0 || lead > 0xF4 || text.size() < bytes) return std::nullopt;
  char32_t value = lead & (0x7FU >> bytes);
  for (const char byte : text.substr(1, bytes - 1)) {
    if ((byte & 0xC0) != 0x80) return std::nullopt;
    value = value << 6 | (byte & 0x3F);
  }
  constexpr std::array<char32_t, 5> kMinValueOfLength = {0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = value >= 0xD800 && value <= 0xDFFF;
  if (value < kMinValueOfLength[bytes] || value > 0x10FFFF || is_surrogate) return std::nullopt;
  return CodePoint{value, bytes};
}

/// True for control characters, line separators and bidirectional formatting marks.
constexpr bool is_unprintable(char32_t value) {
  return value < 0x20 || (value >= 0x7F && value < 0xA0) || (value >= 0x2028 && value <= 0x202E) ||
         (value >= 0x2066 && value <= 0x2069);
}

/// `text` with controls and bytes that are not UTF-8 written as \xNN, cut to about `max_bytes`.
inline std::string printable(std::string_view text, std::size_t max_bytes = 160) {
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string safe;
  while (!text.empty()) {
    if (safe.size() >= max_bytes) return safe + "...";
    const std::optional<CodePoint> point = first_code_point(text);
    if (point && !is_unprintable(point->value)) {
      safe += text.substr(0, point->bytes);
      text.remove_prefix(point->bytes);
    } else {
      const auto byte = static_cast<unsigned char>(text[0]);
      safe += concat("\\x", kHexDigits[byte >> 4], kHexDigits[byte & 0xF]);
      text.remove_prefix(1);
    }
  }
  return safe;
}

inline std::string printable_path(std::string_view path) {
  constexpr std::size_t kMaxPathBytes = 4096;
  return printable(path, kMaxPathBytes);
}

inline std::string_view trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(kWhitespace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kWhitespace) + 1 - first);
}

/// The words of a list that is separated by single spaces.
inline std::vector<std::string_view> words(std::string_view list) {
  std::vector<std::string_view> found;
  while (!list.empty()) {
    found.push_back(list.substr(0, list.find(' ')));
    list.remove_prefix(std::min(found.back().size() + 1, list.size()));
  }
  return found;
}

inline std::string lower_case(std::string_view original) {
  std::string text(original);
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

/// The integer that is the whole of `text`.
template <std::integral Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end) return std::nullopt;
  return value;
}

/// The decimal number, infinity or NaN that is the whole of `text`, whatever the locale. libc++
/// before 20 has no from_chars for floating point.
inline std::optional<double> parse_double(std::string_view text) {
  const bool is_negative = text.starts_with('-');
  const std::string digits = lower_case(text.substr(is_negative ? 1 : 0));
  double value = std::numeric_limits<double>::infinity();
  if (digits == "nan") return std::numeric_limits<double>::quiet_NaN();
  if (digits != "inf" && digits != "infinity") {
    const bool is_decimal = digits.find_first_of("0123456789.") == 0 &&
                            digits.find_first_not_of("0123456789.e+-") == std::string::npos;
    std::istringstream stream(digits);
    stream.imbue(std::locale::classic());
    if (!is_decimal || !(stream >> value) || !stream.eof()) return std::nullopt;
  }
  return is_negative ? -value : value;
}

/// Refuses what a failed download leaves in place of the `expected` kind of file.
inline Status check_not_placeholder(std::string_view bytes, std::string_view expected) {
  constexpr std::size_t kSniffedBytes = 256;
  const std::string start = lower_case(trimmed(bytes.substr(0, kSniffedBytes)));
  if (start.starts_with("version https://git-lfs")) {
    return {StatusCode::not_found, concat("this is a Git LFS pointer, expected ", expected,
                                          "; fetch the file itself with 'git lfs pull'")};
  }
  for (const std::string_view tag : {"<!doctype", "<html", "<head", "<body", "<!--", "<?xml"}) {
    if (start.starts_with(tag)) {
      return invalid("this is an HTML page, expected ", expected,
                     "; download the raw file instead");
    }
  }
  return {};
}

}  // namespace latentkv::detail
