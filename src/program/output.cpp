#include "program/output.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstdio>
#include <limits>

#include "program/messages.hpp"

namespace latentkv::cli {
namespace {

void write_line(std::FILE* stream, std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fputc('\n', stream);
}

std::size_t character_count(std::string_view utf8) {
  return std::count_if(utf8.begin(), utf8.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
}

/// False for control characters, line separators and bidirectional overrides.
bool is_safe_to_print(char32_t code_point) {
  const auto in_range = [&](char32_t first, char32_t last) {
    return code_point >= first && code_point <= last;
  };
  return code_point >= 0x20 && !in_range(0x7F, 0x9F) && !in_range(0x2028, 0x202E) &&
         !in_range(0x2066, 0x2069);
}

/// The length in bytes of the first character of `text`, which is not empty. Returns 0 if that
/// character is not valid UTF-8 or is not safe to print.
std::size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const std::size_t length = std::countl_one(lead);
  if (length == 0) return is_safe_to_print(lead) ? 1 : 0;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  char32_t code_point = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    code_point = (code_point << 6) | (byte & 0x3F);
  }
  constexpr std::array<char32_t, 3> kMinCodePoint = {0x80, 0x800, 0x10000};  // For 2 to 4 bytes.
  const bool is_overlong = code_point < kMinCodePoint[length - 2];
  const bool is_surrogate = code_point >= 0xD800 && code_point <= 0xDFFF;
  if (is_overlong || is_surrogate || code_point > 0x10FFFF) return 0;
  return is_safe_to_print(code_point) ? length : 0;
}

/// Writes each byte that is not part of a printable character as \xNN.
std::string escape_for_terminal(std::string_view text) {
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string escaped;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    if (length > 0) {
      escaped += text.substr(0, length);
    } else {
      const auto byte = static_cast<unsigned char>(text.front());
      escaped += concat("\\x", kHexDigits[byte / 16], kHexDigits[byte % 16]);
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return escaped;
}

}  // namespace

void print_line(std::string_view text) {
  write_line(stdout, text);
}

void print_note(std::string_view text) {
  write_line(stderr, escape_for_terminal(text));
}

std::string format_bytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  constexpr double kUnitRatio = 1024;
  std::size_t unit = 0;
  while (bytes >= kUnitRatio && unit + 1 < kUnits.size()) {
    bytes /= kUnitRatio;
    ++unit;
  }
  constexpr double kRoundsToFourDigits = 999.5;
  return concat(format_number(bytes, bytes < kRoundsToFourDigits ? 3 : 4), " ", kUnits[unit]);
}

std::string format_number(double value, int digits) {
  std::array<char, 32> text{};
  const int precision = std::min(digits, std::numeric_limits<double>::max_digits10);
  const auto written = std::to_chars(text.data(), text.data() + text.size(), value,
                                     std::chars_format::general, precision);
  return {text.data(), written.ptr};
}

void print_table(const std::vector<std::vector<std::string>>& rows, std::string_view indent) {
  constexpr std::size_t kGap = 2;
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    // Nothing follows a row's last cell, so a long one does not widen its column.
    for (std::size_t column = 0; column + 1 < row.size(); ++column) {
      widths[column] = std::max(widths[column], character_count(row[column]));
    }
  }
  for (const auto& row : rows) {
    std::string line(indent);
    for (std::size_t column = 0; column < row.size(); ++column) {
      line += row[column];
      if (column + 1 == row.size()) break;
      line.append(widths[column] - character_count(row[column]) + kGap, ' ');
    }
    line.erase(line.find_last_not_of(' ') + 1);
    print_line(line);
  }
}

}  // namespace latentkv::cli
