// The cosines and sines of rotary position embedding, for any position.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "latentkv/config/attention_config.hpp"

namespace latentkv {

/// Holds one frequency for each pair of columns, so its size does not depend on the context length.
/// Angles are formed in double: in f32 they are off by 0.01 radians at position 160,000.
class RopeTable {
 public:
  explicit RopeTable(const AttentionConfig& config)
      : scale_(config.rope().cos_sin_scale()),
        short_context_(config.rope().original_max_position_embeddings) {
    if (config.rope().layout == RopeLayout::none) return;
    const int width = config.dims().rope_dim();
    short_ = config.rope().inverse_frequencies(width, 0);
    long_ = config.rope().inverse_frequencies(width, std::numeric_limits<std::int64_t>::max());
  }

  /// The number of columns that turn: 0 for a model without RoPE.
  int width() const { return 2 * static_cast<int>(short_.size()); }

  /// Writes `width()` values: each pair's cosine, then each pair's sine, times the config's cos/sin
  /// scale. LongRoPE takes its long factors once `position` + 1 or `prompt_length` exceeds
  /// `original_max_position_embeddings`; nothing else reads `prompt_length`.
  void fill(std::int64_t position, std::int64_t prompt_length, float* cos_sin) const {
    const bool is_long = position >= short_context_ || prompt_length > short_context_;
    const std::vector<double>& frequencies = is_long ? long_ : short_;
    const std::size_t pairs = frequencies.size();
    for (std::size_t pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<double>(position) * frequencies[pair];
      cos_sin[pair] = static_cast<float>(scale_ * std::cos(angle));
      cos_sin[pairs + pair] = static_cast<float>(scale_ * std::sin(angle));
    }
  }

 private:
  double scale_;
  int short_context_;
  std::vector<double> short_;  ///< Radians per position.
  std::vector<double> long_;   ///< Differs from `short_` under LongRoPE only.
};

}  // namespace latentkv
