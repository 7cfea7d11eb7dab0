// A model's config and weights, as the options name them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/options.hpp"
#include "latentkv/io/checkpoint.hpp"
#include "latentkv/io/config_file.hpp"
#include "latentkv/layer/dummy_weights.hpp"
#include "latentkv/layer/linear.hpp"

namespace example {

/// Whether `path` is a GGUF file, which holds both the config and the weights.
bool is_gguf(const std::string& path);

/// Reads the config and prints its warnings.
Result<latentkv::ConfigFile> read_config(const CommonOptions& options);

/// `Linear::load`. It is out of line so that the dequantisers are compiled once, with the modules'.
Result<latentkv::Linear> load_linear(const latentkv::TensorSource& source, const std::string& name,
                                     int outputs, int inputs, bool has_bias,
                                     const latentkv::WeightOptions& options);

/// A checkpoint or dummy weights. Records which tensors were loaded, because an unused tensor
/// belongs to a part of the model that would otherwise be left out silently.
class ModelWeights final : public latentkv::TensorSource {
 public:
  static Result<ModelWeights> open(const CommonOptions& options, const latentkv::ConfigKeys& keys);

  bool contains(std::string_view name) const override { return source().contains(name); }
  Result<latentkv::Tensor> get(std::string_view name,
                               const latentkv::TensorShape& expected) const override;
  Result<latentkv::StoredTensor> get_stored(std::string_view name) const override;
  std::optional<std::vector<std::string>> names_with_prefix(
      std::string_view prefix) const override {
    return source().names_with_prefix(prefix);
  }

  /// The options that load tensor-parallel shard `rank` of `ranks` of a module.
  latentkv::WeightOptions options(int rank = 0, int ranks = 1) const;

  /// What precedes "layers.0" in tensor names: usually "model.".
  const std::string& prefix() const { return prefix_; }

  /// An estimate of the bytes that `count` weights keep resident. A checkpoint is memory-mapped, so
  /// only its dequantised matrices count.
  double resident_bytes(double count) const;

  /// Fails if the checkpoint has a tensor whose name starts with `prefix` and that was not loaded.
  /// The library checks those of the attention module `module` itself.
  Status check_all_loaded(const std::string& prefix, const std::string& module) const;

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
  latentkv::WeightOptions options_;
  std::string prefix_ = "model.";
  mutable std::set<std::string, std::less<>> loaded_;
};

}  // namespace example
