// Seeded attention problems with outliers, extreme magnitudes and offsets, which strain int16.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "conformance/random.hpp"
#include "latentkv/attention/plan.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {

/// One sequence with one KV head, held in f32. Its last `tokens` keys are the queries' own.
struct HardProblem {
  /// Normal keys, values and queries, whose logits have the given standard deviation.
  HardProblem(const AttentionShape& attention_shape, int query_tokens, int kv_length,
              float logit_stddev, conformance::Random& random)
      : shape(attention_shape),
        tokens(query_tokens),
        length(kv_length),
        width(shape.key_dim() + shape.rope_dim()),
        keys(length * width),
        values(std::ptrdiff_t{length} * shape.value_dim()),
        queries(rows() * width) {
    for (std::vector<float>* const array : {&keys, &values, &queries}) {
      for (float& element : *array) {
        element = random.normal();
      }
    }
    const double plain_stddev = shape.softmax_scale() * std::sqrt(width);
    for (float& element : queries) {
      element *= static_cast<float>(logit_stddev / plain_stddev);
    }
  }

  int rows() const { return tokens * shape.num_heads(); }

  /// Multiplies one column of every key and of every query.
  void scale_column(std::ptrdiff_t column, float key_factor, float query_factor) {
    for (int key = 0; key < length; ++key) {
      keys[key * width + column] *= key_factor;
    }
    for (int row = 0; row < rows(); ++row) {
      queries[row * width + column] *= query_factor;
    }
  }

  /// Makes key `key` lead by about `lead`, through the last column, which the other keys must not
  /// use.
  void set_lead(int key, float lead) {
    constexpr float kQueryValue = 16;
    keys[(key + 1) * width - 1] = lead / kQueryValue / static_cast<float>(shape.softmax_scale());
    for (int row = 0; row < rows(); ++row) {
      queries[(row + 1) * width - 1] = kQueryValue;
    }
  }

  /// The value of `key`, in `keys` or in `values`.
  std::span<float> value(std::ptrdiff_t key) {
    const int value_dim = shape.value_dim();
    return {shape.values_alias_keys() ? &keys[key * width] : &values[key * value_dim],
            static_cast<std::size_t>(value_dim)};
  }

  /// The outputs [rows, value_dim] of the causal call, with its phases run for `workers` in turn.
  std::vector<float> attend(const BackendPtr& backend, Precision precision, int workers = 1) const {
    const Plan plan = must(Plan::create(backend, shape,
                                        {.cache_format = format,
                                         .precision = precision,
                                         .batch_invariant = batch_invariant,
                                         .max_query_tokens = tokens,
                                         .max_kv_length = length,
                                         .max_workers = workers}));
    std::vector<std::byte> memory(length * plan.layout().row_bytes());
    const CacheView cache = must(CacheView::packed(plan.layout(), memory, length));
    std::vector<std::int64_t> slots(length);
    std::iota(slots.begin(), slots.end(), 0);
    const auto key = InputView::dense(keys.data(), DType::f32, 1, static_cast<int>(width));
    const auto value = InputView::dense(values.data(), DType::f32, 1, shape.value_dim());
    must(backend->write_cache(cache, slots, {key, key.from(0, 0, shape.key_dim()), value}));

    const int heads = shape.num_heads();
    const std::array offsets = {0, tokens};
    const std::array first_slots = {0};
    std::vector<float> output(std::ptrdiff_t{rows()} * shape.value_dim(), detail::kNan);
    std::vector<std::byte> stored_queries(queries.size() * dtype_bytes(query_type));
    for (std::ptrdiff_t index = 0; index < std::ssize(queries); ++index) {
      store_element(query_type, stored_queries.data(), index, queries[index]);
    }
    const auto query =
        InputView::dense(stored_queries.data(), query_type, heads, static_cast<int>(width));
    const AttentionArgs args{
        .batch = {offsets, {&length, 1}, PageTableView::contiguous(first_slots)},
        .query = query,
        .query_rope = query.from(0, 0, shape.key_dim()),
        .output = OutputView::dense(output.data(), DType::f32, heads, shape.value_dim())};
    std::vector<std::byte> workspace(plan.workspace_bytes());
    for (int phase = 0; phase < plan.num_phases(); ++phase) {
      for (int worker = 0; worker < workers; ++worker) {
        must(plan.run_phase(phase, worker, workers, cache, args, workspace));
      }
    }
    return output;
  }

