// The safetensors format: an 8-byte length, a JSON header, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "latentkv/core/status.hpp"
#include "latentkv/core/tensor.hpp"
#include "latentkv/io/checkpoint.hpp"
#include "tensor_file.hpp"

namespace latentkv::detail {

/// The format's own limit, applied to shard indexes too.
inline constexpr std::size_t kMaxSafetensorsHeaderBytes = 100'000'000;

Result<TensorFile> parse_safetensors(std::string_view bytes);

/// The entry's bytes, if they are all in the file and are as many as its type and shape need.
Result<std::string_view> tensor_bytes(const TensorFile& file, const TensorEntry& entry);

/// Maps each tensor's name to its file, which lies in or below the index's folder.
Result<NameMap<std::string>> parse_shard_index(std::string_view bytes);

struct OutputTensor {
  std::string_view name;
  std::string_view dtype;  ///< The format's name for it.
  TensorShape shape;
  std::string_view bytes;
};

/// What precedes the tensors' bytes, which follow in this order.
Result<std::string> safetensors_header(std::span<const OutputTensor> tensors,
                                       const NameMap<std::string>& metadata);

/// Errors name the path.
Status write_safetensors_file(const std::string& path, std::span<const OutputTensor> tensors,
                              const NameMap<std::string>& metadata);

}  // namespace latentkv::detail
