// ggml's element types, and the dequantisation of its block formats.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "latentkv/core/tensor.hpp"

namespace latentkv::detail {

/// A row is a whole number of blocks. A type that is not quantised has blocks of one value.
struct GgufType {
  std::uint32_t number;
  std::string_view name;
  int block_values;
  int block_bytes;
  /// Writes `block_values` values. Null if the type is not quantised, or is not supported.
  void (*dequantise)(const std::uint8_t* block, float* values) = nullptr;
};

/// Null if the number is unknown.
const GgufType* gguf_type(std::uint32_t number);

/// The type `name` if it can be dequantised, and otherwise null.
const GgufType* readable_block_type(std::string_view name);

/// The names of those types, for messages.
std::string readable_block_types();

/// An f32 copy of `tensor`, whose bytes are the blocks of `type` that its shape needs.
Result<Tensor> dequantise_blocks(const GgufType& type, const StoredTensor& tensor);

}  // namespace latentkv::detail
