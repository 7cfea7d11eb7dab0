// The safetensors format: an 8-byte length, a JSON header, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "latentkv/core/status.hpp"
#include "latentkv/core/tensor.hpp"
#include "latentkv/io/checkpoint.hpp"

namespace latentkv::detail {

/// The format's own limit, applied to shard indexes too.
inline constexpr std::size_t kMaxSafetensorsHeaderBytes = 100'000'000;

template <class Value>
using NameMap = std::map<std::string, Value, std::less<>>;

struct TensorEntry {
  std::string dtype;
  TensorShape shape;
  /// Offsets into `SafetensorsFile::data`. begin <= end; `tensor_bytes` checks the size and the
  /// bounds.
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

struct SafetensorsFile {
  NameMap<TensorEntry> tensors;  ///< No two overlap.
  NameMap<std::string> metadata;
  std::string_view data;  ///< What follows the header, in the bytes that were parsed.
};

Result<SafetensorsFile> parse_safetensors(std::string_view bytes);

/// The entry's bytes, if they are all in the file and are as many as its type and shape need.
Result<std::string_view> tensor_bytes(const SafetensorsFile& file, const TensorEntry& entry);

/// The library's type for one of safetensors' names, if it has one.
std::optional<DType> to_dtype(std::string_view name);

/// Maps each tensor's name to its file, which lies in or below the index's folder.
Result<NameMap<std::string>> parse_shard_index(std::string_view bytes);

}  // namespace latentkv::detail
