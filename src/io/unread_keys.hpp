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
#include "latentkv/config/model_arch_config.hpp"

namespace latentkv::detail {

class UnreadKeys {
 public:
  /// `levels`: the file's root, then each object on the way down to the one that `reader` reads.
  /// Returns the keys of that one which got a warning.
  static KeySet report(FieldReader& reader, const std::vector<ConfigKeys>& levels,
                       const ModelArchConfig& arch) {
    const auto layers = arch.layers();
    const bool has_other_layers = std::any_of(layers.begin(), layers.end(),
                                              [](const auto& layer) { return layer.empty(); }) ||

                                  levels.back().has("linear_attn_config.full_attn_layers");
    UnreadKeys unread(reader, has_other_layers);
    unread.check_members(levels.back(), "");
    for (std::size_t level = 0; level + 1 < levels.size(); ++level) {
      unread.check_enclosing(levels[level], levels.back());
    }
    return std::move(unread.reported_);
  }

 private:
  /// Each member's name repeats its object's path, so a long path would make the time quadratic.
  static constexpr std::size_t kMaxPathBytes = 256;

  UnreadKeys(FieldReader& reader, bool has_other_layers)
      : reader_(reader), has_other_layers_(has_other_layers) {}

  /// Whether the rules report the unread members of the object `key` themselves.
  static bool is_self_checked(std::string_view key) {
    return key == "rope_scaling" || key == "rope_parameters" || key == "yarn" ||
           key == "per_layer_config" || key == "compress_rates";
  }

  /// transformers saves these in every nested config too.
  static bool is_setting_of_transformers(std::string_view key) {
    return key == "id2label" || key == "label2id" || key == "return_dict";
  }

  /// `value` is the description of `key` in `keys`.
  static bool is_empty(const ConfigKeys& keys, std::string_view key, std::string_view value) {
    // Only lists and objects are described in words, so other values need no more look-ups.
    if (!value.starts_with('a')) return value == "null" || value == R"("")";
    return keys.is_list(key) ? keys.describe(concat(key, ".0")) == "missing"
                             : keys.get_object(key)->names().empty();
  }

  /// `path` is the object's, with a final dot, below the text config.
  void check_members(const ConfigKeys& object, const std::string& path) {
    for (const std::string_view member : object.names()) {
      if (reader_.has_enough_warnings()) return;
      const std::string key = concat(path, member);
      const KeyClassifier name(key, has_other_layers_);
      if (name.is_harmless() || is_setting_of_transformers(member)) continue;
      const bool is_partly_read = reader_.has_looked_inside(key) && object.is_object(member);
      if (reader_.is_accounted_for(key) && (!is_partly_read || is_self_checked(key))) continue;
      const std::string value = object.describe(member);
      if (is_empty(object, member, value)) continue;
      const bool is_entered = (is_partly_read || !name.names_attention()) &&
                              key.size() <= kMaxPathBytes && object.is_object(member);
      if (is_entered) {
        check_members(*object.get_object(member), key + ".");
      } else if (name.may_bear_on_attention(is_off(value))) {
        reader_.warn(unread_key_warning(reader_.name_in_file(key), value));
        reported_.insert(key);
      }
    }
  }

  /// The rules read nothing outside the text config. Files often repeat its keys there.
  void check_enclosing(const ConfigKeys& outer, const ConfigKeys& text_config) {
    for (const std::string_view key : outer.names()) {
      if (reader_.has_enough_warnings()) return;
      if (!KeyClassifier(key, has_other_layers_).names_attention() || text_config.has(key))
        continue;
      const std::string value = outer.describe(key);
      if (is_empty(outer, key, value) || is_off(value)) continue;
      reader_.warn(concat(outer.path(key), " is ", value,
                          ", which lies outside the text model's config and is not applied"));
    }
  }

  FieldReader& reader_;
  bool has_other_layers_;
  KeySet reported_;
};

}  // namespace latentkv::detail
