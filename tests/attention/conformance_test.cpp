#include <array>
#include <utility>
#include <vector>

#include "conformance/suite.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {
namespace {

using conformance::InputProfile;
using conformance::ProblemSpec;

#ifdef LATENTKV_SANITIZED
constexpr int kSuiteCases = 100;
#else
constexpr int kSuiteCases = 400;
#endif

AttentionShape deepseek(int heads) {
  return must(AttentionShape::absorbed(heads, 512, 64, 0.1352));
}

TEST_CASE("every kernel agrees with the reference on seeded random problems") {
  // `latentkv selftest` starts at seed 0, so this covers different cases.
  must(conformance::run_suite(1000, kSuiteCases, cpu_backends()));
}

TEST_CASE("both precisions keep their bounds on hard inputs at logit stddev 10") {
  for (const InputProfile profile :
       {InputProfile::gaussian, InputProfile::spread_norms, InputProfile::outlier_keys,
        InputProfile::outlier_both, InputProfile::outlier_balanced, InputProfile::large_rope,
        InputProfile::dominant_key}) {
    for (const Precision precision : {Precision::exact, Precision::fast}) {
      ProblemSpec spec{.shape = deepseek(32), .sequences = {{2, 1500}}};
      spec.precision = precision;
      spec.profile = profile;
      spec.logit_stddev = 10;
      must(conformance::check_attention(spec, cpu_backends()));
    }
  }
}

TEST_CASE("tiles that span KV heads agree with the reference under every mask and layout") {
  using conformance::MemoryLayout;
  int index = 0;
  for (const auto& [heads, kv_heads] : {std::pair{32, 32}, {28, 4}, {21, 7}, {300, 100}}) {
    for (const MaskKind mask : {MaskKind::causal, MaskKind::tree, MaskKind::sparse}) {
      ProblemSpec spec{.shape = must(AttentionShape::grouped(heads, kv_heads, 64, 96, 0.125)),
                       .sequences = {{1, 150, 0}, {2, 61, 1}, {0, 5, 2}},
                       .mask = mask,
                       .sparse_width = 40,
                       .page_size = 16};
      spec.format = std::array{CacheFormat::f16, CacheFormat::bf16, CacheFormat::f32,
                               CacheFormat::q8_0}[index % 4];
      spec.memory_layout = index % 5 < 2 ? MemoryLayout::head_major : MemoryLayout::packed;
      spec.seed = index++;
      must(conformance::check_attention(spec, cpu_backends()));
    }
  }
}

TEST_CASE("GQA decode at the usual head width agrees with the reference") {
  using conformance::MemoryLayout;
  int index = 0;
  // The prefetches run 4 or 8 heads ahead, which these counts put in different parts of a pass.
  for (const auto& [heads, kv_heads] :
       {std::pair{9, 9}, {6, 3}, {32, 8}, {16, 2}, {20, 5}, {4, 1}}) {
    for (const MaskKind mask :
         {MaskKind::causal, MaskKind::tree, MaskKind::ranges, MaskKind::sparse}) {
      // Several tokens of one head also make a block of rows, each with a mask of its own. The
      // first two lengths end just after a block of passes.
      ProblemSpec spec{.shape = must(AttentionShape::grouped(heads, kv_heads, 128, 128, 0.09)),
                       .sequences = {{1, 503, 0}, {2, 249, 1}, {4, 120, 2}, {8, 9, 3}},
                       .mask = mask,
                       .sparse_width = 50,
                       .sparse_gaps = index % 8 < 4,
                       .page_size = 16};
      spec.format = std::array{CacheFormat::f16, CacheFormat::bf16, CacheFormat::f32}[index % 3];
      spec.memory_layout = std::array{MemoryLayout::packed, MemoryLayout::planar,
                                      MemoryLayout::head_major}[(index + index / 3) % 3];
      spec.drafts = detail::accepts_draft_mask(mask) && index >= 8;
      spec.seed = index++;
      must(conformance::check_attention(spec, cpu_backends()));
    }
  }
}

#ifndef LATENTKV_SANITIZED  // These measure rounding, and would take minutes.

TEST_CASE("both precisions keep their bounds over 128k tokens") {
  const auto problem = must(conformance::Problem::create(
      {.shape = deepseek(13), .sequences = {{1, 131072}}, .logit_stddev = 4}));
  const conformance::Outcome expected = must(problem->run(reference_backend()));
  const BackendPtr backend = must(cpu_backend());
  for (const Precision precision : {Precision::exact, Precision::fast}) {
    PlanOptions options = problem->plan_options();
    options.precision = precision;
    const Plan plan = must(Plan::create(backend, deepseek(13), options));
    std::vector<std::byte> workspace(plan.workspace_bytes());
    must(plan.attend(problem->cache(), problem->prepare(), workspace));
    const conformance::Errors errors = conformance::compare(must(problem->outcome()), expected);
    CHECK(errors.output <= conformance::error_bounds(precision, InputProfile::gaussian).output);
    CHECK(errors.lse <= conformance::error_bounds(precision, InputProfile::gaussian).lse);
  }
}

TEST_CASE("exact precision keeps the small probabilities of 128k keys beside a dominant key") {
  for (const int heads : {1, 6, 29}) {
    ProblemSpec spec{.shape = must(AttentionShape::absorbed(heads, 32, 0, 1)),
                     .sequences = {{1, 131072}}};
    spec.profile = InputProfile::sink_key;
    must(conformance::check_attention(spec, cpu_backends()));
  }
}

TEST_CASE("fast precision keeps its bound on a case with few rows and large logits") {
  ProblemSpec spec{.shape = deepseek(5), .sequences = {{1, 100}}, .logit_stddev = 10};
  spec.batch_invariant = true;  // Otherwise so few rows would be computed in f32.
  spec.precision = Precision::fast;
  for (spec.seed = 0; spec.seed < 100; ++spec.seed) {
    must(conformance::check_attention(spec, std::array{must(cpu_backend())}));
  }
}

#endif

TEST_CASE("batch-invariant bits hold for any worker count, even when split-KV partials run out") {
  ProblemSpec spec{.shape = must(AttentionShape::absorbed(5, 32, 2, 0.2))};
  spec.batch_invariant = true;
  spec.precision = Precision::fast;
  for (int id = 0; id < 12; ++id) {
    spec.sequences.push_back({1, 20'000 - 700 * id, id});
  }
  const auto problem = must(conformance::Problem::create(spec));
  const BackendPtr backend = must(cpu_backend());
  const conformance::Outcome alone = must(problem->run(backend, 1));
  for (const int workers : {2, 11, 17, 64, 300}) {
    const conformance::Errors errors =
        conformance::compare(must(problem->run(backend, workers)), alone);
    INFO(workers << " workers");
    CHECK(errors.output == 0);
    CHECK(errors.lse == 0);
  }
}

TEST_CASE("batch-invariant bits in two caches do not depend on how far the first list is padded") {
  ProblemSpec spec{.shape = deepseek(16), .sequences = {{1, 900}}, .mask = MaskKind::sparse};
  spec.precision = Precision::fast;
  spec.batch_invariant = true;
  spec.sparse_width = 600;
  spec.extra = {CacheFormat::f16, 200};
  const auto problem = must(conformance::Problem::create(spec));
  for (const BackendPtr& backend : cpu_backends()) {
    const Plan plan = must(Plan::create(backend, spec.shape, problem->plan_options()));
    std::vector<std::byte> workspace(plan.workspace_bytes());
    const auto padded_to = [&](int width) {
      AttentionArgs args = problem->prepare();
      const auto used = args.mask.sparse_slots.first(300);
      std::vector<std::int32_t> slots(used.begin(), used.end());
      slots.resize(width, -1);
      args.mask.sparse_slots = slots;
      args.mask.sparse_width = width;
      must(plan.attend(problem->cache(), args, workspace));
      return must(problem->outcome()).output;
    };
    INFO(backend->name());
    CHECK((padded_to(300) == padded_to(600)));
  }
}

TEST_CASE("the suite's comparison detects a wrong value, a NaN and a wrongly empty row") {
  const conformance::Outcome expected{{3, 4}, {1}};
  CHECK(conformance::compare({{3, 4.5F}, {1}}, expected).output == 0.1);
  CHECK_FALSE(conformance::compare({{3, detail::kNan}, {1}}, expected).output <= 1);
  CHECK_FALSE(conformance::compare({{3, 4}, {detail::kNan}}, expected).lse <= 1);
  CHECK_FALSE(conformance::compare({{3, 4}, {-detail::kInfinity}}, expected).lse <= 1);
  CHECK_FALSE(conformance::compare(expected, {{0, 0}, {1}}).output <= 1);
}

}  // namespace
}  // namespace latentkv::testing
