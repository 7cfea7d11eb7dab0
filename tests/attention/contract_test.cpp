#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <functional>

#include "attention/one_hot_problem.hpp"
#include "conformance/suite.hpp"

namespace latentkv::testing {
namespace {

using Indices = std::vector<std::int32_t>;

TEST_CASE("the causal mask aligns to the end, and without a mask every key is visible") {
  OneHotProblem({0, 2, 2, 5}, {5, 9, 2}).check_attends_to({"0123", "01234", "", "0", "01"});
  OneHotProblem({0, 2}, {3}, MaskKind::none).check_attends_to({"012", "012"});
}

TEST_CASE("ranges are clipped to the sequence, and pages outside them need not exist") {
  OneHotProblem problem({0, 4}, {11}, MaskKind::ranges);
  const std::array<KeyRange, 4> ranges = {{{5, 8}, {9, 1000}, {2, 2}, {7, 3}}};
  const Indices pages = {-1, 1, 2};
  problem.args.mask.ranges = ranges;
  problem.args.batch.page_table = PageTableView::padded(pages, 3);
  problem.check_attends_to({"567", "9a", "", ""});
}

TEST_CASE("a draft token attends to the prefix and to the drafts in its tree mask") {
  OneHotProblem problem({0, 4}, {6}, MaskKind::tree);
  const std::array<std::uint64_t, 4> tree = {0b0001, 0b0011, 0b0101, 0b1011};
  problem.args.mask.tree = tree;
  problem.check_attends_to({"012", "0123", "0124", "01235"});
}

TEST_CASE("sparse slots skip -1 and need neither lengths nor pages") {
  OneHotProblem problem({0, 3}, {}, MaskKind::sparse);
  const Indices slots = {15, -1, 3, -1, -1, -1, 0, 1, 10};
  problem.args.mask = {.sparse_slots = slots, .sparse_width = 3};
  problem.args.batch.page_table = {};
  problem.check_attends_to({"3f", "", "01a"});
}

TEST_CASE("a sink enters the softmax denominator but not the log-sum-exp, in attend and merge") {
  const std::vector<float> sinks(OneHotProblem::kHeads, std::log(2.0F));
  for (const BackendPtr& backend : all_backends()) {
    OneHotProblem direct({0, 1}, {3});
    direct.args.sinks = sinks;
    must(direct.attend(backend));
    OneHotProblem merged({0, 1}, {3});
    must(merged.attend(backend));
    const AttentionState state{merged.args.output, merged.args.lse};
    must(backend->merge_states({{&state, 1},
                                merged.args.output,
                                merged.args.lse,
                                sinks,
                                1,
                                OneHotProblem::kHeads,
                                OneHotProblem::kSlots}));
    for (const OneHotProblem* problem : {&direct, &merged}) {
      CHECK(near(problem->output[0], 0.2));
      CHECK(near(problem->lse[0], std::log(3.0)));
    }
  }
}

TEST_CASE("fast precision handles zero rows and rows of extreme magnitude") {
  for (const BackendPtr& backend : cpu_backends()) {
    for (const float size : {1e-25F, 1e25F}) {
      OneHotProblem problem({0, 1}, {2});
      problem.options.precision = Precision::fast;
      problem.latents[0] = size;
      problem.latents[OneHotProblem::kSlots + 1] = 0;
      problem.queries[0] = std::log(3.0F) / size;
      must(problem.attend(backend));
      CHECK(std::abs(problem.output[0] / size - 0.75F) < 1e-4F);
    }
  }
}

/// Attends only to token 1 of page 2. Returns column 1 of each head's output, and sets `logit` to
/// the rounded logit of head 1.
std::vector<float> read_in_place(const AttentionShape& shape, const CacheView& cache,
                                 float& logit) {
  const Plan plan = must(Plan::create(
      must(cpu_backend()), shape, {.cache_format = CacheFormat::f32, .mask = MaskKind::ranges}));
  std::vector<std::byte> workspace(plan.workspace_bytes());
  const std::array<float, 4> last_column = {0, 0, 0, 1};
  std::array<float, 8> output{};
  std::array<float, 2> lse{};
  const Indices offsets = {0, 1};
  const Indices two = {2};
  const KeyRange second{1, 2};
  // The query picks the last column of the rope part, or of the key where there is none.
  const std::array<float, 4> zeros{};
  must(plan.attend(cache,
                   {.batch = {offsets, two, PageTableView::compressed(two, offsets)},
                    .mask = {.ranges = {&second, 1}},
                    .query = {shape.rope_dim() > 0 ? zeros.data() : last_column.data()},
                    .query_rope = {&last_column[2]},
                    .output = OutputView::dense(output.data(), DType::f32, 2, 4),
                    .lse = OutputView::dense(lse.data(), DType::f32, 2, 1)},
                   workspace));
  logit = std::round(lse[1]);
  return {output[1], output[5]};
}

TEST_CASE("other libraries' caches are read in place") {
  // Each float holds its own index. There are 3 pages of 2 tokens.
  std::vector<float> memory(96);
  std::generate(memory.begin(), memory.end(), [index = 0.0F]() mutable { return index++; });
  const auto floats = [&](std::size_t first, std::size_t count) {
    return std::as_writable_bytes(std::span(memory).subspan(first, count));
  };
  const AttentionShape mla = must(AttentionShape::absorbed(2, 4, 2, 1));
  const AttentionShape mha = must(AttentionShape::grouped(2, 2, 4, 4, 1));
  const RowLayout latent_rows = must(RowLayout::create(mla, CacheFormat::f32));
  const RowLayout head_rows = must(RowLayout::create(mha, CacheFormat::f32));
  float logit = 0;

  SECTION("FlashMLA and vLLM MLA: [pages, page, latent + rope]") {
    const CacheView cache = must(CacheView::packed(latent_rows, floats(0, 36), 2));
    CHECK(read_in_place(mla, cache, logit) == std::vector<float>{31, 31});
    CHECK(logit == 35);
  }
  SECTION("FlashInfer MLA: ckv [pages, page, latent] and kpe [pages, page, rope]") {
    const CacheView cache =
        must(CacheView::planar(latent_rows, floats(0, 24), floats(50, 12), {}, 2));
    CHECK(read_in_place(mla, cache, logit) == std::vector<float>{21, 21});
    CHECK(logit == 61);
  }
  SECTION("vLLM: [2, pages, page, heads, width]") {
    const CacheView cache =
        must(CacheView::planar(head_rows, floats(0, 48), {}, floats(48, 48), 2));
    CHECK(read_in_place(mha, cache, logit) == std::vector<float>{89, 93});
    CHECK(logit == 47);
  }
  SECTION("FlashInfer HND: [pages, 2, heads, page, width]") {
    const CacheView cache{.layout = head_rows,
                          .num_pages = 3,
                          .page_size = 2,
                          .key = {&memory[0], 128, 16, 32},
                          .value = {&memory[16], 128, 16, 32}};
    CHECK(read_in_place(mha, cache, logit) == std::vector<float>{85, 93});
    CHECK(logit == 79);
  }
}

/// Corrupts a valid call. `validate` and `attend` must both refuse it and write nothing.
void check_refused(const std::function<void(OneHotProblem&)>& corrupt,
                   std::initializer_list<std::string_view> words) {
  OneHotProblem problem({0, 1, 3}, {2, 7});
  const Indices pages = {0, -1, 1, 2};
  problem.args.batch.page_table = PageTableView::padded(pages, 2);
  const BackendPtr backend = must(cpu_backend());
  must(must(Plan::create(backend, problem.shape, problem.options))
           .validate(problem.cache, problem.args));
  corrupt(problem);
  const Plan plan = must(Plan::create(backend, problem.shape, problem.options));
  check_error(plan.validate(problem.cache, problem.args), words);
  check_error(problem.attend(backend), words);
  CHECK(std::ranges::all_of(problem.output, [](float value) { return std::isnan(value); }));
}

TEST_CASE("validation names a bad length, offset or page") {
  const Indices pages = {0, 3, 4};
  const Indices offsets = {0, 1, 3};
  const Indices beyond = {0, 1, 4};
  const Indices starts = {0, 10};
  const auto table = [](PageTableView view) {
    return [view](OneHotProblem& problem) { problem.args.batch.page_table = view; };
  };
  check_refused([](OneHotProblem& problem) { problem.lengths[1] = -1; }, {"kv_lengths[1] is -1"});
  check_refused([](OneHotProblem& problem) { problem.lengths[1] = 101; },
                {"kv_lengths[1] is 101", "100"});
  check_refused([](OneHotProblem& problem) { problem.lengths[1] = 9; },
                {"sequence 1", "2 pages", "expected 3"});
  check_refused([](OneHotProblem& problem) { problem.lengths[0] = 5; },
                {"sequence 0", "pages[1] is -1"});
  check_refused([](OneHotProblem& problem) { problem.offsets[2] = 0; }, {"query_offsets[2] is 0"});
  check_refused([](OneHotProblem& problem) { problem.args.batch.kv_lengths = {}; },
                {"kv_lengths has 0"});
  check_refused([](OneHotProblem& problem) { problem.options.max_sequences = 1; },
                {"max_sequences", "is 2"});
  check_refused([](OneHotProblem& problem) { problem.options.max_query_tokens = 2; },
                {"max_query_tokens", "is 3"});
  check_refused(table(PageTableView::padded(pages, 2)), {"pages has 3", "4"});
  check_refused(table(PageTableView::compressed(pages, offsets)), {"pages[2] is 4", "0 to 3"});
  check_refused(table(PageTableView::compressed(pages, beyond)), {"offsets[2] is 4"});
  check_refused(table(PageTableView::contiguous(starts)), {"first_slots[1] is 10", "0 to 9"});
}

TEST_CASE("validation names a bad view, cache or mask") {
  const std::array<float, 2> sinks{};
  const Indices slots = {0, 16, 1};
  const std::array<std::uint64_t, 3> tree{};
  check_refused([](OneHotProblem& problem) { problem.args.query.data = nullptr; },
                {"query.data is null"});
  check_refused([](OneHotProblem& problem) { problem.args.query.dtype = DType::fp8_e4m3; },
                {"query.dtype"});
  check_refused([](OneHotProblem& problem) { problem.args.output.head_stride = 15; },
                {"output.head_stride is 15"});
  check_refused([](OneHotProblem& problem) { problem.args.output.token_stride = 95; },
                {"output.token_stride is 95", "96"});
  check_refused([](OneHotProblem& problem) { problem.args.lse.dtype = DType::f16; },
                {"lse.dtype is f16"});
  check_refused([&](OneHotProblem& problem) { problem.args.sinks = sinks; }, {"sinks has 2", "6"});
  check_refused([](OneHotProblem& problem) { problem.options.cache_format = CacheFormat::f16; },
                {"cache.layout is f32", "f16"});
  check_refused([](OneHotProblem& problem) { problem.cache.page_size = 0; }, {"page_size is 0"});
  check_refused([](OneHotProblem& problem) { problem.cache.key.token_stride = 16; },
                {"cache.key.token_stride is 16", "64"});
  check_refused([](OneHotProblem& problem) { problem.cache.fp8_scale = 0; }, {"fp8_scale is 0"});
  check_refused([](OneHotProblem& problem) { problem.options.mask = MaskKind::ranges; },
                {"mask.ranges has 0"});
  check_refused(
      [&](OneHotProblem& problem) {
        problem.options.mask = MaskKind::sparse;
        problem.args.mask = {.sparse_slots = slots, .sparse_width = 1};
      },
      {"sparse_slots[1] is 16"});
  check_refused(
      [&](OneHotProblem& problem) {
        problem.options.mask = MaskKind::tree;
        problem.args.mask.tree = tree;
        problem.lengths[1] = 1;
      },
      {"sequence 1", "2 draft tokens"});
}

TEST_CASE("validation refuses a cache whose heads and tokens overlap") {
  const AttentionShape shape = must(AttentionShape::grouped(2, 2, 4, 4, 1));
  const Plan plan =
      must(Plan::create(reference_backend(), shape, {.cache_format = CacheFormat::f32}));
  std::vector<std::byte> memory(256);
  CacheView cache = must(CacheView::packed(plan.layout(), memory, 2));
  must(plan.validate(cache, {}));
  cache.key.token_stride = cache.key.head_stride;
  check_error(plan.validate(cache, {}), {"cache.key.token_stride is 16", "32"});
}

TEST_CASE("shapes, plans and back ends name a bad option") {
  check_error(AttentionShape::absorbed(16, 0, 64, 1), {"kv_lora_rank is 0"});
  check_error(AttentionShape::absorbed(16, 512, 64, 0), {"softmax_scale is 0"});
  check_error(AttentionShape::grouped(10, 10, 0, 0, 1), {"head_dim is 0"});
  check_error(AttentionShape::grouped(10, 4, 64, 64, 1), {"num_kv_heads is 4", "10"});
  const OneHotProblem problem({0, 1}, {1});
  check_error(Plan::create(nullptr, problem.shape, {}), {"backend"});
  check_error(Plan::create(reference_backend(), problem.shape, {.max_sequences = 0}),
              {"max_sequences"});
  check_error(Plan::create(reference_backend(), problem.shape, {.precision = Precision{2}}),
              {"precision is 2"});
  check_error(must(Plan::create(must(cpu_backend()), problem.shape, problem.options))
                  .attend(problem.cache, problem.args, {}),
              {"workspace has 0 bytes"});
  check_error(cpu_backend({.instruction_set = "mmx"}), {"mmx", "portable"});
}

TEST_CASE("the environment can force an instruction set") {
  const char* const earlier = std::getenv("LATENTKV_CPU_ISA");
  const std::string restored = earlier == nullptr ? "" : earlier;
  setenv("LATENTKV_CPU_ISA", "portable", 1);
  CHECK(must(cpu_backend())->name() == "cpu-portable");
  setenv("LATENTKV_CPU_ISA", "sparc", 1);
  check_error(cpu_backend(), {"LATENTKV_CPU_ISA", "sparc"});
  setenv("LATENTKV_CPU_ISA", restored.c_str(), 1);
}

TEST_CASE("a schedule can be reused by later layers, but not with other lengths") {
  const auto problem =
      must(conformance::Problem::create({.shape = must(AttentionShape::absorbed(16, 64, 16, 0.1)),
                                         .sequences = {{1, 3000}, {2, 10}}}));
  const Plan plan =
      must(Plan::create(must(cpu_backend()), problem->spec().shape, problem->plan_options()));
  std::vector<std::byte> workspace(plan.workspace_bytes());
  AttentionArgs args = problem->prepare();
  check_error(plan.run_phase(1, 0, 1, problem->cache(), args, workspace), {"phase 0"});
  must(plan.attend(problem->cache(), args, workspace));
  const conformance::Outcome first = must(problem->outcome());

  args = problem->prepare();
  args.reuse_schedule = true;
  AttentionArgs refused = args;
  refused.output.data = nullptr;
  check_error(plan.attend(problem->cache(), refused, workspace), {"output.data"});
  const KeyRange unused{1, 2};
  args.mask.ranges = {&unused, 1};
  must(plan.attend(problem->cache(), args, workspace));
  CHECK(conformance::compare(must(problem->outcome()), first).output == 0);
  const Indices shorter = {2000, 10};
  args.batch.kv_lengths = shorter;
  check_error(plan.attend(problem->cache(), args, workspace), {"reuse_schedule"});
}

TEST_CASE("the workspace stays bounded as the context grows") {
  const AttentionShape shape = must(AttentionShape::absorbed(128, 512, 64, 0.1));
  const auto bytes = [&](int max_kv_length, bool invariant) {
    const PlanOptions options{
        .batch_invariant = invariant, .max_kv_length = max_kv_length, .max_workers = 2};
    return must(Plan::create(must(cpu_backend()), shape, options)).workspace_bytes();
  };
  CHECK(bytes(1 << 30, false) == bytes(16'000, false));
  CHECK(bytes(160'000, true) < 2 * bytes(16'000, true));
  CHECK(bytes(1 << 30, true) < 32U << 20);
}

TEST_CASE("a second cache that the plan does not expect is refused by name") {
  conformance::ProblemSpec spec{.shape = must(AttentionShape::absorbed(4, 128, 0, 0.1)),
                                .sequences = {{2, 50, 0}},
                                .mask = MaskKind::sparse,
                                .sparse_width = 8};
  spec.extra = {CacheFormat::fp8_v4, 6, 2};
  const std::unique_ptr<conformance::Problem> problem = must(conformance::Problem::create(spec));
  const auto validate = [&](const PlanOptions& options, const AttentionArgs& args) {
    return must(Plan::create(reference_backend(), spec.shape, options))
        .validate(problem->cache(), args);
  };
  AttentionArgs args = problem->prepare();
  PlanOptions options = problem->plan_options();
  must(validate(options, args));
  options.extra_cache_format = CacheFormat::bf16;
  check_error(validate(options, args), {"extra", "fp8_v4"});
  options.extra_cache_format.reset();
  check_error(validate(options, args), {"extra_cache_format"});
  const std::vector<std::int32_t> beyond(12, 1 << 20);
  args.extra.value().slots = beyond;
  check_error(validate(problem->plan_options(), args), {"extra.slots[0]"});
}

}  // namespace
}  // namespace latentkv::testing
