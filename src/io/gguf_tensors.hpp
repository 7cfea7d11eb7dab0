// The tensors of a GGUF file: where they lie, and what llama.cpp's converter did to their rows.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "gguf_metadata.hpp"
#include "tensor_file.hpp"

namespace latentkv::detail {

/// For some architectures the converter reorders each head's query and key rows, from half-split
/// RoPE to interleaved. A config read from GGUF describes the original model, so that is undone.
class GgufRowOrder {
 public:
  explicit GgufRowOrder(const GgufMetadata& metadata);

  /// `tensor` with its rows in the original order. Refuses a query or key projection of an
  /// architecture whose order is not known.
  Result<Tensor> restore(std::string_view name, const Tensor& tensor) const;

 private:
  std::string architecture_;  ///< Escaped for printing.
  std::int64_t heads_ = 0;    ///< 0 if the file gives no single number.
  std::int64_t kv_heads_ = 0;
};

struct GgufFile {
  TensorFile file;
  GgufRowOrder row_order;
  /// A large model is split into `split_count` files, and only the first has its other keys.
  std::int64_t split_index = 0;
  std::int64_t split_count = 1;
};

Result<GgufFile> parse_gguf(std::string_view bytes);

/// The path of file `index`, from 0, of the split model whose first file is `first`.
Result<std::string> gguf_split_path(std::string_view first, std::int64_t index, std::int64_t count);

}  // namespace latentkv::detail
