// Finds the tensors of one attention module in a TensorSource, whatever a family calls them.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/config/tensor_shapes.hpp"
#include "latentkv/detail/layer/split_kv_b.hpp"
#include "latentkv/detail/layer/unused_tensors.hpp"
#include "latentkv/layer/linear.hpp"
#include "latentkv/layer/tensor_map.hpp"

namespace latentkv::detail {

struct TensorAlias {
  std::string_view name;  ///< The name in `expected_tensors`.
  std::string_view alias;
};

inline constexpr auto kTensorAliases = std::to_array<TensorAlias>({
    {"q_b_proj", "q_gate_proj"},
    {"o_proj", "dense"},
    {"linear_gate", "g_proj"},
    {"linear_gate", "gate_proj"},
    {"learnable_sink_param", "sinks"},
    {"learnable_sink_param", "attention_sink_bias"},
    // Mistral's names for MLA.
    {"q_proj", "wq"},
    {"q_a_proj", "wq_a"},
    {"q_b_proj", "wq_b"},
    {"kv_a_proj_with_mqa", "wkv_a_with_mqa"},
    {"kv_b_proj", "wkv_b"},
    {"o_proj", "wo"},
    {"q_a_layernorm.weight", "q_a_norm.weight"},
    {"kv_a_layernorm.weight", "kv_a_norm.weight"},
});

/// llama.cpp's names, which follow "blk.N.".
inline constexpr TensorAlias kGgufAliases[] = {
    {"q_proj", "attn_q"},
    {"k_proj", "attn_k"},
    {"v_proj", "attn_v"},
    {"o_proj", "attn_output"},
    {"q_a_proj", "attn_q_a"},
    {"q_b_proj", "attn_q_b"},
    {"kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"kv_b_proj", "attn_kv_b"},
    {"q_a_layernorm.weight", "attn_q_a_norm.weight"},
    {"kv_a_layernorm.weight", "attn_kv_a_norm.weight"},
    {"k_rope_only_layernorm.weight", "attn_k_norm.weight"},
    {"linear_gate", "attn_gate"},
    {"learnable_sink_param", "attn_sinks.weight"},
    {"ssmax_scaling.s", "attn_ssmax.weight"},
    {"ssmax_scaling.b", "attn_ssmax.bias"},
    {"indexer.ssmax_scaling.s", "indexer.ssmax.weight"},
    {"indexer.ssmax_scaling.b", "indexer.ssmax.bias"},
    {"indexer.q_input_norm.weight", "indexer.q_norm.weight"},
    {"indexer.q_input_norm.bias", "indexer.q_norm.bias"},
    {"indexer.wq_b", "indexer.attn_q_b"},
    {"indexer.wk", "indexer.attn_k"},
    {"indexer.weights_proj", "indexer.proj"},
    {"indexer.index_kpool_compress_ape", "indexer_compressor_ape.weight"},
    {"indexer.index_kpool_compress_gate", "indexer_compressor_gate.weight"},
};

/// The full name for `name` below `prefix`: the first of its spellings for which `exists` holds.
/// Falls back to the usual spelling in that kind of file, for the error message.
template <class Exists>
std::string find_spelling(const std::string& prefix, std::string_view name, const Exists& exists) {
  std::string usual = concat(prefix, name);
  if (exists(usual)) return usual;
  for (const TensorAlias& entry : kTensorAliases) {
    if (entry.name == name && exists(concat(prefix, entry.alias)))
      return concat(prefix, entry.alias);
  }
  for (const TensorAlias& entry : kGgufAliases) {
    if (entry.name == name && (is_gguf_prefix(prefix) || exists(concat(prefix, entry.alias)))) {
      return concat(prefix, entry.alias);
    }
  }
  return usual;
}

/// Whether `source` has the matrix `name`, in any format.
inline bool is_matrix(const TensorSource& source, std::string_view name) {
  return std::any_of(std::begin(kWeightParts), std::end(kWeightParts), [&](std::string_view part) {
    return source.contains(concat(name, ".", part));
  });
}

inline std::string matrix_name(const TensorSource& source, const std::string& prefix,
                               std::string_view name) {
  return find_spelling(prefix, name,
                       [&](std::string_view full) { return is_matrix(source, full); });
}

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
                          (is_gguf_prefix(prefix_) && name != "kv_b_proj" &&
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
