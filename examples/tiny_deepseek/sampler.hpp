// Picks the next token from its logits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "scores.hpp"

namespace example {

class Sampler {
 public:
  /// Temperature 0 is greedy. Otherwise samples from the smallest set of most likely tokens
  /// whose probabilities add up to `top_p`.
  Sampler(double temperature, double top_p, std::uint64_t seed)
      : temperature_(temperature), top_p_(top_p), generator_(seed) {}

  int next(std::span<const float> logits) {
    if (temperature_ == 0) {
      return static_cast<int>(std::max_element(logits.begin(), logits.end()) - logits.begin());
    }
    const std::vector<double> probs = softmax(logits, temperature_);
    const std::vector<int> ranking = top_k_indices(probs, static_cast<int>(probs.size()));
    std::vector<double> cumulative_probs;
    double sum = 0;
    for (const int token : ranking) {
      sum += probs[token];
      cumulative_probs.push_back(sum);
      if (sum >= top_p_) break;
    }
    // The standard's distributions differ between libraries, so this uses the generator's bits.
    const double point = std::ldexp(static_cast<double>(generator_()), -64) * sum;
    const auto drawn =
        std::upper_bound(cumulative_probs.begin(), cumulative_probs.end() - 1, point);
    return ranking[drawn - cumulative_probs.begin()];
  }

 private:
  double temperature_;
  double top_p_;
  std::mt19937_64 generator_;
};

}  // namespace example
