// Builds a JSON tree without exceptions, refusing a key that has two different values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "json_text.hpp"
#include "latentkv/core/status.hpp"
#include "text.hpp"

namespace latentkv::detail {

using Json = nlohmann::json;

/// The longest list that can be read. The parser keeps one extra entry of a longer list, to mark it
/// as too long.
inline constexpr std::size_t kMaxListEntries = 1 << 16;

inline std::string describe_json(const Json& value) {
  constexpr std::size_t kMaxValueBytes = 60;
  if (value.is_object()) return "an object";
  if (value.size() > kMaxListEntries) return concat("a list of over ", kMaxListEntries);
  if (value.is_array()) return concat("a list of ", value.size());
  if (value.is_string()) {
    return concat('"', printable(value.get_ref<const std::string&>(), kMaxValueBytes), '"');
  }
  if (value.is_number_float()) return concat(value.get<double>());
  return value.dump();
}

/// A SAX handler for nlohmann_json.
class JsonBuilder {
 public:
  static Result<Json> parse(std::string_view utf8) {
    LATENTKV_ASSIGN(const StrictJson source, StrictJson::from(utf8));
    JsonBuilder builder(source);
    if (!Json::sax_parse(source.text(), &builder)) return builder.error_;
    return std::move(builder.root_);
  }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) { return add(nullptr); }

  bool start_object(std::size_t /*size*/) { return open(Json::object()); }
  bool start_array(std::size_t /*size*/) { return open(Json::array()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& name) {
    open_.back().key = std::move(name);
    return true;
  }

  bool parse_error(std::size_t bytes_read, const std::string& token, const Json::exception& error) {
    constexpr int kNumberOverflow = 406;
    const std::string position = source_.position(bytes_read - 1);
    if (error.id == kNumberOverflow) {
      error_ = invalid(current_path(), " is ", printable(token), " at ", position,
                       ", which overflows every number type");
      return false;
    }
    // what() is "[id] parse error at <its own position>: <context> - <cause>; last read: ...".
    std::string_view cause = error.what();
    if (const std::size_t dash = cause.find(" - "); dash != std::string_view::npos) {
      cause.remove_prefix(dash + 3);
    }
    const std::string path = current_path();
    error_ = invalid("broken JSON at ", position, path.empty() ? "" : ", near key ", path, ": ",
                     printable(cause.substr(0, cause.find("; last read"))));
    return false;
  }

 private:
  struct OpenValue {
    Json container;
    std::string key;  ///< In an object, the key that was read last.
  };

  explicit JsonBuilder(const StrictJson& source) : source_(source) {}

  std::string current_path() const {
    std::string path;
    for (const OpenValue& level : open_) {
      if (!level.key.empty()) path += concat(path.empty() ? "" : ".", printable(level.key));
    }
    return printable(path);
  }

  bool open(Json container) {
    open_.push_back({std::move(container), {}});
    return true;
  }

  bool close() {
    Json value = std::move(open_.back().container);
    open_.pop_back();
    return add(std::move(value));
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
      return true;
    }
    OpenValue& parent = open_.back();
    if (parent.container.is_array()) {
      if (parent.container.size() <= kMaxListEntries) parent.container.push_back(std::move(value));
      return true;
    }
    const auto earlier = parent.container.find(parent.key);
    if (earlier == parent.container.end()) {
      parent.container.emplace(parent.key, std::move(value));
    } else if (*earlier != value) {
      error_ = invalid("duplicate key ", current_path(), " has two values, ",
                       describe_json(*earlier), " and ", describe_json(value), "; keep one");
    }
    return error_.ok();
  }

  const StrictJson& source_;
  std::vector<OpenValue> open_;
  Json root_;
  Status error_;
};

}  // namespace latentkv::detail
