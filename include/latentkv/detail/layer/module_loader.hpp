// Loads the tensors of one attention module from a TensorSource, whatever a family calls them.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/config/tensor_shapes.hpp"
#include "latentkv/detail/layer/split_kv_b.hpp"
#include "latentkv/detail/layer/tensor_names.hpp"
#include "latentkv/layer/linear.hpp"
#include "latentkv/layer/tensor_map.hpp"

namespace latentkv::detail {

/// Shapes and biases come from `expected_tensors`, so the loader and `latentkv inspect` agree.
/// `config`, `source` and `options` must outlive the loader.
class ModuleLoader {
 public:
  ModuleLoader(const AttentionConfig& config, const TensorSource& source, std::string_view prefix,
               const WeightOptions& options)
      : config_(config),
        expected_(expected_tensors(config)),
        source_(source),
        prefix_(prefix),
        options_(options) {
    if (!prefix_.empty() && !prefix_.ends_with('.')) prefix_ += '.';
  }

  /// Loads the matrix `name`, which the config must have.
  Result<Linear> linear(std::string_view name) const {
    const TensorShape& shape = *shape_of(concat(name, ".weight"));
    LATENTKV_TRY(check_range(concat("the rows of ", name), shape[0], 1, kMaxCount));
    LATENTKV_TRY(check_range(concat("the columns of ", name), shape[1], 1, kMaxCount));
    const auto rows = static_cast<int>(shape[0]);
    const auto cols = static_cast<int>(shape[1]);
    const std::string stored = matrix_name(source_, prefix_, name);
    if (name == "kv_b_proj" && !is_matrix(source_, stored)) {
      for (const SplitKvBNames& halves : kSplitKvBNames) {
        if (is_matrix(source_, concat(prefix_, halves.key)) ||
            is_matrix(source_, concat(prefix_, halves.value))) {
          return joined_kv_b(halves, rows, cols);
        }
      }
    }
    // GGUF metadata does not mention biases, so there the tensors decide.
    const bool has_bias = shape_of(concat(name, ".bias")) != nullptr ||
                          (is_gguf_prefix(prefix_) && name != "kv_b_proj" && name != "o_a_proj" &&
                           source_.contains(concat(stored, ".bias")));
    return Linear::load(source_, stored, rows, cols, has_bias, options_.scale_block,
                        options_.quantisation);
  }

  /// Loads the matrix `name`, or returns nothing if the config does not have it.
  Result<std::optional<Linear>> optional_linear(std::string_view name) const {
    if (shape_of(concat(name, ".weight")) == nullptr) return std::optional<Linear>();
    LATENTKV_ASSIGN(const Linear matrix, linear(name));
    return std::optional(matrix);
  }

  /// Loads the tensor `name` as f32. Empty if the config does not have it.
  Result<std::vector<float>> floats(std::string_view name) const {
    const TensorShape* const shape = shape_of(name);
    if (shape == nullptr) return std::vector<float>();
    const auto exists = [&](std::string_view full) { return source_.contains(full); };
    return load_floats(source_, find_spelling(prefix_, name, exists), *shape);
  }

  /// Call it last. Fails on a tensor of the module that no call above has loaded.
  Status check_all_used() const {
    if (options_.allow_unused_tensors) return {};
    std::vector<std::string_view> redundant;
    // A model trained with an indexer in every layer may be configured to share selections.
    const std::optional<IndexerConfig>& indexer = config_.fields().indexer;
    if (indexer && indexer->shared) redundant = {"indexer.", "indexer_compressor_"};
    // Some GGUF files hold kv_b_proj both whole and in halves.
    if (source_.contains(prefix_ + "attn_kv_b.weight")) {
      redundant.insert(redundant.end(), {"attn_k_b.", "attn_v_b."});
    }
    return source_.check_all_used(prefix_, std::move(redundant),
                                  options_.quantisation.method != QuantMethod::from_tensors);
  }

 private:
  const TensorShape* shape_of(std::string_view name) const {
    const auto found = std::find_if(expected_.begin(), expected_.end(),
                                    [&](const ExpectedTensor& item) { return item.name == name; });
    return found == expected_.end() ? nullptr : &found->shape;
  }

  Result<Linear> joined_kv_b(const SplitKvBNames& halves, int rows, int rank) const {
    const int heads = config_.dims().num_heads;
    const int value_width = config_.dims().v_head_dim;
    const auto read = [&](std::string_view half, const TensorShape& shape) {
      return MatrixReader::read(source_, concat(prefix_, half), shape, options_.scale_block,
                                options_.quantisation);
    };
    LATENTKV_ASSIGN(const ScaledMatrix key,
                    read(halves.key, {heads, rank, rows / heads - value_width}));
    LATENTKV_ASSIGN(const ScaledMatrix value, read(halves.value, {heads, value_width, rank}));
    LATENTKV_ASSIGN(Tensor whole, join_kv_b(key.values, value.values));
    TensorMap joined;
    joined.set("kv_b_proj.weight", std::move(whole));
    return Linear::load(joined, "kv_b_proj", rows, rank);
  }

  const AttentionConfig& config_;
  std::vector<ExpectedTensor> expected_;
  RecordingSource source_;
  std::string prefix_;
  const WeightOptions& options_;
};

}  // namespace latentkv::detail
