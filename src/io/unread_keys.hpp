// Warns of the keys that the rules have left unread and that may bear on attention.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "field_reader.hpp"
#include "key_vocabulary.hpp"

namespace latentkv::detail {

/// Objects whose members the rules report themselves.
inline constexpr std::string_view kSelfCheckedObjects[] = {
    "rope_scaling", "rope_parameters", "yarn", "per_layer_config", "compress_rates"};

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
  UnreadKeys(FieldReader& reader, int num_layers) : reader_(reader), num_layers_(num_layers) {}

  /// transformers saves these in every nested config too.
  static bool is_setting_of_transformers(std::string_view key) {
    return key == "id2label" || key == "label2id" || key == "return_dict";
  }

  static bool is_empty(const ConfigKeys& keys, std::string_view key) {
    if (keys.is_object(key)) return keys.get_object(key)->names().empty();
    return !keys.has(key) || keys.describe(key) == R"("")" ||
           (keys.is_list(key) && !keys.has(concat(key, ".0")));
  }

  Setting setting_of(const ConfigKeys& keys, std::string_view key) const {
    if (!keys.is_list(key)) return detail::setting_of(keys.describe(key));
    const bool is_by_layer = num_layers_ > 2 && keys.has(concat(key, ".", num_layers_ - 1));
    return is_by_layer ? Setting::on : Setting::other;
  }

  /// `path` is the object's, with a final dot, below the text config.
  void check_members(const ConfigKeys& object, const std::string& path) {
    for (const std::string_view member : object.names()) {
      if (reader_.has_enough_warnings()) return;
      const std::string key = concat(path, member);
      const bool is_read = reader_.is_accounted_for(key);
      const bool is_self_checked =
          std::count(std::begin(kSelfCheckedObjects), std::end(kSelfCheckedObjects), key) > 0;
      if (is_read && (is_self_checked || !object.is_object(member))) continue;
      const KeyName name(key);
      if (name.is_harmless() || is_setting_of_transformers(member) || is_empty(object, member))
        continue;
      const bool is_partly_read = reader_.has_looked_inside(key);
      if (is_read && !is_partly_read) continue;
      if (!is_partly_read && name.may_bear_on_attention(setting_of(object, member))) {
        reader_.warn(unread_key_warning(reader_.name_in_file(key), object.describe(member)));
        reported_.insert(key);
      } else if (object.is_object(member) && (path.empty() || is_partly_read)) {
        check_members(*object.get_object(member), key + ".");
      }
    }
  }

  /// The rules read nothing outside the text config. Files often repeat its keys there.
  void check_enclosing(const ConfigKeys& outer, const ConfigKeys& text_config) {
    for (const std::string_view key : outer.names()) {
      if (reader_.has_enough_warnings()) return;
      if (!KeyName(key).names_attention() || is_empty(outer, key) || text_config.has(key) ||
          setting_of(outer, key) == Setting::off) {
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