  AttentionShape shape;
  CacheFormat format = CacheFormat::f32;
  DType query_type = DType::f32;
  bool batch_invariant = false;
  int tokens;
  int length;
  std::ptrdiff_t width;        ///< The key part, then the rope part.
  std::vector<float> keys;     ///< [length, width]
  std::vector<float> values;   ///< [length, value_dim]. Unused where values alias keys.
  std::vector<float> queries;  ///< [rows, width]
};

inline HardProblem deepseek_problem(int tokens, int length, float logit_stddev, int heads = 32) {
  conformance::Random random(1);
  return {must(AttentionShape::absorbed(heads, 512, 64, 1.0 / 24)), tokens, length, logit_stddev,
          random};
}

/// Uniform on a logarithmic scale, from 10^low to 10^high.
inline float draw_magnitude(conformance::Random& random, float low, float high) {
  return std::pow(10.0F, low + (high - low) * random.uniform());
}

/// A few columns are larger in the keys, the queries or both, or larger in one and smaller in the
/// other.
inline void add_outlier_columns(HardProblem& problem, conformance::Random& random) {
  const float factor = draw_magnitude(random, 0, random.pick({2.0F, 2.0F, 5.0F}));
  const float key_factor = random.one_in(4) ? 1 / factor : factor;
  const float query_factor =
      random.pick({1.0F, 1 / key_factor, 1 / key_factor, 0.03F / key_factor});
  for (int count = random.pick({1, 2, 9, 30}); count > 0; --count) {
    problem.scale_column(random.between(0, static_cast<int>(problem.width) - 1), key_factor,
                         query_factor);
  }
}

/// A few keys have one huge element, in a column where the queries are tiny.
inline void add_outlier_keys(HardProblem& problem, conformance::Random& random) {
  const float factor = draw_magnitude(random, 1, 8);
  const int column = random.between(0, static_cast<int>(problem.width) - 1);
  problem.scale_column(column, 1, 1 / factor);
  for (int count = random.pick({1, 3, 20}); count > 0; --count) {
    problem.keys[random.between(0, problem.length - 1) * problem.width + column] *= factor;
  }
}

/// Adds a vector, random or constant, to all rows of `array`, or adds it to some and subtracts it
/// from the others.
inline void add_offset(std::vector<float>& array, std::ptrdiff_t width, float size,
                       conformance::Random& random) {
  std::vector<float> offset(width);
  const bool is_constant = random.one_in(2);
  for (float& element : offset) {
    element = is_constant ? size : size * random.normal();
  }
  const bool both_signs = random.one_in(3);
  for (std::ptrdiff_t row = 0; row < std::ssize(array) / width; ++row) {
    const float sign = both_signs && random.one_in(2) ? -1.0F : 1.0F;
    for (std::ptrdiff_t column = 0; column < width; ++column) {
      array[row * width + column] += sign * offset[column];
    }
  }
}

/// Sets one column of `array` to a huge value, whose sign is random in some problems.
inline void add_huge_column(std::vector<float>& array, std::ptrdiff_t width,
                            conformance::Random& random) {
  const float size = draw_magnitude(random, 2, 6);
  const bool both_signs = random.one_in(2);
  for (auto index = random.between(0, static_cast<int>(width) - 1); index < std::ssize(array);
       index += static_cast<int>(width)) {
    array[index] = both_signs && random.one_in(2) ? -size : size;
  }
}

/// Multiplies each row of `array` by `factor` times a magnitude from 10^-decades to 1.
inline void scale_rows(std::vector<float>& array, std::ptrdiff_t width, float factor, float decades,
                       conformance::Random& random) {
  for (std::ptrdiff_t row = 0; row < std::ssize(array) / width; ++row) {
    const float row_factor = factor * draw_magnitude(random, -decades, 0);
    for (std::ptrdiff_t column = 0; column < width; ++column) {
      array[row * width + column] *= row_factor;
    }
  }
}

