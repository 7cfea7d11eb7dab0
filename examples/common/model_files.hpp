// A model's config and weights, as the options name them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "common/options.hpp"
#include "latentkv/io/checkpoint.hpp"
#include "latentkv/io/config_file.hpp"
#include "latentkv/layer/dummy_weights.hpp"
#include "latentkv/layer/linear.hpp"

namespace example {

/// Reads the config and prints its warnings.
Result<latentkv::ConfigFile> read_config(const CommonOptions& options);

/// A checkpoint or dummy weights. Records which tensors were loaded, because an unused tensor
/// belongs to a part of the model that would otherwise be left out silently.
class ModelWeights final : public latentkv::TensorSource {
 public:
  /// Refuses a checkpoint whose quantisation scheme is not block FP8, by the scheme's name.
  static Result<ModelWeights> open(const CommonOptions& options, const latentkv::ConfigKeys& keys);

  bool contains(std::string_view name) const override { return source().contains(name); }
  Result<latentkv::Tensor> get(std::string_view name,
                               const latentkv::TensorShape& expected) const override;

  latentkv::ScaleBlock scale_block() const { return scale_block_; }

  /// What precedes "layers.0" in tensor names: usually "model.".
  const std::string& prefix() const { return prefix_; }

  /// The bytes that `count` weights keep resident. 0 for a checkpoint, which is memory-mapped.
  double resident_bytes(double count) const;

  /// Fails if the checkpoint has a tensor whose name starts with `prefix` and that was not loaded.
  Status check_all_loaded(const std::string& prefix) const;

 private:
  ModelWeights(latentkv::DType dummy_type, std::uint64_t seed)
      : dummy_type_(dummy_type), dummy_(dummy_type, seed) {}

  const latentkv::TensorSource& source() const {
    if (checkpoint_) return *checkpoint_;
    return dummy_;
  }

  latentkv::DType dummy_type_;
  latentkv::DummyWeights dummy_;
  std::optional<latentkv::Checkpoint> checkpoint_;
  latentkv::ScaleBlock scale_block_;
  std::string prefix_ = "model.";
  mutable std::set<std::string, std::less<>> loaded_;
};

}  // namespace example
