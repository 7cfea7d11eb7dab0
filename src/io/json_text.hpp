// Turns a config as people save it into strict JSON, keeping track of where each byte came from.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/core/status.hpp"
#include "text.hpp"

namespace latentkv::detail {

inline constexpr int kMaxConfigDepth = 64;

inline void append_utf8(std::string& text, char32_t value) {
  const int continuations = value < 0x80 ? 0 : value < 0x800 ? 1 : value < 0x10000 ? 2 : 3;
  constexpr unsigned kLeadBits[] = {0x00, 0xC0, 0xE0, 0xF0};
  text += static_cast<char>(kLeadBits[continuations] | value >> (6 * continuations));
  for (int i = continuations - 1; i >= 0; --i) {
    text += static_cast<char>(0x80 | (value >> (6 * i) & 0x3F));
  }
}

/// Converts UTF-16 or UTF-32, according to `unit_bytes`. A character that is not valid becomes '?'.
inline std::string wide_to_utf8(std::string_view bytes, std::size_t unit_bytes, std::endian order) {
  const auto unit_at = [&](std::size_t offset) {
    char32_t unit = 0;
    for (std::size_t i = 0; i < unit_bytes && offset + unit_bytes <= bytes.size(); ++i) {
      const std::size_t next = order == std::endian::big ? i : unit_bytes - 1 - i;
      unit = unit << 8 | static_cast<unsigned char>(bytes[offset + next]);
    }
    return unit;
  };
  constexpr char32_t kHighSurrogates = 0xD800;
  constexpr char32_t kLowSurrogates = 0xDC00;
  constexpr char32_t kSurrogatesEach = 0x400;
  std::string text;
  for (std::size_t offset = 0; offset + unit_bytes <= bytes.size(); offset += unit_bytes) {
    char32_t value = unit_at(offset);
    const char32_t high = value - kHighSurrogates;
    const char32_t low = unit_at(offset + unit_bytes) - kLowSurrogates;
    if (high < kSurrogatesEach && low < kSurrogatesEach) {
      value = 0x10000 + high * kSurrogatesEach + low;
      offset += unit_bytes;
    } else if (high < 2 * kSurrogatesEach || value > 0x10FFFF) {
      value = '?';
    }
    append_utf8(text, value);
  }
  return text;
}

/// The text as UTF-8 without a byte-order mark. A config starts with ASCII, so its zero bytes
/// identify UTF-16 or UTF-32 even without a mark.
inline std::string to_utf8(std::string_view bytes) {
  const auto is_zero = [&](std::size_t index) { return index < bytes.size() && bytes[index] == 0; };
  std::string text;
  if (is_zero(0) && is_zero(1)) {
    text = wide_to_utf8(bytes, 4, std::endian::big);
  } else if (is_zero(2) && is_zero(3)) {
    text = wide_to_utf8(bytes, 4, std::endian::little);
  } else if (bytes.starts_with("\xFE\xFF") || is_zero(0)) {
    text = wide_to_utf8(bytes, 2, std::endian::big);
  } else if (bytes.starts_with("\xFF\xFE") || is_zero(1)) {
    text = wide_to_utf8(bytes, 2, std::endian::little);
  } else {
    text = bytes;
  }
  if (text.starts_with(kUtf8Bom)) text.erase(0, kUtf8Bom.size());
  return text;
}

/// Comments, Markdown fences and trailing commas become spaces. Python's True, False and None
/// become JSON's words, and its bare Infinity and NaN become strings. In strings, bytes that are
/// not UTF-8 become '?'.
class StrictJson {
 public:
  /// `source` is UTF-8, and must outlive the result. Fails only on nesting that is too deep and on
  /// a comment that never ends: other faults are left for the parser to find.
  static Result<StrictJson> from(std::string_view source) {
    StrictJson json(source);
    while (json.read_ < source.size()) {
      LATENTKV_TRY(json.convert_token());
    }
    return json;
  }

  const std::string& text() const { return text_; }

  /// "line 3, column 14" in the source, for an offset into `text()`.
  std::string position(std::size_t offset) const {
    const auto added = std::lower_bound(added_quotes_.begin(), added_quotes_.end(), offset) -
                       added_quotes_.begin();
    return source_position(offset - added);
  }

