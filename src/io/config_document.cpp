#include "config_document.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "json_parser.hpp"
#include "json_text.hpp"
#include "text.hpp"

namespace latentkv {
namespace detail {

struct ConfigTree {
  Json root = Json::object();
};

struct ConfigNode {
  std::shared_ptr<const ConfigTree> tree;
  const Json* object;
  std::string prefix;                       ///< The object's path with a final dot, or empty.
  std::shared_ptr<const ConfigNode> outer;  ///< Where absent keys are looked for, if anywhere.
};

namespace {

/// Removes and returns the first key of a dotted path.
std::string_view take_key(std::string_view& path) {
  const std::string_view key = path.substr(0, path.find('.'));
  path.remove_prefix(std::min(key.size() + 1, path.size()));
  return key;
}

const Json* find_below(const Json& object, std::string_view path) {
  if (object.is_array()) {
    const std::optional<std::size_t> index = parse_number<std::size_t>(take_key(path));
    if (!index || *index >= object.size()) return nullptr;
    return path.empty() ? &object[*index] : find_below(object[*index], path);
  }
  if (const auto whole = object.find(path); whole != object.end()) return &*whole;
  const auto first = object.find(take_key(path));
  return first == object.end() || path.empty() ? nullptr : find_below(*first, path);
}

/// The innermost node that has the key, else `node` itself.
const ConfigNode& holder_of(const ConfigNode& node, std::string_view key) {
  for (const ConfigNode* next = &node; next != nullptr; next = next->outer.get()) {
    if (find_below(*next->object, key) != nullptr) return *next;
  }
  return node;
}

const Json* find(const ConfigNode& node, std::string_view key) {
  return find_below(*holder_of(node, key).object, key);
}

// A conversion's error is the end of a sentence that starts with the key and its value.

Result<double> to_double(const Json& value) {
  if (value.is_number()) return value.get<double>();
  // transformers writes {"__float__": "Infinity"} for what JSON cannot hold.
  const Json* text = value.is_object() ? find_below(value, "__float__") : &value;
  if (text != nullptr && text->is_string()) {
    const auto number = parse_double(trimmed(text->get_ref<const std::string&>()));
    if (number) return *number;
  }
  return invalid("expected a number");
}

Result<std::int64_t> to_int(const Json& value) {
  constexpr auto kMaxInt64 = std::numeric_limits<std::int64_t>::max();
  const bool is_too_large =
      value.is_number_unsigned() && value.get<std::uint64_t>() > std::uint64_t{kMaxInt64};
  if (value.is_number_integer() && !is_too_large) return value.get<std::int64_t>();
  const Result<double> number = to_double(value);
  if (!number.ok() || *number != std::floor(*number)) return invalid("expected a whole number");
  if (std::abs(*number) >= static_cast<double>(kMaxInt64)) {
    return invalid("which overflows a 64-bit integer");
  }
  return static_cast<std::int64_t>(*number);
}

Result<std::int64_t> to_int_or_flag(const Json& value) {
  return value.is_boolean() ? Result<std::int64_t>(value.get<bool>() ? 1 : 0) : to_int(value);
}

Result<bool> to_bool(const Json& value) {
  if (value.is_string()) {
    const std::string word = lower_case(trimmed(value.get_ref<const std::string&>()));
    if (word == "true" || word == "false") return word == "true";
  }
  const Result<std::int64_t> number = to_int_or_flag(value);
  if (number.ok() && (*number == 0 || *number == 1)) return *number == 1;
  return invalid("expected true or false");
}

Result<std::string> to_text(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  return invalid("expected a string");
}

template <class T>
using Conversion = Result<T> (*)(const Json&);

template <class T>
Result<T> read(const ConfigKeys& keys, const Json* value, std::string_view key,
               std::optional<T> fallback, Conversion<T> convert) {
  const bool is_given = value != nullptr && !value->is_null();
  if (!is_given && fallback) return *std::move(fallback);
  Result<T> converted = is_given ? convert(*value) : convert(Json());
  if (converted.ok()) return converted;
  return invalid(keys.path(key), " is ", keys.describe(key), ", ", converted.status().message());
}

template <class T>
Result<std::vector<T>> read_list(const ConfigKeys& keys, const Json* list, std::string_view key,
                                 Conversion<T> convert) {
  std::vector<T> items;
  if (list == nullptr || list->is_null()) return items;
  if (!list->is_array() || list->size() > kMaxListEntries) {
    return invalid(keys.path(key), " is ", keys.describe(key), ", expected a list of at most ",
                   kMaxListEntries);
  }
  for (const Json& item : *list) {
    Result<T> converted = convert(item);
    if (!converted.ok()) {
      return invalid(keys.path(key), "[", items.size(), "] is ", describe_json(item), ", ",
                     converted.status().message());
    }
    items.push_back(*std::move(converted));
  }
  return items;
}

}  // namespace

ConfigDocument::ConfigDocument() : tree_(std::make_shared<ConfigTree>()) {}

Result<ConfigDocument> ConfigDocument::parse(std::string_view bytes) {
  if (bytes.size() > kMaxConfigBytes) {
    return invalid("the file is larger than a config's limit of ", kMaxConfigMebibytes, " MiB");
  }
  const std::string text = to_utf8(bytes);
  if (trimmed(text).empty()) return invalid("the file is empty, expected a JSON object");
  LATENTKV_TRY(check_not_placeholder(text, "a JSON config"));
  ConfigDocument document;
  LATENTKV_ASSIGN(document.tree_->root, JsonBuilder::parse(text));
  if (!document.tree_->root.is_object()) {
    return invalid("the file holds ", describe_json(document.tree_->root),
                   ", expected a JSON object");
  }
  return document;
}

Status ConfigDocument::set(std::string_view path, std::string_view value) {
  if (std::count(path.begin(), path.end(), '.') >= kMaxConfigDepth) {
    return invalid("the key is deeper than the limit of ", kMaxConfigDepth, " levels");
  }
  Result<Json> parsed = JsonBuilder::parse(value);
  const bool is_meant_as_json = value.starts_with('{') || value.starts_with('[');
  if (!parsed.ok() && is_meant_as_json) return parsed.status();

  Json* target = &tree_->root;
  std::string_view parent;
  do {
    if (!target->is_object() && !target->is_null()) {
      return invalid(printable(parent), " is ", describe_json(*target), ", expected an object");
    }
    parent = take_key(path);
    target = &(*target)[std::string(parent)];
  } while (!path.empty());
  *target = parsed.ok() ? *std::move(parsed) : Json(value);
  return {};
}

ConfigKeys ConfigDocument::root() const {
  return keys_with_parent_fallback("");
}

ConfigKeys ConfigDocument::keys_with_parent_fallback(std::string_view prefix) const {
  auto node = std::make_shared<const ConfigNode>(ConfigNode{tree_, &tree_->root, "", nullptr});
  while (!prefix.empty()) {
    const std::string_view key = take_key(prefix);
    const Json* inner = find_below(*node->object, key);
    if (inner == nullptr || !inner->is_object()) break;
    node = std::make_shared<const ConfigNode>(
        ConfigNode{tree_, inner, concat(node->prefix, key, "."), node});
  }
  return ConfigKeys(std::move(node));
}

}  // namespace detail

bool ConfigKeys::has(std::string_view key) const {
  const detail::Json* value = detail::find(*node_, key);
  return value != nullptr && !value->is_null();
}

bool ConfigKeys::is_null(std::string_view key) const {
  return detail::find(*node_, key) != nullptr && !has(key);
}

bool ConfigKeys::is_list(std::string_view key) const {
  return has(key) && detail::find(*node_, key)->is_array();
}

bool ConfigKeys::is_object(std::string_view key) const {
  return has(key) && detail::find(*node_, key)->is_object();
}

Result<std::int64_t> ConfigKeys::get_int(std::string_view key,
                                         std::optional<std::int64_t> fallback) const {
  return detail::read(*this, detail::find(*node_, key), key, fallback, detail::to_int);
}

Result<int> ConfigKeys::get_size(std::string_view key, int low, int high,
                                 std::optional<int> fallback) const {
  if (!has(key) && fallback) return *fallback;
  LATENTKV_ASSIGN(const std::int64_t size, get_int(key));
  if (size >= low && size <= high) return static_cast<int>(size);
  const char* cause = size > high ? ", which overflows the limit" : "";
  if (size < 0 && low >= 0) cause = ", which is negative";
  return detail::invalid(path(key), " is ", size, cause, "; expected ", low, " to ", high);
}

Result<double> ConfigKeys::get_double(std::string_view key, std::optional<double> fallback) const {
  return detail::read(*this, detail::find(*node_, key), key, fallback, detail::to_double);
}

Result<bool> ConfigKeys::get_bool(std::string_view key, std::optional<bool> fallback) const {
  return detail::read(*this, detail::find(*node_, key), key, fallback, detail::to_bool);
}

Result<std::string> ConfigKeys::get_string(std::string_view key,
                                           std::optional<std::string_view> fallback) const {
  return detail::read(*this, detail::find(*node_, key), key, std::optional<std::string>(fallback),
                      detail::to_text);
}

Result<std::vector<std::int64_t>> ConfigKeys::get_ints(std::string_view key) const {
  return detail::read_list(*this, detail::find(*node_, key), key, detail::to_int_or_flag);
}

Result<std::vector<double>> ConfigKeys::get_doubles(std::string_view key) const {
  return detail::read_list(*this, detail::find(*node_, key), key, detail::to_double);
}

Result<std::vector<std::string>> ConfigKeys::get_strings(std::string_view key) const {
  return detail::read_list(*this, detail::find(*node_, key), key, detail::to_text);
}

Result<ConfigKeys> ConfigKeys::get_object(std::string_view key) const {
  if (!is_object(key)) {
    return detail::invalid(path(key), " is ", describe(key), ", expected an object");
  }
  return ConfigKeys(std::make_shared<const detail::ConfigNode>(
      detail::ConfigNode{node_->tree, detail::find(*node_, key), path(key) + ".", nullptr}));
}

std::vector<std::string_view> ConfigKeys::names() const {
  std::vector<std::string_view> all;
  for (const auto& member : node_->object->get_ref<const detail::Json::object_t&>()) {
    all.emplace_back(member.first);
  }
  return all;
}

std::string ConfigKeys::path(std::string_view key) const {
  return detail::holder_of(*node_, key).prefix + detail::printable(key);
}

std::string ConfigKeys::describe(std::string_view key) const {
  const detail::Json* value = detail::find(*node_, key);
  return value == nullptr ? "missing" : detail::describe_json(*value);
}

}  // namespace latentkv
