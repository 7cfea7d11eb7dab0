// Typed, read-only access to the keys of a config file.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/export.hpp"

namespace latentkv {

namespace detail {
class ConfigDocument;
struct ConfigNode;
}  // namespace detail

/// One object of a config. A key may be a path, such as "quantization_config.quant_method", in
/// which a number picks an entry of a list. In a nested text config, a key that is absent is looked
/// for in the enclosing objects.
///
/// A getter returns `fallback` for a key that is absent or null, and fails if there is no fallback.
/// Errors name the key and the value. 7168, 7168.0 and "7168" are the same integer; 0 and 1 are
/// booleans too. Cheap to copy; a copy keeps the document alive.
class LATENTKV_EXPORT ConfigKeys {
 public:
  /// Whether the key is there and is not null.
  bool has(std::string_view key) const;
  bool is_null(std::string_view key) const;
  bool is_list(std::string_view key) const;
  bool is_object(std::string_view key) const;

  Result<std::int64_t> get_int(std::string_view key,
                               std::optional<std::int64_t> fallback = {}) const;
  /// An integer from `low` to `high`.
  Result<int> get_size(std::string_view key, int low, int high,
                       std::optional<int> fallback = {}) const;
  Result<double> get_double(std::string_view key, std::optional<double> fallback = {}) const;
  Result<bool> get_bool(std::string_view key, std::optional<bool> fallback = {}) const;
  Result<std::string> get_string(std::string_view key,
                                 std::optional<std::string_view> fallback = {}) const;

  /// Lists of up to 65,536 entries. A key that is absent or null gives an empty list.
  Result<std::vector<std::int64_t>> get_ints(std::string_view key) const;
  Result<std::vector<double>> get_doubles(std::string_view key) const;
  Result<std::vector<std::string>> get_strings(std::string_view key) const;

  Result<ConfigKeys> get_object(std::string_view key) const;
  /// This object's own keys, sorted. The text lasts as long as the document.
  std::vector<std::string_view> names() const;

  /// The key's full path in the file, such as "text_config.hidden_size".
  std::string path(std::string_view key) const;
  /// The key's value as one short line of printable text, for messages.
  std::string describe(std::string_view key) const;

 private:
  friend class detail::ConfigDocument;

  explicit ConfigKeys(std::shared_ptr<const detail::ConfigNode> node) : node_(std::move(node)) {}

  std::shared_ptr<const detail::ConfigNode> node_;
};

}  // namespace latentkv
