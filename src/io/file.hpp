// File access through the operating system. Error messages omit the path, which the caller adds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "latentkv/core/status.hpp"

namespace latentkv::detail {

/// A file's bytes, and what keeps them in memory.
struct FileBytes {
  std::string_view bytes;
  std::shared_ptr<const void> owner;
};

/// Maps a regular file. No page is read until it is touched.
Result<FileBytes> map_file(const std::string& path);

/// A device and an inode. All paths and links that lead to one file have the same.
using FileIdentity = std::pair<std::uint64_t, std::uint64_t>;

/// Empty if `path` cannot be examined.
std::optional<FileIdentity> identify_file(const std::string& path);

/// Maps a regular file, or reads a pipe until it ends or has given more than `stream_limit` bytes.
Result<FileBytes> map_or_read_file(const std::string& path, std::size_t stream_limit);

/// Writes `buffers` in order to a new file beside `path`, then renames it to `path`.
Status write_file_atomically(const std::string& path, std::span<const std::string_view> buffers);

/// Follows symbolic links. False if `path` cannot be examined.
bool is_folder(const std::string& path);

/// Whether `path` exists, even as a dangling symbolic link.
bool has_entry(const std::string& path);

}  // namespace latentkv::detail
