// Saved sequences as safetensors files, or as such a file's bytes. docs/serving.md gives the
// format.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "latentkv/cache/saved_sequence.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/export.hpp"

namespace latentkv {

/// `path` holds either its old contents or the whole new file at any moment.
LATENTKV_EXPORT Status write_sequence(const std::string& path, const SavedSequence& saved);
LATENTKV_EXPORT Result<SavedSequence> read_sequence(const std::string& path);

LATENTKV_EXPORT Result<std::vector<std::byte>> encode_sequence(const SavedSequence& saved);
LATENTKV_EXPORT Result<SavedSequence> decode_sequence(std::span<const std::byte> bytes);

}  // namespace latentkv
