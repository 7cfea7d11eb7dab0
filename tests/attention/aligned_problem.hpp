// Seeded attention problems in which rounding to nearest would err alike in many columns of a row,
// and the other operand has the signs that make those errors add up.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "cancelling_problem.hpp"
#include "conformance/random.hpp"
#include "hard_problem.hpp"

namespace latentkv::testing {

/// Column j of `row` becomes signs[j] times one of three numbers: the one for its class,
/// classes[j]. The numbers are either similar, or so far apart that the smaller get codes of about
/// 1 or less.
inline void fill_by_class(std::span<float> row, std::span<const int> classes,
                          std::span<const float> signs, conformance::Random& random) {
  const float decades = random.pick({0.5F, 0.5F, 5.0F});
  std::array<float, 3> numbers{};
  for (float& number : numbers) {
    number = random.pick({-1.0F, 1.0F}) * draw_magnitude(random, -decades, 0);
  }
  for (std::size_t column = 0; column < row.size(); ++column) {
    row[column] = signs[column] * numbers[classes[column]];
  }
}

/// Every row has the same query, so that the rows' errors do not average out. It is orthogonal to
/// the first key, and |query| * |key| * scale is `size`.
inline void set_orthogonal_queries(HardProblem& problem, float size) {
  ignore_first_key(problem);
  const auto norm = [&](const float* row) {
    return std::sqrt(std::inner_product(row, row + problem.width, row, 0.0));
  };
  const double factor = size / (norm(problem.queries.data()) * norm(problem.keys.data()) *
                                problem.shape.softmax_scale());
  for (std::ptrdiff_t index = std::ssize(problem.queries) - 1; index >= 0; --index) {
    problem.queries[index] = static_cast<float>(factor * problem.queries[index % problem.width]);
  }
}

inline HardProblem draw_aligned_problem(std::uint64_t seed) {
  conformance::Random random(seed);
  const AttentionShape shape = draw_hard_shape(random);
  const int tokens = shape.num_heads() == 1 ? 48 : 1;
  HardProblem problem(shape, tokens, 60 * random.between(4, random.pick({8, 40})), 1, random);
  problem.batch_invariant = random.one_in(4);
  problem.format = random.pick({CacheFormat::f32, CacheFormat::bf16});

  // Class 0 has the first columns, and the other two alternate.
  const auto width = static_cast<int>(problem.width);
  const int first_columns = random.pick({0, 1, 16, width / 3});
  const bool has_random_signs = random.one_in(2);
  std::vector<int> classes(width);
  std::vector<float> column_signs(width);
  for (int column = 0; column < width; ++column) {
    classes[column] = column < first_columns ? 0 : 1 + column % 2;
    column_signs[column] = has_random_signs ? random.pick({-1.0F, 1.0F}) : 1.0F;
  }
  fill_by_class(std::span(problem.queries).first(width), classes, column_signs, random);
  fill_by_class(std::span(problem.keys).first(width), classes, column_signs, random);
  if (!shape.values_alias_keys()) fill_by_class(problem.value(0), classes, column_signs, random);

  // Every row is the first or its negative, plus a residue that does not cancel.
  const std::vector<float> signs = alternating_signs(problem.length, random.pick({1, 1, 30}));
  if (!shape.values_alias_keys()) repeat_rows(problem.keys, width, signs, 0, 1);
  std::vector<float>& values = shape.values_alias_keys() ? problem.keys : problem.values;
  const std::ptrdiff_t value_width = std::ssize(values) / problem.length;
  fill_by_class(std::span(values).subspan(value_width, value_width), classes, column_signs, random);
  repeat_rows(values, value_width, signs, draw_magnitude(random, -2.5F, 0), 1);
  set_orthogonal_queries(problem, draw_magnitude(random, 0, 2.5F));
  return problem;
}

}  // namespace latentkv::testing
