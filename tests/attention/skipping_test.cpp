// Which keys `fast` leaves out of PV, and that it keeps its bound when it does.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "fast_bound.hpp"

namespace latentkv::testing {
namespace {

/// Key `peak` leads by 20 in the rows whose bit in `peaked_rows` is set. Only the keys from 300 to
/// 600 have a value in column 0, so an output of exactly 0 there shows that they were skipped.
HardProblem skip_problem(int peak, std::uint32_t peaked_rows) {
  HardProblem problem = deepseek_problem(1, 2400, 1, 32);
  problem.format = CacheFormat::f16;
  problem.scale_column(0, 0, 0);
  problem.scale_column(problem.width - 1, 0, 0);
  for (int key = 300; key < 600; ++key) {
    problem.value(key)[0] = 1;
  }
  problem.set_lead(peak, 20);
  for (int row = 0; row < problem.rows(); ++row) {
    if (((peaked_rows >> row) & 1) == 0) problem.queries[(row + 1) * problem.width - 1] = 0;
  }
  return problem;
}

TEST_CASE("int16 skips negligible keys in just the peaked rows, with any number of workers") {
  for (const auto& [peak, peaked_rows] :
       {std::pair{0, 0xFFFF'FFFFU}, {2399, 0xFFFF'FFFFU}, {0, 0x8F30'5A03U}}) {
    const HardProblem problem = skip_problem(peak, peaked_rows);
    const std::vector<float> expected = problem.attend(reference_backend(), Precision::exact);
    for (const BackendPtr& backend : cpu_backends()) {
      if (!has_int16(backend)) continue;
      for (const int workers : {1, 2}) {
        INFO(backend->name() << ", peak " << peak << ", " << workers << " workers");
        const std::vector<float> found = problem.attend(backend, Precision::fast, workers);
        CHECK(error_of(found, expected) <= 2e-3);
        std::uint32_t skipping_rows = 0;
        for (std::size_t row = 0; row < 32; ++row) {
          skipping_rows |= found[row * 512] == 0 ? 1U << row : 0;
        }
        CHECK(skipping_rows == peaked_rows);
      }
    }
  }
}

TEST_CASE("f32 and bf16 skip negligible keys in the blocks whose rows are all peaked") {
  constexpr std::size_t kMaxBlockRows = 16;
  const int peak = GENERATE(0, 2399);
  const std::size_t flat_row = GENERATE(7, 13, 31);
  HardProblem problem = skip_problem(peak, ~(1U << flat_row));
  problem.format = CacheFormat::bf16;
  const std::vector<float> expected = problem.attend(reference_backend(), Precision::exact);
  for (const BackendPtr& backend : cpu_backends()) {
    if (has_int16(backend) && !is_amx(backend)) continue;
    for (const int workers : {1, 2}) {
      INFO(backend->name() << ", peak " << peak << ", " << workers << " workers");
      const std::vector<float> found = problem.attend(backend, Precision::fast, workers);
      CHECK(error_of(found, expected) <= 2e-3);
      CHECK(found[flat_row * 512] > 0);
      for (std::size_t row = 0; row < 32; ++row) {
        const bool is_near_flat_row = row / kMaxBlockRows == flat_row / kMaxBlockRows;
        // Narrower blocks than AMX's may skip some of those rows too.
        if (is_near_flat_row && !is_amx(backend)) continue;
        CHECK((found[row * 512] == 0) == !is_near_flat_row);
      }
    }
  }
}

TEST_CASE("exact and batch-invariant plans skip no key") {
  HardProblem problem = skip_problem(0, ~0U);
  problem.format = GENERATE(CacheFormat::f16, CacheFormat::bf16);
  for (const BackendPtr& backend : cpu_backends()) {
    INFO(backend->name());
    problem.batch_invariant = false;
    CHECK(problem.attend(backend, Precision::exact)[0] > 0);
    problem.batch_invariant = true;
    CHECK(problem.attend(backend, Precision::fast)[0] > 0);
  }
}

TEST_CASE("fast keeps its bound when the top keys cancel, and the skipped ones are the output") {
  conformance::Random random(2);
  HardProblem problem(must(AttentionShape::grouped(48, 1, 128, 128, 0.1)), 1, 1000, 1, random);
  problem.format = GENERATE(CacheFormat::f32, CacheFormat::bf16);
  problem.scale_column(problem.width - 1, 0, 0);
  problem.set_lead(0, 15);
  std::copy_n(problem.keys.begin(), problem.width, problem.keys.begin() + problem.width);
  std::ranges::fill(problem.values, 1.0F);
  std::ranges::fill(problem.value(1), -0.99F);
  check_fast_bound(problem);
}

TEST_CASE("fast keeps its bound where the squares of the skipped values leave f32's range") {
  conformance::Random random(3);
  HardProblem problem(must(AttentionShape::grouped(48, 1, 128, 128, 0.1)), 1, 1000, 1, random);
  problem.scale_column(problem.width - 1, 0, 0);
  problem.set_lead(0, 20);
  // The peak's value is a hundred thousand times smaller than the others, which add a quarter.
  const float size = GENERATE(1e-30F, 1e-24F, 1e-12F, 1e22F, 1e30F);
  std::ranges::fill(problem.values, size);
  std::ranges::fill(problem.value(0), size * 1e-5F);
  check_fast_bound(problem, GENERATE(1, 2));
}

}  // namespace
}  // namespace latentkv::testing
