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
  /// Temperature 0 is greedy. Otherwise it draws among the fewest likeliest tokens whose
  /// probabilities reach `top_p`.
  Sampler(double temperature, double top_p, std::uint64_t seed)
      : temperature_(temperature), top_p_(top_p), generator_(seed) {}

  int next(std::span<const float> logits) {
    if (temperature_ == 0) {
      return static_cast<int>(std::max_element(logits.begin(), logits.end()) - logits.begin());
    }
    const std::vector<double> shares = softmax(logits, temperature_);
    const std::vector<int> ranking = best_indices(shares, static_cast<int>(shares.size()));
    std::vector<double> running_totals;
    double total = 0;
    for (const int token : ranking) {
      total += shares[token];
      running_totals.push_back(total);
      if (total >= top_p_) break;
    }
    // The standard fixes the generator's bits, but not what its distributions make of them.
    const double point = std::ldexp(static_cast<double>(generator_()), -64) * total;
    const auto drawn = std::upper_bound(running_totals.begin(), running_totals.end() - 1, point);
    return ranking[drawn - running_totals.begin()];
  }

 private:
  double temperature_;
  double top_p_;
  std::mt19937_64 generator_;
};

}  // namespace example
