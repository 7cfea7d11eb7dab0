// Looks a key up through overrides, aliases and family defaults, and records the rules' errors,
// warnings and value origins.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "config_document.hpp"
#include "families.hpp"
#include "latentkv/config/rope.hpp"
#include "latentkv/io/config_file.hpp"
#include "text.hpp"

namespace latentkv::detail {

using KeySet = std::set<std::string, std::less<>>;
/// From a config.json key to the name it has in the file, where it was translated from another.
using KeyNames = std::map<std::string, std::string, std::less<>>;

/// `key`, then its aliases.
inline std::vector<std::string_view> spellings_of(std::string_view key) {
  std::vector<std::string_view> spellings;
  for (const Alias& alias : kAliases) {
    if (alias.key == key) spellings = words(alias.spellings);
  }
  spellings.insert(spellings.begin(), key);
  return spellings;
}

/// The rows of `kFamilies` that apply to one model.
struct FamilyKeys {
  ConfigDocument defaults;
  ConfigDocument fixed;
  bool is_known = false;  ///< Whether any row applies.

  /// `names`: the model's types and lower-cased architectures.
  static Result<FamilyKeys> matching(std::span<const std::string> names, const ConfigKeys& keys) {
    FamilyKeys family;
    for (const Family& row : kFamilies) {
      if (!matches(row, names, keys)) continue;
      family.is_known = true;
      LATENTKV_TRY(add_absent(row.defaults, family.defaults));
      LATENTKV_TRY(add_absent(row.fixed, family.fixed));
    }
    return family;
  }

 private:
  static bool matches(const Family& row, std::span<const std::string> names,
                      const ConfigKeys& keys) {
    for (std::string_view pattern : words(row.names)) {
      if (pattern.starts_with('.') && keys.has(pattern.substr(1))) return true;
      const bool is_prefix = pattern.ends_with('*');
      pattern.remove_suffix(is_prefix ? 1 : 0);
      for (const std::string& name : names) {
        if (is_prefix ? name.starts_with(pattern) : name == pattern) return true;
      }
    }
    return false;
  }

  static Status add_absent(std::string_view assignments, ConfigDocument& document) {
    for (const std::string_view assignment : words(assignments)) {
      const std::string_view key = assignment.substr(0, assignment.find('='));
      if (document.root().has(key) || document.root().is_null(key)) continue;
      LATENTKV_TRY(document.set(key, assignment.substr(key.size() + 1)));
    }
    return {};
  }
};

/// Keys are named as transformers names them. A read that fails records its error, unless one is
/// recorded already, and returns a value in range: so rules read straight through and check
/// `status()` once.
class FieldReader {
 public:
  FieldReader(ConfigKeys file, const FamilyKeys& family, KeySet overridden, KeyNames file_names)
      : file_(std::move(file)),
        defaults_(family.defaults.root()),
        fixed_(family.fixed.root()),
        overridden_(std::move(overridden)),
        file_names_(std::move(file_names)) {}

  /// Keys with this prefix, such as "swa_", are preferred to those without until it is changed.
  void prefer_prefix(std::string_view prefix) { prefix_ = prefix; }
  bool family_sets(std::string_view key) const { return defaults_.has(key); }
  bool is_overridden(std::string_view key) const { return overridden_.contains(key); }
  /// Whether the key's value comes from an override, under any of the key's spellings.
  bool comes_from_override(std::string_view key) { return overridden_.contains(find(key).key); }
  void forget_family() { defaults_ = fixed_ = ConfigDocument().root(); }

  /// Whether the key has a value other than null.
  bool has(std::string_view key) { return ask(key, &ConfigKeys::has); }
  bool is_null(std::string_view key) { return ask(key, &ConfigKeys::is_null); }
  bool is_list(std::string_view key) { return ask(key, &ConfigKeys::is_list); }
  bool is_object(std::string_view key) { return ask(key, &ConfigKeys::is_object); }
  bool is_word(std::string_view key) {
    const Source source = find(key);
    return source.keys.get_string(source.key).ok() && !source.keys.get_double(source.key).ok();
  }

  /// Whether the key, of any type, has a value other than null, false and 0.
  bool is_on(std::string_view key) {
    const Source source = find(key);
    const Result<bool> flag = source.keys.get_bool(source.key, false);
    return !flag.ok() || *flag;
  }

  int size(std::string_view key, int low, int high, std::optional<int> fallback = {}) {
    const Source source = find(key);
    return take(source, source.keys.get_size(source.key, low, high, fallback), low);
  }