/// A few keys lead all others, and their values are small or nearly cancel. So the negligible keys
/// that `fast` may skip can still make up much of the output.
inline void add_peaks(HardProblem& problem, conformance::Random& random) {
  problem.scale_column(problem.width - 1, 0, 0);
  const float lead = 5 + 20 * random.uniform();
  const int last = problem.length - 1;
  const int first_key = random.pick({0, 0, last, random.between(0, last)});
  const float size = draw_magnitude(random, random.pick({-1.0F, -6.0F}), 0);
  for (float& element : problem.value(first_key)) {
    element *= size;
  }
  problem.set_lead(first_key, lead);
  const int second_key = random.between(0, last);
  if (random.one_in(2) || second_key == first_key) return;
  std::copy_n(&problem.keys[first_key * problem.width], problem.width,
              &problem.keys[second_key * problem.width]);
  const float factor = draw_magnitude(random, -4, 0) - 1;
  std::ranges::transform(problem.value(first_key), problem.value(second_key).begin(),
                         [&](float element) { return element * factor; });
  problem.set_lead(second_key, lead);
}

inline AttentionShape draw_hard_shape(conformance::Random& random) {
  const int heads = random.pick({5, 13, 16, 16, 20, 33});
  switch (random.between(0, 4)) {
    case 0:
    case 1: return must(AttentionShape::absorbed(heads, 512, 64, 0.1));
    case 2: return must(AttentionShape::absorbed(heads, random.pick({32, 100, 256}), 32, 0.1));
    case 3: return must(AttentionShape::grouped(heads + 43, 1, 128, random.pick({8, 128}), 0.1));
    default: return must(AttentionShape::expanded(1, 128, 64, 128, 0.1));
  }
}

inline HardProblem draw_hard_problem(std::uint64_t seed, bool in_bf16) {
  conformance::Random random(seed);
  const AttentionShape shape = draw_hard_shape(random);
  const int tokens = shape.num_heads() == 1 ? random.between(48, 70) : random.pick({1, 1, 2});
  // Shorter sequences with separate values would be computed in f32.
  const int min_length = shape.values_alias_keys() ? tokens : 200;
  const int length = min_length + random.between(1, random.pick({8, 100, 300, 2000}));
  HardProblem problem(shape, tokens, length, draw_magnitude(random, -1, 1.5F), random);
  problem.batch_invariant = random.one_in(4);
  problem.format = kCacheFormats[random.bits() % kCacheFormats.size()];
  if (!RowLayout::create(shape, problem.format).ok()) problem.format = CacheFormat::f32;
  if (in_bf16) problem.format = CacheFormat::bf16;
  if (in_bf16 && seed % 2 == 0) problem.query_type = DType::bf16;

  const std::ptrdiff_t width = problem.width;
  const int value_dim = shape.value_dim();
  if (random.one_in(5)) add_offset(problem.keys, width, draw_magnitude(random, -1, 3), random);
  if (random.one_in(8)) add_offset(problem.queries, width, draw_magnitude(random, -1, 1), random);
  if (random.one_in(5)) add_offset(problem.values, value_dim, draw_magnitude(random, 0, 4), random);
  if (random.one_in(2)) add_outlier_columns(problem, random);
  if (random.one_in(6)) add_outlier_keys(problem, random);
  if (random.one_in(8)) add_huge_column(problem.values, value_dim, random);
  if (random.one_in(3)) add_peaks(problem, random);

  const bool wide_range =
      problem.format == CacheFormat::f32 || problem.format == CacheFormat::bf16 ||
      problem.format == CacheFormat::fp8_block || problem.format == CacheFormat::q16;
  const float max_decades = wide_range ? random.pick({0.0F, 0.0F, 10.0F, 37.0F}) : 1.0F;
  const float key_size = draw_magnitude(random, -max_decades, max_decades);
  const float value_size = draw_magnitude(random, -max_decades, max_decades);
  scale_rows(problem.keys, width, key_size, random.pick({0.0F, 0.0F, 3.0F}), random);
  scale_rows(problem.queries, width, 1 / key_size, random.pick({0.0F, 0.0F, 2.0F}), random);
  scale_rows(problem.values, value_dim, value_size, random.pick({0.0F, 0.0F, 6.0F}), random);
  return problem;
}

}  // namespace latentkv::testing
