// Hopper's kernels against the reference, under the emulator.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "gpu/hopper_problems.hpp"
#include "latentkv/detail/cache/row_codec.hpp"
#include "latentkv/kernels/reference.hpp"

namespace latentkv::testing {
namespace {

using conformance::InputProfile;
using conformance::MemoryLayout;
using Table = PageTableView::Kind;

constexpr std::array kMasks = {MaskKind::causal, MaskKind::none, MaskKind::ranges, MaskKind::tree,
                               MaskKind::sparse};

struct Types {
  CacheFormat format;
  DType queries;
};

constexpr std::array<Types, 5> kAbsorbedTypes = {{{CacheFormat::bf16, DType::bf16},
                                                  {CacheFormat::f16, DType::f16},
                                                  {CacheFormat::fp8, DType::bf16},
                                                  {CacheFormat::fp8, DType::f16},
                                                  {CacheFormat::fp8_block, DType::bf16}}};

#ifdef LATENTKV_SANITIZED
constexpr int kDrawnCases = 5;
#else
constexpr int kDrawnCases = 25;
#endif

/// Draws all but the shape, the types and the sequences, keeping the rows aligned.
void draw_the_rest(conformance::Random& random, ProblemSpec& spec) {
  spec.page_size = random.pick({1, 7, 16, 64, 200});
  spec.table = random.pick({Table::padded, Table::compressed, Table::contiguous});
  spec.memory_layout = random.pick({MemoryLayout::packed, MemoryLayout::planar});
  spec.row_gap = random.pick({0, 8});
  spec.sinks = random.one_in(3);
  spec.sparse_width = spec.mask == MaskKind::sparse ? random.between(1, 200) : 0;
  spec.profile =
      random.pick({InputProfile::gaussian, InputProfile::spread_norms, InputProfile::outlier_both,
                   InputProfile::large_rope, InputProfile::dominant_key});
  spec.logit_stddev = random.pick({0.1F, 1.0F, 10.0F});
  spec.seed = random.bits();
}

/// Runs the problem's arrays under `shape`, without validating their indices on the host.
conformance::Outcome run_as(conformance::Problem& problem, const AttentionShape& shape,
                            const BackendPtr& backend) {
  const Plan plan = must(Plan::create(backend, shape, problem.plan_options()));
  const Buffer workspace = must(backend->allocate(plan.workspace_bytes()));
  const conformance::PreparedCall call = must(problem.place(backend));
  must(plan.attend(call.cache, call.args, workspace.span()));
  must(call.mirror.fetch());
  return must(problem.outcome());
}

TEST_CASE("the absorbed wgmma kernel conforms for every format, mask and page table") {
  for (int index = 0; index < kDrawnCases; ++index) {
    conformance::Random random = conformance::Random::at({90, index});
    const int heads = random.pick({1, 5, 16, 64, 96, 128});
    const int max_queries = std::max(100 / heads, 2);
    ProblemSpec spec = bf16_problem(latents(heads, 512, random.one_in(3) ? 0 : 64), {});
    for (int id = random.between(1, 3); id > 0; --id) {
      const int queries = random.between(id == 1 ? 1 : 0, std::min(max_queries, kMaxDraftTokens));
      spec.sequences.push_back({queries, queries + random.pick({0, 63, 150, 500}), id});
    }
    spec.format = kAbsorbedTypes[index % 5].format;
    spec.query_type = kAbsorbedTypes[index % 5].queries;
    spec.mask = kMasks[(index + index / 5) % 5];
    if (spec.mask == MaskKind::sparse) spec.sequences = {{3, 300}, {1, 40, 1}};
    draw_the_rest(random, spec);
    check_with_wgmma(hopper(random.pick({1, 3, 8})), spec);
  }
}

TEST_CASE("the absorbed wgmma kernel reads two caches, and DeepSeek-V4's rows") {
  for (int index = 0; index < kDrawnCases / 2; ++index) {
    conformance::Random random = conformance::Random::at({92, index});
    ProblemSpec spec =
        bf16_problem(latents(random.pick({3, 64, 128}), 512, 0), {{2, 300}, {1, 9, 1}});
    spec.format = index % 3 == 0 ? CacheFormat::bf16 : CacheFormat::fp8_v4;
    spec.mask = index % 4 == 1 ? MaskKind::causal : MaskKind::sparse;
    draw_the_rest(random, spec);
    spec.page_size = random.pick({2, 64});
    spec.memory_layout = MemoryLayout::packed;
    if (spec.mask == MaskKind::sparse) {
      spec.sparse_lengths = random.one_in(2);
      spec.extra = {spec.format, random.between(1, 300), random.pick({2, 16})};
    }
    check_with_wgmma(hopper(random.pick({1, 3, 8})), spec);
  }
}

TEST_CASE("the prefill wgmma kernel conforms for every width, type and mask") {
  const std::array shapes = {must(AttentionShape::expanded(2, 128, 64, 128, 0.07)),
                             must(AttentionShape::expanded(1, 192, 64, 256, 0.06)),
                             must(AttentionShape::grouped(6, 2, 128, 128, 0.09)),
                             must(AttentionShape::grouped(4, 1, 256, 256, 0.06)),
                             must(AttentionShape::grouped(2, 1, 192, 128, 0.07))};
  for (int index = 0; index < kDrawnCases * 3 / 5; ++index) {
    conformance::Random random = conformance::Random::at({91, index});
    ProblemSpec spec = bf16_problem(shapes[index % 5], {});
    spec.mask = kMasks[(index + index / 5) % 4];
    const int group = spec.shape.group_size();
    for (int id = random.between(1, 2); id > 0; --id) {
      const int rows = random.between(70, 300);
      const int queries = spec.mask == MaskKind::tree ? kMaxDraftTokens : rows / group;
      spec.sequences.push_back({queries, queries + random.pick({0, 1, 130, 450}), id});
    }
    // One tree has too few rows for this kernel unless heads share their keys.
    if (spec.mask == MaskKind::tree) spec.sequences.push_back({kMaxDraftTokens, 70, 0});
    if (index % 2 == 1) {
      spec.format = CacheFormat::f16;
      spec.query_type = DType::f16;
    }
    draw_the_rest(random, spec);
    check_with_wgmma(hopper(random.pick({1, 3, 8})), spec);
  }
  ProblemSpec sparse =
      bf16_problem(must(AttentionShape::grouped(72, 1, 128, 128, 0.09)), {{2, 99}});
  sparse.mask = MaskKind::sparse;
  sparse.sparse_width = 150;
  check_with_wgmma(hopper(), sparse);
}

TEST_CASE("a block takes many short and empty splits in a row") {
  for (ProblemSpec spec : {bf16_problem(latents(3), {}), bf16_problem(expanded_heads(1), {})}) {
    for (int id = 0; id < 13; ++id) {
      spec.sequences.push_back({id % 6 == 5 ? 0 : 6, id % 3 == 0 ? 0 : 5 * id, id});
    }
    check_with_wgmma(hopper(1), spec);
    if (!spec.shape.values_alias_keys()) continue;
    spec.format = CacheFormat::fp8_block;
    check_with_wgmma(hopper(1), spec);
  }
}

TEST_CASE("small f16 probabilities beside a dominant key are kept") {
  ProblemSpec spec{.shape = latents(2), .sequences = {{1, 3000}}, .query_type = DType::f16};
  spec.profile = InputProfile::sink_key;
  check_with_wgmma(hopper(1), spec);
}

TEST_CASE("huge logits pick the largest key, and do not overflow the probabilities") {
  for (const Types& types : std::span(kAbsorbedTypes).first(2)) {
    for (const double scale : {3.3e6, 7.7e9, 1.1e20}) {
      ProblemSpec spec = bf16_problem(latents(16), {{1, 150}});
      spec.format = types.format;
      spec.query_type = types.queries;
      const auto problem = must(conformance::Problem::create(spec));
      const AttentionShape shape = must(AttentionShape::absorbed(16, 512, 64, scale));
      const auto expected = run_as(*problem, shape, reference_backend());
      CHECK(conformance::compare(run_as(*problem, shape, hopper()), expected).output < 2e-3);
    }
  }
}

TEST_CASE("the wgmma kernels are opt-in, and leave other plans to the MMA kernel") {
  const ProblemSpec decode = bf16_problem(latents(128), {{1, 40}});
  CHECK(kernel_for(emulated(Arch::nvidia), decode) == "mma-512+64-64x32");
  const BackendPtr backend = hopper();
  CHECK(kernel_for(backend, decode) == "wgmma-512+64-64x64");
  CHECK(kernel_for(backend, bf16_problem(expanded_heads(1), {{99, 99}})) ==
        "wgmma-192/128-128x128");

  std::vector<ProblemSpec> others(3, decode);
  others[0].format = CacheFormat::q8_0;
  others[1].format = CacheFormat::fp8_fnuz;
  others[2].batch_invariant = true;
  others.push_back(bf16_problem(latents(128, 512, 32), {{1, 40}}));
  others.push_back(bf16_problem(latents(128, 256), {{1, 40}}));
  others.push_back(bf16_problem(must(AttentionShape::grouped(8, 1, 128, 128, 0.09)), {{1, 40}}));
  others.push_back(bf16_problem(must(AttentionShape::grouped(1, 1, 96, 96, 0.1)), {{99, 99}}));
  for (const ProblemSpec& spec : others) {
    INFO(spec.text());
    CHECK(kernel_for(backend, spec).starts_with("mma-"));
  }
}

TEST_CASE("a call with other query types or alignments falls back to the MMA kernel") {
  const ProblemSpec wide_gqa =
      bf16_problem(must(AttentionShape::grouped(3, 1, 256, 256, 0.06)), {{58, 900}});
  int turn = 0;
  for (const ProblemSpec& aligned :
       {bf16_problem(latents(40), {{2, 300}}),
        bf16_problem(latents(8), {{9, 300}, {0, 5, 1}, {0, 5, 2}, {0, 5, 3}, {1, 5, 4}}),
        bf16_problem(latents(24), {{1, 300}}), bf16_problem(expanded_heads(1), {{150, 600}}),
        wide_gqa}) {
    std::vector<ProblemSpec> specs(3, aligned);
    specs[0].query_type = DType::f32;
    specs[1].memory_layout = MemoryLayout::head_major;
    specs[2].row_gap = 3;
    for (ProblemSpec& spec : specs) {
      spec.mask = turn++ % 2 == 0 ? MaskKind::causal : MaskKind::ranges;
      const BackendPtr backend = hopper();
      const emulator::ScopedSettings scoped;
      INFO(spec.text());
      CHECK(kernel_for(backend, spec).starts_with("wgmma-"));
      must(check_on(backend, spec));
      CHECK_FALSE(ran_wgmma());
    }
  }
}

/// One query over one key, whose stored row the test may overwrite.
struct OneKey {
  explicit OneKey(const Types& types) {
    ProblemSpec spec = bf16_problem(latents(1, 512, 0), {{1, 1}});
    spec.format = types.format;
    spec.query_type = types.queries;
    spec.table = Table::contiguous;
    problem = must(conformance::Problem::create(spec));
    const CacheView& cache = problem->cache();
    row = cache.key.at(0, problem->prepare().batch.page_table.slot(0, 0, cache.page_size));
  }