  /// Whether the key is -1, which some configs write for a limit that does not apply.
  bool is_unlimited(std::string_view key) {
    const Source source = find(key);
    const Result<std::int64_t> value = source.keys.get_int(source.key);
    return value.ok() && *value == -1;
  }

  /// A finite number above 0, or at least 0 if that is the fallback.
  double number(std::string_view key, std::optional<double> fallback = {}) {
    const Source source = find(key);
    const double value = take(source, source.keys.get_double(source.key, fallback), 1.0);
    if (value == 0 && fallback == 0.0) return value;
    const Status checked = check_positive(full_name(source), value);
    fail(checked);
    return checked.ok() ? value : 1;
  }

  bool flag(std::string_view key, bool fallback = false) {
    const Source source = find(key);
    return take(source, source.keys.get_bool(source.key, fallback), fallback);
  }

  std::string text(std::string_view key) {
    const Source source = find(key);
    return std::string(
        trimmed(take(source, source.keys.get_string(source.key, ""), std::string())));
  }

  std::vector<std::int64_t> ints(std::string_view key) { return list(key, &ConfigKeys::get_ints); }
  std::vector<double> numbers(std::string_view key) { return list(key, &ConfigKeys::get_doubles); }
  std::vector<std::string> texts(std::string_view key) {
    std::vector<std::string> all = list(key, &ConfigKeys::get_strings);
    for (std::string& entry : all) {
      entry = std::string(trimmed(entry));
    }
    return all;
  }

  /// The keys of the object `key`.
  std::vector<std::string_view> members(std::string_view key) {
    const Source source = find(key);
    const Result<ConfigKeys> object = source.keys.get_object(source.key);
    fail(object.status());
    return object.ok() ? object->names() : std::vector<std::string_view>();
  }

  /// Whether a rule has looked for the key, spelled exactly so.
  bool was_looked_up(std::string_view key) const { return looked_up_.contains(key); }
  /// Whether a rule has looked for a member of the object `key`.
  bool has_looked_inside(std::string_view key) const {
    const std::string start = concat(key, ".");
    const auto next = looked_up_.lower_bound(start);
    return next != looked_up_.end() && next->starts_with(start);
  }

  /// Records that the rules know `keys`, which are separated by spaces, to have no effect on this
  /// model, under any of their spellings.
  void ignore_keys(std::string_view keys) {
    for (const std::string_view key : words(keys)) {
      for (const std::string_view spelling : spellings_of(key)) {
        passed_over_.emplace(spelling);
      }
    }
  }
  bool is_accounted_for(std::string_view key) const {
    return was_looked_up(key) || passed_over_.contains(key);
  }

  /// The key, spelled exactly so, as an error names it.
  std::string name_in_file(const std::string& key) const { return full_name({file_, key, ""}); }

  /// Where the key's value comes from, for origins: "n_embd", "head_dim (family default)".
  std::string source(std::string_view key) {
    const Source source = find(key);
    const auto translated = file_names_.find(source.key);
    const bool is_translated = translated != file_names_.end() && source.note.empty();
    return concat(is_translated ? translated->second : printable(source.key), source.note);
  }

  /// The key as an error names it: "text_config.n_embd".
  std::string name(std::string_view key) { return full_name(find(key)); }

  std::string describe(std::string_view key) {
    const Source source = find(key);
    return source.keys.describe(source.key);
  }

  /// `error`, whose first word is a key, with that key spelled as in the file.
  Status respelled(const Status& error) {
    const std::string_view message = error.message();
    const std::string_view key = message.substr(0, message.find(' '));
    if (!has(key)) return error;
    return {error.code(), concat(name(key), message.substr(key.size()))};
  }

  const Status& status() const { return status_; }
  void fail(const Status& error) {
    if (status_.ok()) status_ = error;
  }
  /// Records the error "`key` is <its value>, expected `expectation`".
  void reject(std::string_view key, std::string_view expectation) {
    fail(invalid(name(key), " is ", describe(key), ", expected ", expectation));
  }

