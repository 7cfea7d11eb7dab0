// Memory-mapped safetensors and GGUF files, and a writer for small safetensors files.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "latentkv/core/status.hpp"
#include "latentkv/core/tensor.hpp"
#include "latentkv/detail/core/export.hpp"

namespace latentkv {

/// Opening reads headers only; pages of data are read when they are first touched. Immutable, safe
/// to share between threads, and cheap to copy. The files must not change while they are mapped.
class LATENTKV_EXPORT Checkpoint final : public TensorSource {
 public:
  /// `path` is a safetensors or GGUF file, a shard index, or a folder. In a folder, the first that
  /// exists of model.safetensors, model.safetensors.index.json, consolidated.safetensors and
  /// consolidated.safetensors.index.json is opened, and other files are ignored. If none exists,
  /// the error's code is `not_found`.
  ///
  /// A shard that is missing or truncated fails only the requests for its tensors, so the first
  /// layers of a partly downloaded model can be used. Of a split GGUF model give the first
  /// file; all must be there.
  static Result<Checkpoint> open(const std::string& path);

  bool contains(std::string_view name) const override;

  /// Reads F32, F16, BF16, F8_E4M3 and F8_E4M3FNUZ; other types are refused by name. The tensor's
  /// `owner` keeps its file mapped.
  ///
  /// GGUF tensors keep llama.cpp's names, and their shapes are row-major. Quantised blocks become
  /// an f32 copy. So do query and key rows that the converter reordered, which come back in the
  /// order that `load_config` describes.
  Result<Tensor> get(std::string_view name, const TensorShape& expected) const override;

  Result<StoredTensor> get_stored(std::string_view name) const override { return stored(name); }
  std::optional<std::vector<std::string>> names_with_prefix(std::string_view prefix) const override;

  /// The tensor `name`, whatever its type and shape.
  Result<StoredTensor> stored(std::string_view name) const;

  /// The tensor `name`, which must have the shape `expected`. Errors are those of `get`.
  Result<StoredTensor> stored(std::string_view name, const TensorShape& expected) const;

  /// All tensors' names, sorted. Like `metadata`, they are the file's bytes and may be unprintable.
  std::vector<std::string_view> names() const;

  /// An entry of safetensors' `__metadata__`, from the first file that has it.
  std::optional<std::string_view> metadata(std::string_view key) const;

 private:
  struct Contents;
  explicit Checkpoint(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<const Contents> contents_;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

/// Writes a safetensors file. `path` holds either its old contents or the whole new file at any
/// moment, also when the call fails.
LATENTKV_EXPORT Status write_safetensors(const std::string& path,
                                         std::span<const NamedTensor> tensors);

}  // namespace latentkv
