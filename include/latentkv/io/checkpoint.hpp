// Memory-mapped safetensors files, and a writer for small ones.
#pragma once

#include <cstddef>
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

/// A tensor of any element type, as it lies in its file. The views last as long as the checkpoint.
struct StoredTensor {
  std::string_view dtype;  ///< safetensors' name, such as "BF16" or "I64".
  TensorShape shape;
  std::span<const std::byte> bytes;  ///< At any alignment.
  std::string_view file;
};

/// Opening reads headers only; pages of data are read when they are first touched. Immutable, safe
/// to share between threads, and cheap to copy. The files must not change while they are mapped.
class LATENTKV_EXPORT Checkpoint final : public TensorSource {
 public:
  /// `path` is a .safetensors file, a shard index, or a folder. In a folder, the first that exists
  /// of model.safetensors, model.safetensors.index.json, consolidated.safetensors and
  /// consolidated.safetensors.index.json is opened, and other files are ignored. If none exists,
  /// the error's code is `not_found`.
  ///
  /// A shard that is missing or truncated fails only the requests for its tensors, so the first
  /// layers of a partly downloaded model can be used.
  static Result<Checkpoint> open(const std::string& path);

  bool contains(std::string_view name) const override;

  /// Reads F32, F16, BF16, F8_E4M3 and F8_E4M3FNUZ; other types are refused by name. The tensor's
  /// `owner` keeps its file mapped.
  Result<Tensor> get(std::string_view name, const TensorShape& expected) const override;

  /// The tensor `name`, whatever its type and shape.
  Result<StoredTensor> stored(std::string_view name) const;

  /// The tensor `name`, which must have the shape `expected`. Errors are those of `get`.
  Result<StoredTensor> stored(std::string_view name, const TensorShape& expected) const;

  /// All tensors' names, sorted. Like `metadata`, they are the file's bytes and may be unprintable.
  std::vector<std::string_view> names() const;

  /// An entry of `__metadata__`, from the first file that has it.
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
