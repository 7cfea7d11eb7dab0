// What the command and the examples print: JSON, messages, sizes and tables.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace latentkv::cli {

/// A JSON value under construction. Objects keep the order of their keys.
class Json {
 public:
  using List = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;
  using Value = std::variant<std::monostate, bool, std::int64_t, double, std::string, List, Object>;

  /// null
  Json() = default;
  Json(bool value) : value_(value) {}
  template <std::integral Integer>
  Json(Integer value) : value_(static_cast<std::int64_t>(value)) {}
  /// NaN and the infinities print as null.
  Json(double value) : value_(value) {}
  Json(const char* text) : value_(std::string(text)) {}
  Json(std::string_view text) : value_(std::string(text)) {}
  Json(std::string text) : value_(std::move(text)) {}
  template <class T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}
  template <class T>
  Json(const std::vector<T>& items) : value_(List(items.begin(), items.end())) {}

  /// An empty object.
  static Json object();

  /// Makes this an object, unless it is one, and sets a key.
  Json& set(std::string_view key, Json value);

  const Value& value() const { return value_; }
  /// Indented and pure ASCII. Bytes that are not UTF-8 become U+FFFD.
  std::string text() const;

 private:
  Value value_;
};

void print_json(const Json& json);

/// One line on standard output.
void print_line(std::string_view text);

/// One line on standard error, for progress and warnings. Control characters are escaped.
void print_note(std::string_view text);

/// "656 B", "68.6 KiB", "1.25 GiB"
std::string format_bytes(double bytes);

/// `value` to `digits` significant digits, as printf's %g.
std::string format_number(double value, int digits);

/// The rows on standard output, each column as wide as its widest cell.
void print_table(const std::vector<std::vector<std::string>>& rows, std::string_view indent = "");

}  // namespace latentkv::cli
