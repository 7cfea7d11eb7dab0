// Seeded attention problems that are built against a statistical error estimate: many equally
// probable keys whose rounding errors repeat, or follow their values, and whose values cancel.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "conformance/random.hpp"
#include "hard_problem.hpp"

namespace latentkv::testing {

/// Removes from each query its component along the first key.
inline void ignore_first_key(HardProblem& problem) {
  const std::span<const float> key(problem.keys.data(), problem.width);
  const double squares = std::inner_product(key.begin(), key.end(), key.begin(), 0.0);
  for (int row = 0; row < problem.rows(); ++row) {
    float* const query = &problem.queries[row * problem.width];
    const double share = std::inner_product(key.begin(), key.end(), query, 0.0) / squares;
    for (std::ptrdiff_t column = 0; column < problem.width; ++column) {
      query[column] -= static_cast<float>(share * key[column]);
    }
  }
}

/// `run` times 1, then as many times -1, and so on.
inline std::vector<float> alternating_signs(int count, int run) {
  std::vector<float> signs(count);
  for (int index = 0; index < count; ++index) {
    signs[index] = index / run % 2 == 0 ? 1.0F : -1.0F;
  }
  return signs;
}

/// Row i of `array` becomes signs[i] times row 0, plus `residue` times one of the first `distinct`
/// rows after it.
inline void repeat_rows(std::vector<float>& array, std::ptrdiff_t width,
                        std::span<const float> signs, float residue, int distinct) {
  const std::vector<float> original = array;
  for (std::ptrdiff_t row = 1; row < std::ssize(signs); ++row) {
    const float* const other = &original[(1 + (row - 1) % distinct) * width];
    for (std::ptrdiff_t column = 0; column < width; ++column) {
      array[row * width + column] = signs[row] * original[column] + residue * other[column];
    }
  }
}

/// A few columns of the values are much larger, and cancel exactly. They leave the other columns
/// only a few quantisation levels.
inline void add_cancelling_outliers(HardProblem& problem, std::span<const float> signs,
                                    conformance::Random& random) {
  const int value_dim = problem.shape.value_dim();
  const float size = draw_magnitude(random, 1, 4);
  for (int count = random.pick({1, 4, value_dim / 2}); count > 0; --count) {
    const int column = random.between(0, value_dim - 1);
    if (problem.shape.values_alias_keys()) problem.scale_column(column, 1, 1 / size);
    for (int key = 0; key < problem.length; ++key) {
      problem.value(key)[column] = signs[key] * size;
    }
  }
}

/// Every key and value is nearly the first or its negative, and no query tells the two apart.
inline void make_cancelling(HardProblem& problem, conformance::Random& random) {
  const int run = random.pick({1, 1, 30, problem.length / 2});
  const std::vector<float> signs = alternating_signs(problem.length, run);
  const int distinct = random.pick({1, 2, 2, 6, problem.length - 1});
  const float residue = draw_magnitude(random, -3, 0);
  const bool keys_follow = problem.shape.values_alias_keys() || !random.one_in(3);
  if (keys_follow) repeat_rows(problem.keys, problem.width, signs, residue, distinct);
  repeat_rows(problem.values, problem.shape.value_dim(), signs, residue, distinct);
  if (random.one_in(3)) add_cancelling_outliers(problem, signs, random);
  ignore_first_key(problem);
}

/// Each key tile has two opposite peaks, and a tail so faint that its probabilities round to zero.
/// The tail's values agree, so they add up.
inline void make_faint_tail(HardProblem& problem, conformance::Random& random) {
  constexpr int kPeakDistance = 30;
  problem.scale_column(problem.width - 1, 0, 0);
  const std::vector<float> peak(problem.value(0).begin(), problem.value(0).end());
  const std::vector<float> tail(problem.value(1).begin(), problem.value(1).end());
  const float lead = 9.5F + 3 * random.uniform();
  const float imbalance = draw_magnitude(random, -2.5F, -0.5F);
  for (int key = 0; key < problem.length; ++key) {
    const bool is_peak = key % kPeakDistance == 0;
    const float factor = !is_peak ? 1 : key / kPeakDistance % 2 == 0 ? 1 + imbalance : -1;
    std::ranges::transform(is_peak ? peak : tail, problem.value(key).begin(),
                           [&](float element) { return element * factor; });
    if (is_peak) problem.set_lead(key, lead);
  }
}

inline HardProblem draw_cancelling_problem(std::uint64_t seed) {
  conformance::Random random(seed);
  const AttentionShape shape = draw_hard_shape(random);
  const int tokens = shape.num_heads() == 1 ? 48 : 1;
  const int length = 60 * random.between(4, random.pick({8, 40, 200}));
  const bool has_faint_tail = random.one_in(5);
  const float logit_stddev = draw_magnitude(random, -3, has_faint_tail ? -2 : 1);
  HardProblem problem(shape, tokens, length, logit_stddev, random);
  problem.batch_invariant = random.one_in(4);
  problem.format = random.pick({CacheFormat::f32, CacheFormat::f16, CacheFormat::q16});
  if (!RowLayout::create(shape, problem.format).ok()) problem.format = CacheFormat::f16;
  if (has_faint_tail) {
    make_faint_tail(problem, random);
  } else {
    make_cancelling(problem, random);
  }
  return problem;
}

}  // namespace latentkv::testing
