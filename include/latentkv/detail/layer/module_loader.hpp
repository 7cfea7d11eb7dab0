// Finds the tensors of one attention module in a TensorSource, whatever a family calls them.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "latentkv/config/tensor_shapes.hpp"
#include "latentkv/layer/linear.hpp"

namespace latentkv::detail {

struct TensorAlias {
  std::string_view name;  ///< The name in `expected_tensors`.
  std::string_view alias;
};

inline constexpr std::array<TensorAlias, 6> kTensorAliases = {{
    {"q_b_proj", "q_gate_proj"},
    {"o_proj", "dense"},
    {"linear_gate", "g_proj"},
    {"linear_gate", "gate_proj"},
    {"learnable_sink_param", "sinks"},
    {"learnable_sink_param", "attention_sink_bias"},
}};

/// Shapes and biases come from `expected_tensors`, so the loader and `latentkv inspect` agree.
class ModuleLoader {
 public:
  ModuleLoader(const AttentionConfig& config, const TensorSource& source, std::string_view prefix,
               ScaleBlock block)
      : expected_(expected_tensors(config)), source_(source), prefix_(prefix), block_(block) {
    if (!prefix_.empty() && !prefix_.ends_with('.')) prefix_ += '.';
  }

  /// Loads the matrix `name`, which the config must have.
  Result<Linear> linear(std::string_view name) const {
    const TensorShape& shape = *shape_of(concat(name, ".weight"));
    LATENTKV_TRY(check_range(concat("the rows of ", name), shape[0], 1, kMaxCount));
    LATENTKV_TRY(check_range(concat("the columns of ", name), shape[1], 1, kMaxCount));
    return Linear::load(source_, stored_name(name, ".weight"), static_cast<int>(shape[0]),
                        static_cast<int>(shape[1]), shape_of(concat(name, ".bias")) != nullptr,
                        block_);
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
    return load_floats(source_, stored_name(name, ""), *shape);
  }

 private:
  const TensorShape* shape_of(std::string_view name) const {
    const auto found = std::find_if(expected_.begin(), expected_.end(),
                                    [&](const ExpectedTensor& item) { return item.name == name; });
    return found == expected_.end() ? nullptr : &found->shape;
  }

  /// The full name or alias under which the source has `name` + `suffix`. Falls back to the usual
  /// name.
  std::string stored_name(std::string_view name, std::string_view suffix) const {
    std::string usual = concat(prefix_, name);
    if (source_.contains(concat(usual, suffix))) return usual;
    for (const TensorAlias& entry : kTensorAliases) {
      if (entry.name == name && source_.contains(concat(prefix_, entry.alias, suffix))) {
        return concat(prefix_, entry.alias);
      }
    }
    return usual;
  }

  std::vector<ExpectedTensor> expected_;
  const TensorSource& source_;
  std::string prefix_;
  ScaleBlock block_;
};

}  // namespace latentkv::detail
