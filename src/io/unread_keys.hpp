// Warns of the keys that the rules have left unread and that may bear on attention.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "field_reader.hpp"
#include "key_vocabulary.hpp"

namespace latentkv::detail {

class UnreadKeys {
 public:
  /// `levels`: the file's root, then each object on the way down to the one that `reader` reads.
  /// Returns the keys of that one which got a warning.
  static KeySet report(FieldReader& reader, const std::vector<ConfigKeys>& levels, int num_layers) {
    UnreadKeys unread(reader, num_layers);
    unread.check_members(levels.back(), "");
    for (std::size_t level = 0; level + 1 < levels.size(); ++level) {
      unread.check_enclosing(levels[level], levels.back());
    }
    return std::move(unread.reported_);
  }

 private:
  /// Each member's name repeats its object's path, so a long path would make the time quadratic.
  static constexpr std::size_t kMaxPathBytes = 256;

  UnreadKeys(FieldReader& reader, int num_layers) : reader_(reader), num_layers_(num_layers) {}

  /// Whether the rules report the unread members of the object `key` themselves.
  static bool is_self_checked(std::string_view key) {
    return key == "rope_scaling" || key == "rope_parameters" || key == "yarn" ||
           key == "per_layer_config" || key == "compress_rates";
  }

  /// transformers saves these in every nested config too.
  static bool is_setting_of_transformers(std::string_view key) {
    return key == "id2label" || key == "label2id" || key == "return_dict";
  }

  /// Returns nothing for a value that is null or empty.
  std::optional<Setting> setting_of(const ConfigKeys& keys, std::string_view key) const {
    const std::string value = keys.describe(key);
    if (value == "null" || value == R"("")") return std::nullopt;
    // Only lists and objects are described in words, so other values need no more look-ups.
    if (!value.starts_with('a')) return detail::setting_of(value);
    const bool is_list = keys.is_list(key);
    if (is_list ? keys.describe(concat(key, ".0")) == "missing"
                : keys.get_object(key)->names().empty()) {
      return std::nullopt;
    }
    const bool is_by_layer =
        is_list && num_layers_ > 2 && keys.has(concat(key, ".", num_layers_ - 1));
    return is_by_layer ? Setting::on : Setting::other;
  }

  /// `path` is the object's, with a final dot, below the text config.
  void check_members(const ConfigKeys& object, const std::string& path) {
    for (const std::string_view member : object.names()) {
      if (reader_.has_enough_warnings()) return;
      const std::string key = concat(path, member);
      const KeyName name(key);
      if (name.is_harmless() || is_setting_of_transformers(member)) continue;
      const bool is_partly_read = reader_.has_looked_inside(key) && object.is_object(member);
      if (reader_.is_accounted_for(key) && (!is_partly_read || is_self_checked(key))) continue;
      const std::optional<Setting> setting = setting_of(object, member);
      if (!setting) continue;
      if (!is_partly_read && name.may_bear_on_attention(*setting)) {
        reader_.warn(unread_key_warning(reader_.name_in_file(key), object.describe(member)));
        reported_.insert(key);
      } else if ((path.empty() || is_partly_read) && key.size() <= kMaxPathBytes &&
                 object.is_object(member)) {
        check_members(*object.get_object(member), key + ".");
      }
    }
  }

  /// The rules read nothing outside the text config. Files often repeat its keys there.
  void check_enclosing(const ConfigKeys& outer, const ConfigKeys& text_config) {
    for (const std::string_view key : outer.names()) {
      if (reader_.has_enough_warnings()) return;
      if (!KeyName(key).names_attention() || text_config.has(key) ||
          setting_of(outer, key).value_or(Setting::off) == Setting::off) {
        continue;
      }
      reader_.warn(concat(outer.path(key), " is ", outer.describe(key),
                          ", which lies outside the text model's config and is not applied"));
    }
  }

  FieldReader& reader_;
  int num_layers_;
  KeySet reported_;
};

}  // namespace latentkv::detail
