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

/// Masks the experts outside the `topk_group` best groups with -infinity.
inline void keep_best_groups(const RouterConfig& config, std::vector<double>& choice_scores) {
  const std::size_t size = config.n_routed_experts / config.n_group;
  const int counted = config.group_score == GroupScore::top_two_sum && size > 1 ? 2 : 1;
  const auto members = [&](int group) {
    return std::span(choice_scores).subspan(group * size, size);
  };
  std::vector<double> group_scores(config.n_group);
  for (int group = 0; group < config.n_group; ++group) {
    for (const int member : top_k_indices(members(group), counted)) {
      group_scores[group] += members(group)[member];
    }
  }
  const std::vector<int> ranking = top_k_indices(group_scores, config.n_group);
  for (const int group : std::span(ranking).subspan(config.topk_group)) {
    std::fill_n(members(group).begin(), size, -std::numeric_limits<double>::infinity());
  }
}

/// `logits` is [experts]; `selection_bias` is [experts] or empty.
inline std::vector<Route> route(const RouterConfig& config, std::span<const float> logits,
                                std::span<const float> selection_bias) {
  std::vector<double> scores(logits.size());
  if (config.scoring == Scoring::softmax) {
    scores = softmax(logits);
  } else {
    std::transform(logits.begin(), logits.end(), scores.begin(),
                   [](double logit) { return 1 / (1 + std::exp(-logit)); });
  }

  std::vector<double> choice_scores = scores;
  for (std::size_t expert = 0; expert < selection_bias.size(); ++expert) {
    choice_scores[expert] += selection_bias[expert];
  }
  if (config.topk_group < config.n_group) keep_best_groups(config, choice_scores);

  std::vector<Route> routes;
  double score_sum = std::numeric_limits<double>::min();
  for (const int expert : top_k_indices(choice_scores, config.num_experts_per_tok)) {
    routes.push_back({expert, scores[expert]});
    score_sum += scores[expert];
  }
  for (Route& chosen : routes) {
    chosen.weight *= config.routed_scaling_factor / (config.norm_topk_prob ? score_sum : 1);
  }
  return routes;
}

}  // namespace example
