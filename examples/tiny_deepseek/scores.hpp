// Softmax and ranking, for the router and the sampler.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

namespace example {

inline std::vector<double> softmax(std::span<const float> logits, double temperature = 1) {
  const double max_logit = *std::max_element(logits.begin(), logits.end());
  std::vector<double> probs;
  for (const float logit : logits) {
    probs.push_back(std::exp((logit - max_logit) / temperature));
  }
  const double sum = std::accumulate(probs.begin(), probs.end(), 0.0);
  for (double& prob : probs) {
    prob /= sum;
  }
  return probs;
}

/// The indices of the `count` highest scores, best first. Ties go to the lower index, and NaN last.
inline std::vector<int> top_k_indices(std::span<const double> scores, int count) {
  const auto score = [&](int index) {
    return std::isnan(scores[index]) ? -std::numeric_limits<double>::infinity() : scores[index];
  };
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](int one, int other) {
    return score(one) > score(other) || (score(one) == score(other) && one < other);
  });
  order.resize(count);
  return order;
}

}  // namespace example
