// A config's JSON tree, behind an interface that shows no JSON types.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "latentkv/core/status.hpp"
#include "latentkv/io/config_keys.hpp"

namespace latentkv::detail {

inline constexpr std::size_t kMaxConfigMebibytes = 16;
inline constexpr std::size_t kMaxConfigBytes = kMaxConfigMebibytes << 20;

struct ConfigTree;

class ConfigDocument {
 public:
  /// An empty object.
  ConfigDocument();

  /// Takes JSON in any Unicode encoding, with the extensions that `StrictJson` lists.
  static Result<ConfigDocument> parse(std::string_view bytes);

  /// Sets the key at the dotted `path`, making the objects on the way. `value` is JSON, or else a
  /// bare string. Keys taken from the document earlier must not be used afterwards.
  Status set(std::string_view path, std::string_view value);

  ConfigKeys root() const;

  /// The object at `prefix` ("" or such as "text_config."), with absent keys looked up in the
  /// enclosing objects.
  ConfigKeys keys_with_parent_fallback(std::string_view prefix) const;

 private:
  std::shared_ptr<ConfigTree> tree_;
};

}  // namespace latentkv::detail
