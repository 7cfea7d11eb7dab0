#include <array>
#include <vector>

#include "conformance/suite.hpp"
#include "support/allocations.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {
namespace {

using conformance::Problem;

TEST_CASE("nothing allocates after planning") {
  // With four threads available, small and large calls use different thread counts.
  const Result<BackendPtr> four_threads = cpu_backend({.threads = 4});
  const BackendPtr cpu = four_threads.ok() ? *four_threads : must(cpu_backend());
  for (const BackendPtr& backend : {cpu, reference_backend()}) {
    for (std::uint64_t seed = 0; seed < 20; ++seed) {
      const auto problem = must(Problem::create(conformance::draw_attention_case(seed)));
      const AttentionShape& shape = problem->spec().shape;
      const std::int64_t before_planning = allocation_count();
      const Plan plan = must(Plan::create(backend, shape, problem->plan_options()));
      REQUIRE(allocation_count() > before_planning);  // The counter works.
      std::vector<std::byte> workspace(plan.workspace_bytes());
      const CacheView& cache = problem->cache();
      const AttentionArgs args = problem->prepare();
      const AttentionState state{args.output, args.lse};
      const std::array<std::int64_t, 1> slot = {0};
      std::vector<float> token(4096);
      const OutputView row{token.data(), DType::f32, 0, 512};
      const OutputView matmul_output = row.from(0, 4);

      const std::int64_t before = allocation_count();
      const std::array statuses = {
          plan.validate(cache, args),
          plan.attend(cache, args, workspace),
          backend->merge_states({{&state, 1},
                                 args.output,
                                 args.lse,
                                 {},
                                 problem->tokens(),
                                 shape.num_heads(),
                                 shape.value_dim()}),
          backend->write_cache(cache, slot, {row, row, row}),
          backend->gather_cache(cache, slot, {row, row, row}),
          backend->copy_cache(cache, slot, cache, slot),
          backend->multiply(
              {WeightView::dense(token.data(), DType::bf16, 20, 20), row, matmul_output, 1})};
      const std::int64_t allocated = allocation_count() - before;
      CHECK(allocated == 0);
      for (const Status& status : statuses) {
        must(status);
      }
    }
  }
}

}  // namespace
}  // namespace latentkv::testing
