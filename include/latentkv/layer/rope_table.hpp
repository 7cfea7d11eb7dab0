// The cosines and sines of rotary position embedding, for any position.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "latentkv/config/attention_config.hpp"
#include "latentkv/detail/config/rope_angles.hpp"
#include "latentkv/detail/layer/shared_array.hpp"

namespace latentkv {
namespace detail {
class LayerCommon;
}

/// Holds one frequency for each pair of columns, so its size does not depend on the context length.
/// Angles are formed in double: in f32 they are off by 0.01 radians at position 160,000.
class RopeTable {
 public:
  /// Leaves out learned frequencies; `with_learned_frequencies` applies them.
  explicit RopeTable(const AttentionConfig& config)
      : scale_(config.rope().cos_sin_scale()),
        short_context_(config.rope().original_max_position_embeddings) {
    if (config.rope().layout == RopeLayout::none) return;
    const int width = config.dims().rope_dim();
    constexpr std::int64_t kMaxLength = std::numeric_limits<std::int64_t>::max();
    std::vector<double> both = config.rope().inverse_frequencies(width, 0);
    const std::vector<double> when_long = config.rope().inverse_frequencies(width, kMaxLength);
    both.insert(both.end(), when_long.begin(), when_long.end());
    frequencies_ = std::move(both);
  }

  /// The table with frequency i multiplied by exp(`alpha`[i]). `alpha` is [width() / 2].
  Result<RopeTable> with_learned_frequencies(std::span<const float> alpha) const {
    const int pairs = angles().pairs;
    LATENTKV_TRY(detail::check_range("the size of alpha", std::ssize(alpha), pairs, pairs));
    std::vector<double> both(frequencies_.span().begin(), frequencies_.span().end());
    for (std::size_t index = 0; index < both.size(); ++index) {
      const double factor = std::exp(static_cast<double>(alpha[index % pairs]));
      LATENTKV_TRY(detail::check_positive("a learned factor of RoPE's frequencies", factor));
      both[index] *= factor;
    }
    RopeTable table = *this;
    table.frequencies_ = std::move(both);
    return table;
  }

  /// The number of rotated columns: 0 for a model without RoPE.
  int width() const { return 2 * angles().pairs; }

  /// Writes `width()` values to host memory: each pair's cosine, then each pair's sine, times the
  /// config's cos/sin scale. LongRoPE takes its long factors once `position` + 1 or `prompt_length`
  /// exceeds `original_max_position_embeddings`; nothing else reads `prompt_length`.
  void fill(std::int64_t position, std::int64_t prompt_length, float* cos_sin) const {
    const detail::RopeAngles view = angles();
    for (int pair = 0; pair < view.pairs; ++pair) {
      view.fill(position, prompt_length, pair, cos_sin);
    }
  }

 private:
  friend class detail::LayerCommon;

  detail::RopeAngles angles() const {
    return {frequencies_.data(), static_cast<int>(frequencies_.span().size() / 2), short_context_,
            scale_};
  }

  double scale_;
  int short_context_;
  detail::SharedArray<double> frequencies_;
};

}  // namespace latentkv
