// Reads a model's config: config.json, a native params.json, or a GGUF file's metadata.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/export.hpp"
#include "latentkv/io/config_keys.hpp"

namespace latentkv {

/// Which keys and which rule made a value.
struct ValueOrigin {
  std::string name;    ///< Such as "head_size": a key of `latentkv inspect --json`.
  std::string origin;  ///< Such as "kv_lora_rank + qk_rope_head_dim".
  /// False if the config does not determine the value. `arch` then holds a placeholder, and its
  /// modules list the cause as undescribed.
  bool is_known = true;
};

/// A parsed config. All its text is printable, whatever the file held.
struct ConfigFile {
  ModelArchConfig arch;
  /// The text model's keys, for settings outside attention. For GGUF, under config.json's names.
  ConfigKeys keys;
  std::string model_type;  ///< Empty if the config names none.
  std::vector<ValueOrigin> origins;
  /// What a user should be told: RoPE types and keys that are not understood, assumed values.
  std::vector<std::string> warnings;
};

/// Reads a file, or the config.json (else params.json) of a checkpoint folder. Errors start with
/// the file's path.
///
/// Each override is "key=value" and replaces a key of the text config before any rule runs. The key
/// may be a path ("rope_scaling.factor=4"). The value is JSON, or else a bare string.
LATENTKV_EXPORT Result<ConfigFile> load_config(const std::string& path,
                                               std::span<const std::string> overrides = {});

/// `load_config` for a file's bytes, JSON or GGUF.
LATENTKV_EXPORT Result<ConfigFile> parse_config(std::string_view bytes,
                                                std::span<const std::string> overrides = {});

}  // namespace latentkv
