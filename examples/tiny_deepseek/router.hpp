// Chooses a token's experts and their weights.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <span>
#include <vector>

#include "decoder_config.hpp"
#include "scores.hpp"

namespace example {

struct Route {
  int expert;
  double weight;
};

/// Takes the experts outside the `topk_group` best groups out of the running.
inline void keep_best_groups(const RouterConfig& config, std::vector<double>& merits) {
  const std::size_t size = config.n_routed_experts / config.n_group;
  const int counted = config.group_score == GroupScore::top_two_sum && size > 1 ? 2 : 1;
  const auto members = [&](int group) { return std::span(merits).subspan(group * size, size); };
  std::vector<double> group_merits(config.n_group);
  for (int group = 0; group < config.n_group; ++group) {
    for (const int member : best_indices(members(group), counted)) {
      group_merits[group] += members(group)[member];
    }
  }
  const std::vector<int> ranking = best_indices(group_merits, config.n_group);
  for (const int group : std::span(ranking).subspan(config.topk_group)) {
    std::fill_n(members(group).begin(), size, -std::numeric_limits<double>::infinity());
  }
}

/// `logits` is [experts]; `selection_bias` is that too, or empty.
inline std::vector<Route> route(const RouterConfig& config, std::span<const float> logits,
                                std::span<const float> selection_bias) {
  std::vector<double> scores(logits.size());
  if (config.scoring == Scoring::softmax) {
    scores = softmax(logits);
  } else {
    std::transform(logits.begin(), logits.end(), scores.begin(),
                   [](double logit) { return 1 / (1 + std::exp(-logit)); });
  }

  std::vector<double> merits = scores;
  for (std::size_t expert = 0; expert < selection_bias.size(); ++expert) {
    merits[expert] += selection_bias[expert];
  }
  if (config.topk_group < config.n_group) keep_best_groups(config, merits);

  std::vector<Route> routes;
  double total = std::numeric_limits<double>::min();
  for (const int expert : best_indices(merits, config.num_experts_per_tok)) {
    routes.push_back({expert, scores[expert]});
    total += scores[expert];
  }
  for (Route& chosen : routes) {
    chosen.weight *= config.routed_scaling_factor / (config.norm_topk_prob ? total : 1);
  }
  return routes;
}

}  // namespace example