  void warn(std::string warning) {
    if (has_enough_warnings()) return;
    if (std::find(warnings_.begin(), warnings_.end(), warning) != warnings_.end()) return;
    warnings_.push_back(warnings_.size() < kMaxWarnings ? std::move(warning)
                                                        : "further warnings are left out");
  }
  bool has_enough_warnings() const { return warnings_.size() > kMaxWarnings; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  /// Records how `value` was made. Where layers differ, their origins are joined.
  void explain(std::string_view value, const std::string& origin) {
    std::string& all = origin_of(value).origin;
    if (concat("; ", all, "; ").find(concat("; ", origin, "; ")) != std::string::npos) return;
    all += concat(all.empty() ? "" : "; ", origin);
  }
  void cannot_derive(std::string_view value, const std::string& reason) {
    explain(value, reason);
    origin_of(value).is_known = false;
  }
  const std::vector<ValueOrigin>& origins() const { return origins_; }

 private:
  static constexpr std::size_t kMaxWarnings = 32;

  struct Source {
    ConfigKeys keys;
    std::string key;
    std::string_view note;
  };

  /// Looks in this order: an override, the family's fixed value, the file's value, its null, the
  /// family's default.
  std::optional<Source> find_spelled(std::string_view key) {
    const std::vector<std::string_view> spellings = spellings_of(key);
    for (const std::string_view spelling : spellings) {
      if (!was_looked_up(spelling)) looked_up_.emplace(spelling);
    }
    for (const std::string_view spelling : spellings) {
      if (overridden_.contains(spelling))
        return Source{file_, std::string(spelling), " (override)"};
    }
    if (fixed_.has(key)) {
      if (file_.has(key) && file_.describe(key) != fixed_.describe(key)) {
        warn(concat(file_.path(key), " is ", file_.describe(key), ", but this family's code ",
                    "ignores the key; using ", fixed_.describe(key)));
      }
      return Source{fixed_, std::string(key), " (fixed by the family)"};
    }
    report_conflicts(spellings);
    for (const auto is_there : {&ConfigKeys::has, &ConfigKeys::is_null}) {
      for (const std::string_view spelling : spellings) {
        if ((file_.*is_there)(spelling)) return Source{file_, std::string(spelling), ""};
      }
    }

    if (!defaults_.has(key) && !defaults_.is_null(key)) return std::nullopt;
    return Source{defaults_, std::string(key), " (family default)"};
  }

  /// Warns if the file gives one key different values under two spellings.
  void report_conflicts(const std::vector<std::string_view>& spellings) {
    // The context's spellings also name limits of the tokenizer and of training.
    if (spellings.size() == 1 || spellings.front() == "max_position_embeddings") return;
    std::string_view used;
    for (const std::string_view other : spellings) {
      if (!file_.has(other)) continue;
      if (used.empty()) used = other;
      const Result<double> number = file_.get_double(used);
      const Result<double> other_number = file_.get_double(other);
      const bool agree = number.ok() && other_number.ok()
                             ? *number == *other_number
                             : file_.describe(used) == file_.describe(other);
      if (agree || other == used) continue;
      warn(concat(file_.path(other), " is ", file_.describe(other),
                  ", and is not applied: ", file_.path(used), " is ", file_.describe(used)));
    }
  }

  /// A key that is absent everywhere is attributed to the file, so that errors name it there.
  Source find(std::string_view key) {
    std::optional<Source> source;
    if (!prefix_.empty()) source = find_spelled(concat(prefix_, key));
    // A null under the prefix switches an object off, but leaves a plain value alone.
    const bool is_set = source && (source->keys.has(source->key) || file_.is_object(key));
    if (is_set) ignore_keys(key);
    if (!is_set) source = find_spelled(key);
    return source.value_or(Source{file_, std::string(key), " (absent)"});
  }

  bool ask(std::string_view key, bool (ConfigKeys::*question)(std::string_view) const) {
    const Source source = find(key);
    return (source.keys.*question)(source.key);
  }

  template <class T>
  std::vector<T> list(std::string_view key,
                      Result<std::vector<T>> (ConfigKeys::*get)(std::string_view) const) {
    const Source source = find(key);
    return take(source, (source.keys.*get)(source.key), std::vector<T>());
  }

  std::string full_name(const Source& source) const {
    const auto translated = file_names_.find(source.key);
    const bool is_translated = translated != file_names_.end() && !overridden_.contains(source.key);
    return is_translated ? translated->second : source.keys.path(source.key);
  }

  template <class T>
  T take(const Source& source, Result<T> result, T on_error) {
    if (result.ok()) return *std::move(result);
    const std::string after_key =
        result.status().message().substr(source.keys.path(source.key).size());
    fail(invalid(full_name(source), after_key));
    return on_error;
  }

  ValueOrigin& origin_of(std::string_view value) {
    for (ValueOrigin& origin : origins_) {
      if (origin.name == value) return origin;
    }
    return origins_.emplace_back(ValueOrigin{std::string(value)});
  }

  ConfigKeys file_;
  ConfigKeys defaults_;
  ConfigKeys fixed_;
  KeySet overridden_;
  KeyNames file_names_;
  std::string_view prefix_;
  KeySet looked_up_;
  KeySet passed_over_;
  Status status_;
  std::vector<std::string> warnings_;
  std::vector<ValueOrigin> origins_;
};

}  // namespace latentkv::detail
