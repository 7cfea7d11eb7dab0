// `fast`'s error bound on inputs that strain int16.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numbers>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "aligned_problem.hpp"
#include "cancelling_problem.hpp"
#include "conformance/problem.hpp"
#include "conformance/relative_error.hpp"
#include "fast_bound.hpp"
#include "hard_problem.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {
namespace {

using conformance::Random;

#ifdef LATENTKV_SANITIZED
constexpr int kSearchCases = 20;
#else
constexpr int kSearchCases = 150;
#endif

/// How many rows have the same bits in both outputs. In batch-invariant mode, those are the rows
/// that `fast` computed in f32.
int count_equal_rows(const HardProblem& problem, std::span<const float> first,
                     std::span<const float> second) {
  const std::size_t width = problem.shape.value_dim();
  int count = 0;
  for (std::size_t start = 0; start < first.size(); start += width) {
    count += std::ranges::equal(first.subspan(start, width), second.subspan(start, width)) ? 1 : 0;
  }
  return count;
}

/// Checks `backends` on the problems draw(seed) on which `exact` is accurate. Returns the
/// largest error.
template <class Draw>
double search(const std::vector<BackendPtr>& backends, int default_cases, const Draw& draw) {
  const char* const requested = std::getenv("LATENTKV_SEARCH_CASES");
  const int cases = requested == nullptr ? default_cases : std::stoi(requested);
  int checked = 0;
  double max_error = 0;
  for (int seed = 0; seed < cases; ++seed) {
    const HardProblem problem = draw(seed);
    const std::vector<float> expected = problem.attend(reference_backend(), Precision::exact);
    const int workers = 1 + seed % 3;
    for (const BackendPtr& backend : backends) {
      // On an ill-conditioned input, f32's error depends on the order of its sums.
      const double exact_error =
          error_of(problem.attend(backend, Precision::exact, workers), expected);
      if (!(exact_error <= 1e-4)) continue;
      ++checked;
      const double error = error_of(problem.attend(backend, Precision::fast, workers), expected);
      INFO(backend->name() << ", seed " << seed);
      CHECK(error <= kFastBound);
      max_error = std::max(max_error, error);
    }
  }
  CHECK(checked > cases / 2 * std::ssize(backends));
  if (requested != nullptr) WARN(checked << " cases checked; the largest error is " << max_error);
  return max_error;
}

TEST_CASE("fast keeps its bound wherever exact is accurate, in a seeded search") {
  search(cpu_backends(), kSearchCases, [](int seed) { return draw_hard_problem(seed, false); });
}

TEST_CASE("AMX's bf16 kernel keeps fast's bound in a seeded search") {
  const BackendPtr backend = cpu_backends()[0];
  if (!is_amx(backend)) return;
  search({backend}, kSearchCases, [](int seed) { return draw_hard_problem(seed, true); });
}

TEST_CASE("fast keeps its bound where rows repeat and values cancel, in a seeded search") {
  const std::vector<BackendPtr> backends = cpu_backends();
  const double max_error = search(backends, kSearchCases / 2, draw_cancelling_problem);
  // Not every case was computed in f32.
  if (std::ranges::any_of(backends, has_int16)) CHECK(max_error > 1e-4);
}

TEST_CASE("fast keeps its bound where the columns of a row are alike, in a seeded search") {
  const std::vector<BackendPtr> backends = cpu_backends();
  const double max_error = search(backends, kSearchCases, draw_aligned_problem);
  if (std::ranges::any_of(backends, has_int16)) CHECK(max_error > 1e-4);
}

TEST_CASE("fast keeps its bound with huge outliers and at the ends of f32's range") {
  const CacheFormat format = GENERATE(CacheFormat::f32, CacheFormat::bf16);
  for (const auto& [size, outlier] :
       {std::pair{1.0F, 100.0F}, {1.0F, 1000.0F}, {1e-30F, 1.0F}, {1e-34F, 1.0F}, {1e37F, 1.0F}}) {
    HardProblem problem = deepseek_problem(1, 200, 10);
    problem.format = format;
    for (int column = 0; column < problem.width; ++column) {
      const float factor = size * (column % 64 == 3 ? outlier : 1);
      problem.scale_column(column, factor, 1 / factor);
    }
    const std::vector<float> expected = problem.attend(reference_backend(), Precision::exact);
    for (const BackendPtr& backend : cpu_backends()) {
      INFO(backend->name() << ", size " << size << ", outliers " << outlier);
      CHECK(error_of(problem.attend(backend, Precision::fast), expected) <= kFastBound);
    }
  }
}

TEST_CASE("fast keeps its bound when an outlier rounds the rest of a query to zero") {
  Random random(3);
  HardProblem problem = deepseek_problem(1, 300, 1);
  for (float& element : problem.queries) {
    element = 0.002F + 0.001F * random.normal();
  }
  for (int key = 0; key < problem.length; ++key) {
    const float offset = 0.3F + 0.35F * random.normal();
    for (float& element : problem.value(key)) {
      element = offset + 0.3F * element;
    }
  }
  problem.scale_column(0, 0, 0);
  for (int row = 0; row < problem.rows(); ++row) {
    problem.queries[row * problem.width] = 250;
  }
  check_fast_bound(problem);
}

TEST_CASE("fast keeps its bound when an outlier that cancels rounds the rest of each value away") {
  Random random(4);
  HardProblem problem(must(AttentionShape::grouped(64, 1, 128, 128, 0.1)), 1, 4096, 0.3F, random);
  for (int key = 0; key < problem.length; ++key) {
    for (float& element : problem.value(key)) {
      element = 0.8F + 0.1F * element;
    }
    problem.value(key)[0] = key % 2 == 0 ? 6e4F : -6e4F;
  }
  check_fast_bound(problem);
}

TEST_CASE("fast keeps its bound when huge columns cancel beside tiny, constant ones") {
  Random random(8);
  HardProblem problem(must(AttentionShape::grouped(48, 1, 128, 128, 0.1)), 1, 6000, 0, random);
  // The output is 100 in the huge columns and 1 in the others, which round to a code of 0 or 1.
  for (int key = 0; key < problem.length; ++key) {
    std::ranges::fill(problem.value(key), 1.0F);
    std::ranges::fill(problem.value(key).first(16), key % 2 == 0 ? 25100.0F : -24900.0F);
  }
  check_fast_bound(problem);
}

TEST_CASE("fast keeps small values between two large ones that cancel, as exact does") {
  Random random(9);
  const int heads = GENERATE(4, 48);
  HardProblem problem(must(AttentionShape::grouped(heads, 1, 32, 32, 0.1)), 1, 30000, 0, random);
  // Each is lost in an accumulator that holds the first value. Together they are 0.7% of the
  // output.
  for (int key = 0; key < problem.length; ++key) {
    std::ranges::fill(problem.value(key), key < 2000 || key >= 28000 ? 0.0F : 8e-10F);
  }
  std::ranges::fill(problem.value(0), 1.5F);
  std::ranges::fill(problem.value(problem.length - 1), -1.497F);
  check_fast_bound(problem);
}

TEST_CASE("fast keeps its bound when an outlier puts a query's other codes between integers") {
  HardProblem problem = deepseek_problem(1, 60, 0, 16);
  std::vector<float> signs = alternating_signs(problem.length, 1);
  // The values cancel to about 6% of their size.
  std::ranges::replace(signs, -1.0F, -0.89F);
  for (int seed = 0; seed < kSearchCases; ++seed) {
    Random random(seed);
    std::ranges::fill(problem.keys, 0.0F);
    std::ranges::fill(problem.queries, 0.0F);
    problem.queries[0] = detail::kMaxInt16Code;
    for (int column = 2; column < 512; column += 2) {
      problem.keys[column] = random.pick({-1.0F, 1.0F});
      problem.keys[column + 1] = -problem.keys[column];
      problem.queries[column] = problem.queries[column + 1] = 100.5F;
    }
    repeat_rows(problem.keys, problem.width, signs, 0, 1);
    set_orthogonal_queries(problem, 11);
    INFO("seed " << seed);
    check_fast_bound(problem);
  }
}

TEST_CASE("a noisy first key does not hide the keys of a later KV split") {
  HardProblem problem = deepseek_problem(1, 2048, 1);
  for (int column = 3; column < 512; column += 60) {
    problem.scale_column(column, 1, 3e-4F);
    problem.keys[column] *= 1e7F;
  }
  for (const BackendPtr& backend : cpu_backends()) {
    const std::vector<float> found = problem.attend(backend, Precision::fast, 2);
    for (std::size_t start = 0; start < found.size(); start += 512) {
      CHECK(found[start] != 0);
    }
  }
  check_fast_bound(problem, 2);
}

TEST_CASE("a NaN query spoils only its own row of a tile that spans KV heads") {
  conformance::ProblemSpec spec{.shape = must(AttentionShape::grouped(32, 8, 32, 32, 0.2)),
                                .sequences = {{1, 1000}}};
  spec.precision = Precision::fast;
  const auto problem = must(conformance::Problem::create(spec));
  std::vector<float> queries(std::size_t{32} * 32, 1.0F);
  queries[std::size_t{21} * 32] = detail::kNan;
  for (const BackendPtr& backend : cpu_backends()) {
    const Plan plan = must(Plan::create(backend, spec.shape, problem->plan_options(2)));
    std::vector<std::byte> workspace(plan.workspace_bytes());
    AttentionArgs args = problem->prepare();
    args.query = InputView::dense(queries.data(), DType::f32, 32, 32);
    for (int step = 0; step < 2 * plan.num_phases(); ++step) {
      must(plan.run_phase(step / 2, step % 2, 2, problem->cache(), args, workspace));
    }
    const std::vector<float> output = must(problem->outcome()).output;
    for (std::size_t head = 0; head < 32; ++head) {
      CHECK(std::isnan(output[head * 32]) == (head == 21));
    }
  }
}

TEST_CASE("fast computes ordinary rows in int16") {
  for (const float logit_stddev : {0.1F, 1.0F, 3.0F, 8.0F}) {
    HardProblem problem = deepseek_problem(1, 1000, logit_stddev);
    problem.batch_invariant = true;
    for (const BackendPtr& backend : cpu_backends()) {
      if (!has_int16(backend)) continue;
      INFO(backend->name() << ", logit stddev " << logit_stddev);
      CHECK(count_equal_rows(problem, problem.attend(backend, Precision::fast),
                             problem.attend(backend, Precision::exact)) == 0);
    }
  }
}

TEST_CASE("fast computes a long, flat context in int16, as its queries' errors average out") {
  Random random(2);
  HardProblem problem(must(AttentionShape::grouped(48, 1, 128, 128, 0.1)), 1, 30000, 0.3F, random);
  // Where values follow their keys, a query that was always rounded alike would be off by 4e-3.
  const std::vector<float> signs = alternating_signs(problem.length, 1);
  repeat_rows(problem.keys, problem.width, signs, 1, problem.length - 1);
  repeat_rows(problem.values, problem.shape.value_dim(), signs, 1, problem.length - 1);
  ignore_first_key(problem);
  problem.batch_invariant = GENERATE(false, true);
  const std::vector<float> expected = problem.attend(reference_backend(), Precision::exact);
  for (const BackendPtr& backend : cpu_backends()) {
    if (!has_int16(backend)) continue;
    INFO(backend->name());
    const std::vector<float> found = problem.attend(backend, Precision::fast);
    CHECK(error_of(found, expected) <= 2e-3);
    for (std::size_t start = 0; start < found.size(); start += 128) {
      const double error =
          conformance::relative_error({&found[start], 128}, {&expected[start], 128});
      CHECK(error > 1e-5);  // f32 would be closer.
      CHECK(error <= kFastBound);
    }
  }
}

TEST_CASE("a row that needs f32 changes no other row, with any number of workers") {
  HardProblem plain = deepseek_problem(2, 1000, 3, 64);
  plain.batch_invariant = true;
  HardProblem mixed = plain;
  for (const int row : {0, 3, 40, 41, 70, 127}) {
    for (int column = 0; column < mixed.width; ++column) {
      mixed.queries[row * mixed.width + column] *= 30;
    }
  }
  for (const BackendPtr& backend : cpu_backends()) {
    if (!has_int16(backend)) continue;
    INFO(backend->name());
    const std::vector<float> found = mixed.attend(backend, Precision::fast);
    CHECK(count_equal_rows(mixed, found, mixed.attend(backend, Precision::exact)) == 6);
    CHECK(count_equal_rows(mixed, found, plain.attend(backend, Precision::fast)) == 122);
    CHECK(count_equal_rows(mixed, found, mixed.attend(backend, Precision::fast, 3)) == 128);
  }
}

TEST_CASE("a huge key sends only the rows that see it to f32") {
  HardProblem plain = deepseek_problem(2, 100, 3, 16);
  plain.batch_invariant = true;
  HardProblem huge = plain;
  huge.keys[99 * huge.width] = 1e30F;
  for (const BackendPtr& backend : cpu_backends()) {
    if (!has_int16(backend)) continue;
    INFO(backend->name());
    const std::vector<float> found = huge.attend(backend, Precision::fast);
    CHECK(count_equal_rows(huge, found, plain.attend(backend, Precision::fast)) == 16);
    CHECK(count_equal_rows(huge, found, huge.attend(backend, Precision::exact)) == 16);
  }
}

TEST_CASE("fast computes everything in f32 where most rows are too noisy for int16") {
  HardProblem problem = deepseek_problem(1, 300, 40, 32);
  for (const BackendPtr& backend : cpu_backends()) {
    // Without int16, `fast` would skip negligible keys unless it is batch-invariant.
    problem.batch_invariant = !has_int16(backend);
    INFO(backend->name());
    CHECK(error_of(problem.attend(backend, Precision::fast),
                   problem.attend(reference_backend(), Precision::exact)) <= 1e-5);
  }
}

TEST_CASE("AMX's bf16 kernel is nearly as accurate as exact, in every format that it takes") {
  const BackendPtr backend = cpu_backends()[0];
  if (!is_amx(backend)) return;
  HardProblem problem = deepseek_problem(2, 300, 10);
  problem.query_type = GENERATE(DType::f32, DType::f16, DType::bf16);
  problem.batch_invariant = true;
  for (const CacheFormat format : {CacheFormat::bf16, CacheFormat::fp8, CacheFormat::fp8_fnuz,
                                   CacheFormat::fp8_v4, CacheFormat::mxfp8, CacheFormat::nvfp4}) {
    problem.format = format;
    INFO(to_string(format));
    const std::vector<float> found = problem.attend(backend, Precision::fast);
    CHECK(error_of(found, problem.attend(reference_backend(), Precision::exact)) <= 1e-4);
    CHECK(count_equal_rows(problem, found, problem.attend(backend, Precision::exact)) == 0);
  }
}

TEST_CASE("fast keeps its bound where a tiny element meets a huge one") {
  // AMX reads a subnormal number as zero: here a query's last part, or a key.
  const float key_factor = GENERATE(1e37F, 1e-39F);
  HardProblem problem = deepseek_problem(1, 100, 1);
  problem.format = CacheFormat::bf16;
  problem.scale_column(problem.width - 1, key_factor, key_factor > 1 ? 2e-35F : 5e37F);
  check_fast_bound(problem);
}

TEST_CASE("fast keeps its bound where large terms of a logit cancel") {
  Random random(5);
  HardProblem problem(must(AttentionShape::grouped(64, 1, 128, 128, std::numbers::ln2)), 1, 300, 1,
                      random);
  problem.format = CacheFormat::bf16;
  // Two bf16 parts would round both of these up, by the same amount.
  constexpr float kQuery = 1 + 0x1p-9F + 0x1p-17F;
  for (int row = 0; row < problem.rows(); ++row) {
    problem.queries[row * problem.width] = 3 * kQuery;
    problem.queries[row * problem.width + 1] = kQuery;
  }
  for (int key = 0; key < problem.length; ++key) {
    const float size = random.pick({-4096.0F, 4096.0F});
    problem.keys[key * problem.width] = size;
    problem.keys[key * problem.width + 1] = -3 * size;
  }
  check_fast_bound(problem);
}

TEST_CASE("fast keeps a key whose dot product overflows before a tiny scale is applied") {
  Random random(6);
  HardProblem problem(must(AttentionShape::grouped(64, 1, 128, 128, 2e-38)), 1, 300, 0, random);
  problem.format = CacheFormat::bf16;
  problem.scale_column(0, 0, 0);
  for (int row = 0; row < problem.rows(); ++row) {
    problem.queries[row * problem.width] = 0x1p70F;
  }
  problem.keys[0] = -0x1p58F;
  std::ranges::fill(problem.value(0), 1e4F);
  check_fast_bound(problem);
}

TEST_CASE("on AMX, a query that bf16 parts cannot hold changes no other row") {
  const BackendPtr backend = cpu_backends()[0];
  if (!is_amx(backend)) return;
  HardProblem ordinary = deepseek_problem(2, 1000, 3, 32);
  ordinary.format = CacheFormat::bf16;
  ordinary.batch_invariant = true;
  HardProblem mixed = ordinary;
  for (const int row : {0, 17, 63}) {
    mixed.queries[row * mixed.width] = 1e-35F;
  }
  const std::vector<float> found = mixed.attend(backend, Precision::fast);
  CHECK(count_equal_rows(mixed, found, mixed.attend(backend, Precision::exact)) == 3);
  CHECK(count_equal_rows(mixed, found, ordinary.attend(backend, Precision::fast)) == 61);
  CHECK(count_equal_rows(mixed, found, mixed.attend(backend, Precision::fast, 3)) == 64);
}

}  // namespace
}  // namespace latentkv::testing