 private:
  explicit StrictJson(std::string_view source) : source_(source) { text_.reserve(source.size()); }

  std::string source_position(std::size_t offset) const {
    std::size_t line = 1;
    std::size_t column = 1;
    for (std::size_t i = 0; i < std::min(offset, source_.size()); ++i) {
      const bool is_lone_return = source_[i] == '\r' && source_.substr(i + 1, 1) != "\n";
      if (source_[i] == '\n' || is_lone_return) {
        ++line;
        column = 1;
      } else if ((source_[i] & 0xC0) != 0x80) {  // Columns count characters, not bytes.
        ++column;
      }
    }
    return concat("line ", line, ", column ", column);
  }

  void put(std::string_view replacement) {
    text_ += replacement;
    read_ += replacement.size();
  }

  void blank(std::size_t count) {
    text_.append(count, ' ');
    read_ += count;
  }

  Status convert_token() {
    const std::string_view rest = source_.substr(read_);
    const char first = rest[0];
    if (first == ' ' || first == '\n' || first == '\t' || first == '\r') {
      blank(1);
    } else if (first == '#' || rest.starts_with("//") || rest.starts_with("```")) {
      blank(std::min(rest.find_first_of("\r\n"), rest.size()));
    } else if (rest.starts_with("/*")) {
      const std::size_t end = rest.find("*/", 2);
      if (end == std::string_view::npos) {
        return invalid("broken JSON at ", source_position(read_), ": the comment never ends");
      }
      blank(end + 2);
    } else {
      LATENTKV_TRY(track_structure(first));
      if (first == '"') {
        convert_string();
      } else if (!convert_python_word(rest)) {
        // The parser would take a zero byte for the end of the file.
        put(first == '\0' ? "?" : rest.substr(0, 1));
      }
    }
    return {};
  }

  Status track_structure(char token) {
    if (token == '{' || token == '[') ++depth_;
    if (depth_ > kMaxConfigDepth) {
      return invalid("the nesting at ", source_position(read_), " is deeper than the limit of ",
                     kMaxConfigDepth, " levels");
    }
    if (token == '}' || token == ']') {
      depth_ = std::max(depth_ - 1, 0);
      if (comma_after_value_) text_[*comma_after_value_] = ' ';
    }
    const bool follows_value = previous_token_ != '{' && previous_token_ != '[' &&
                               previous_token_ != ',' && previous_token_ != ':';
    comma_after_value_.reset();
    if (token == ',' && follows_value) comma_after_value_ = text_.size();
    previous_token_ = token;
    return {};
  }

  void convert_string() {
    put("\"");
    bool escaped = false;
    while (read_ < source_.size()) {
      const std::string_view rest = source_.substr(read_);
      const std::optional<CodePoint> point = first_code_point(rest);
      put(point ? rest.substr(0, point->bytes) : "?");
      if (rest[0] == '"' && !escaped) return;
      escaped = rest[0] == '\\' && !escaped;
    }
  }

  bool convert_python_word(std::string_view rest) {
    if (rest[0] != '-' && (rest[0] < 'A' || rest[0] > 'Z')) return false;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!rest.starts_with(word)) continue;
      add_quote();
      put(word);
      add_quote();
      return true;
    }
    constexpr std::pair<std::string_view, std::string_view> kWords[] = {
        {"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (const auto& [python, json] : kWords) {
      if (!rest.starts_with(python)) continue;
      put(json);
      return true;
    }
    return false;
  }

  void add_quote() {
    added_quotes_.push_back(static_cast<std::uint32_t>(text_.size()));
    text_ += '"';
  }

  std::string_view source_;
  std::size_t read_ = 0;
  std::string text_;
  /// Offsets of the only bytes of `text_` that stand for no byte of the source.
  std::vector<std::uint32_t> added_quotes_;
  int depth_ = 0;
  char previous_token_ = ',';
  /// Offset in `text_` of the previous token, if it is a comma after a value. A closing bracket
  /// next makes it a trailing comma.
  std::optional<std::size_t> comma_after_value_;
};

}  // namespace latentkv::detail
