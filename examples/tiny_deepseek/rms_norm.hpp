// The decoder's RMSNorm.
#pragma once

#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/errors.hpp"
#include "decoder_config.hpp"
#include "latentkv/layer/linear.hpp"

namespace example {

class RmsNorm {
 public:
  static Result<RmsNorm> load(const latentkv::TensorSource& source, const std::string& name,
                              const DecoderConfig& config) {
    LATENTKV_ASSIGN(std::vector<float> weight,
                    latentkv::load_floats(source, name + ".weight", {config.hidden_size}));
    return RmsNorm(std::move(weight), config.rms_norm_eps);
  }

  /// `states` is [tokens, hidden].
  std::vector<float> apply(std::span<const float> states) const {
    const std::size_t width = weight_.size();
    std::vector<float> normed(states.size());
    for (std::size_t first = 0; first < states.size(); first += width) {
      const std::span<const float> row = states.subspan(first, width);
      const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
      const double rms = std::sqrt(squares / static_cast<double>(width) + epsilon_);
      for (std::size_t column = 0; column < width; ++column) {
        normed[first + column] = static_cast<float>(row[column] / rms) * weight_[column];
      }
    }
    return normed;
  }

 private:
  RmsNorm(std::vector<float> weight, double epsilon)
      : weight_(std::move(weight)), epsilon_(epsilon) {}

  std::vector<float> weight_;
  double epsilon_;
};

}  // namespace example