  std::unique_ptr<conformance::Problem> problem;
  std::byte* row = nullptr;
};

TEST_CASE("the wgmma kernel dequantises every FP8 code, at any scale, and keeps NaN") {
  constexpr int kWidth = 512;
  for (const Types& types : std::span(kAbsorbedTypes).subspan(2)) {
    const OneKey key(types);
    for (int column = 0; column < kWidth; ++column) {
      const bool is_nan = (column & 0x7F) == 0x7F;
      key.row[column] = static_cast<std::byte>(is_nan ? 0 : column);
    }
    if (types.format == CacheFormat::fp8_block) {
      const float scales[] = {0x1p-13F, 1, 0x1p9F, 0.25F};
      std::memcpy(key.row + kWidth, scales, sizeof(scales));
    }
    const float fp8_scale = key.problem->cache().fp8_scale;
    const std::vector<float> found = must(key.problem->run(hopper())).output;
    for (int column = 0; column < kWidth; ++column) {
      const float value =
          detail::dequantise_value(types.format, fp8_scale, {key.row}, kWidth, column);
      // The only rounding is that of the one probability, to at least eight bits.
      CHECK(std::abs(found[column] - value) <= std::abs(value) * 0x1p-8F);
    }
    key.row[5] = std::byte{0xFF};
    CHECK(std::isnan(must(key.problem->run(hopper())).lse[0]));
  }
}

TEST_CASE("the wgmma kernels skip a page outside the cache as the MMA kernel does") {
  for (ProblemSpec spec :
       {bf16_problem(latents(4), {{1, 200}}), bf16_problem(expanded_heads(1), {{70, 200}})}) {
    spec.page_size = 24;
    const auto problem = must(conformance::Problem::create(spec));
    const conformance::Outcome intact = must(problem->run(emulated()));
    const std::span pages = problem->prepare().batch.page_table.pages();
    const_cast<std::int32_t&>(pages[1]) = -2;
    const_cast<std::int32_t&>(pages[3]) = 1 << 30;
    const conformance::Outcome expected = run_as(*problem, spec.shape, emulated());
    CHECK(conformance::compare(intact, expected).output > 0.1);
    CHECK(conformance::compare(run_as(*problem, spec.shape, hopper()), expected).output < 1e-2);
  }
}

}  // namespace
}  // namespace latentkv::testing
