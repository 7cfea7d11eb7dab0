// Attention through the C interface, checked against the same problem on the C++ reference.
#include <array>
#include <barrier>
#include <numeric>
#include <thread>

#include "c_api/harness.hpp"
#include "latentkv/attention/plan.hpp"
#include "latentkv/kernels/reference.hpp"
#include "support/allocations.hpp"

namespace latentkv::testing {
namespace {

constexpr int kHeads = 6;
constexpr int kPageSize = 4;
constexpr int kPages = 8;
constexpr int kSlots = kPages * kPageSize;
constexpr int kTokens = 4;
constexpr int kRowStride = 96;  ///< Shared by all arrays. Narrower parts use a row's start.
constexpr std::array<std::int32_t, 3> kQueryOffsets = {0, 3, 4};
constexpr std::array<std::int32_t, 2> kLengths = {10, 5};
constexpr std::array<std::int32_t, 6> kPaddedPages = {5, 0, 7, 2, 6, -9};
constexpr std::array<std::int32_t, 5> kCompressedPages = {3, 1, 4, 7, 0};
constexpr std::array<std::int32_t, 3> kPageOffsets = {0, 3, 5};
constexpr std::array<std::int32_t, 2> kFirstSlots = {17, 2};
constexpr std::array<latentkv_key_range, kTokens> kCRanges = {{{0, 2}, {3, 9}, {8, 10}, {1, 4}}};
constexpr std::array<KeyRange, kTokens> kRanges = {{{0, 2}, {3, 9}, {8, 10}, {1, 4}}};
constexpr std::array<std::uint64_t, kTokens> kTree = {0b001, 0b011, 0b101, 0b1};
constexpr std::array<std::int32_t, 8> kSparseSlots = {31, 4, -1, 9, 0, 22, 13, 14};

/// The options of one problem, as C and as C++ values.
struct ProblemOptions {
  latentkv_shape c_shape = {0, LATENTKV_SHAPE_ABSORBED, kHeads, 0, 96, 32, 0, 0.3};
  AttentionShape shape = *AttentionShape::absorbed(kHeads, 96, 32, 0.3);
  latentkv_cache_format c_format = LATENTKV_CACHE_BF16;
  CacheFormat format = CacheFormat::bf16;
  latentkv_mask_kind c_mask = LATENTKV_MASK_CAUSAL;
  MaskKind mask = MaskKind::causal;
  latentkv_paging paging = LATENTKV_PAGING_PADDED;
  PageTableView page_table = PageTableView::padded(kPaddedPages, 3);
};

struct Results {
  std::vector<float> output = std::vector<float>(std::size_t{kTokens} * kHeads * kRowStride);
  std::vector<float> lse = std::vector<float>(std::size_t{kTokens} * kHeads);
};

struct Inputs {
  std::vector<float> key = draw_values(std::size_t{kSlots} * kHeads * kRowStride, 1);
  std::vector<float> rope = draw_values(key.size(), 2);
  std::vector<float> value = draw_values(key.size(), 3);
  std::vector<float> query = draw_values(std::size_t{kTokens} * kHeads * kRowStride, 4);
  std::vector<float> query_rope = draw_values(query.size(), 5);
  std::vector<float> sinks = draw_values(kHeads, 6);
  std::array<std::int64_t, kSlots> slots{};

  Inputs() { std::iota(slots.begin(), slots.end(), 0); }
};

Results attend_in_cpp(const ProblemOptions& setup) {
  const Inputs inputs;
  const auto view = [](const std::vector<float>& values) {
    return InputView::dense(values.data(), DType::f32, kHeads, kRowStride);
  };
  const BackendPtr backend = reference_backend();
  const Plan plan = must(Plan::create(backend, setup.shape,
                                      {.cache_format = setup.format,
                                       .mask = setup.mask,
                                       .max_sequences = 2,
                                       .max_query_tokens = kTokens}));
  std::vector<std::byte> memory(plan.layout().row_bytes() * kSlots);
  const CacheView cache = must(CacheView::packed(plan.layout(), memory, kPageSize));
  must(backend->write_cache(cache, inputs.slots,
                            {view(inputs.key), view(inputs.rope), view(inputs.value)}));
  Results results;
  std::vector<std::byte> workspace(plan.workspace_bytes());
  must(plan.attend(
      cache,
      {.batch = {kQueryOffsets, kLengths, setup.page_table},
       .mask = {kRanges, kTree, kSparseSlots, 2},
       .query = view(inputs.query),
       .query_rope = view(inputs.query_rope),
       .output = OutputView::dense(results.output.data(), DType::f32, kHeads, kRowStride),
       .lse = OutputView::dense(results.lse.data(), DType::f32, kHeads, 1),
       .sinks = inputs.sinks},
      workspace));
  return results;
}

/// The problem in C, planned and with its cache written.
struct CProblem {
  Inputs inputs;
  Results results;
  Handle<latentkv_plan> plan{nullptr, latentkv_plan_destroy};
  latentkv_plan_info info = sized<latentkv_plan_info>();
  std::vector<std::byte> memory;
  std::vector<std::byte> workspace;
  latentkv_cache_view cache = sized<latentkv_cache_view>();
  latentkv_batch batch{};
  latentkv_attention_args args{};

  CProblem(const latentkv_backend* backend, const ProblemOptions& setup,
           latentkv_plan_options options = {}) {
    const latentkv_shape shape = sized(setup.c_shape);
    options = sized(options);
    options.cache_format = setup.c_format;
    options.mask = setup.c_mask;
    options.max_sequences = 2;
    options.max_query_tokens = kTokens;
    latentkv_plan* created = nullptr;
    ok(latentkv_plan_create(backend, &shape, &options, &created));
    plan.reset(created);
    ok(latentkv_plan_get_info(created, &info));
    workspace.resize(info.workspace_bytes);
    write_cache(backend, shape, setup.c_format);
    describe_call(setup.paging);
  }

  void write_cache(const latentkv_backend* backend, const latentkv_shape& shape,
                   latentkv_cache_format format) {
    auto sizes = sized<latentkv_row_sizes>();
    ok(latentkv_shape_get_row_sizes(&shape, format, &sizes));
    memory.resize(sizes.row_bytes * kSlots);
    ok(latentkv_cache_view_packed(&shape, format, kPageSize, memory.data(), memory.size(), &cache));
    const auto write =
        sized<latentkv_write_args>({.tokens = kSlots,
                                    .slots = inputs.slots.data(),
                                    .key = c_input(inputs.key, kHeads, kRowStride),
                                    .rope = c_input(inputs.rope, kHeads, kRowStride),
                                    .value = c_input(inputs.value, kHeads, kRowStride)});
    ok(latentkv_write_cache(backend, &cache, &write, nullptr));
  }

  void describe_call(latentkv_paging paging) {
    const bool is_padded = paging == LATENTKV_PAGING_PADDED;
    batch =
        sized<latentkv_batch>({.num_sequences = 2,
                               .num_tokens = kTokens,
                               .query_offsets = kQueryOffsets.data(),
                               .kv_lengths = kLengths.data(),
                               .paging = paging,
                               .row_stride = 3,
                               .pages = is_padded ? kPaddedPages.data() : kCompressedPages.data(),
                               .num_page_entries = kCompressedPages.size(),
                               .page_offsets = kPageOffsets.data(),
                               .first_slots = kFirstSlots.data()});
    args = sized<latentkv_attention_args>(
        {.batch = &batch,
         .query = c_input(inputs.query, kHeads, kRowStride),
         .query_rope = c_input(inputs.query_rope, kHeads, kRowStride),
         .output = c_output(results.output, kHeads, kRowStride),
         .lse = c_output(results.lse, kHeads, 1),
         .sinks = inputs.sinks.data(),
         .ranges = kCRanges.data(),
         .tree = kTree.data(),
         .sparse_slots = kSparseSlots.data(),
         .sparse_width = 2});
  }

  latentkv_status attend() {
    return latentkv_plan_attend(plan.get(), &cache, &args, workspace.data(), workspace.size(),
                                nullptr);
  }

  void check_against_cpp(const ProblemOptions& setup) const {
    const Results expected = attend_in_cpp(setup);
    CHECK(relative_error(results.output, expected.output) <= kExactTolerance);
    CHECK(relative_error(results.lse, expected.lse) <= kExactTolerance);
  }
};

void check_problem(const ProblemOptions& setup) {
  // The back end's handle is destroyed before the plan is used.
  CProblem problem(c_cpu_backend().get(), setup);
  ok(latentkv_plan_validate(problem.plan.get(), &problem.cache, &problem.args));
  ok(problem.attend());
  problem.check_against_cpp(setup);
}

TEST_CASE("C: every shape") {
  check_problem({});
  check_problem({.c_shape = {0, LATENTKV_SHAPE_ABSORBED, kHeads, 1, 40, 0, 40, 0.2},
                 .shape = must(AttentionShape::absorbed(kHeads, 40, 0, 0.2))});
  check_problem({.c_shape = {0, LATENTKV_SHAPE_EXPANDED, kHeads, 0, 24, 8, 16, 0.4},
                 .shape = must(AttentionShape::expanded(kHeads, 24, 8, 16, 0.4))});
  check_problem({.c_shape = {0, LATENTKV_SHAPE_GROUPED, kHeads, 2, 32, 0, 48, 0.5},
                 .shape = must(AttentionShape::grouped(kHeads, 2, 32, 48, 0.5))});
}

TEST_CASE("C: every cache format") {
  check_problem({.c_format = LATENTKV_CACHE_F32, .format = CacheFormat::f32});
  check_problem({.c_format = LATENTKV_CACHE_F16, .format = CacheFormat::f16});
  check_problem({.c_format = LATENTKV_CACHE_FP8, .format = CacheFormat::fp8});
  check_problem({.c_format = LATENTKV_CACHE_FP8_FNUZ, .format = CacheFormat::fp8_fnuz});
  check_problem({.c_format = LATENTKV_CACHE_FP8_BLOCK, .format = CacheFormat::fp8_block});
  check_problem({.c_format = LATENTKV_CACHE_Q8_0, .format = CacheFormat::q8_0});
  check_problem({.c_format = LATENTKV_CACHE_Q16, .format = CacheFormat::q16});
}

TEST_CASE("C: every mask and kind of paging") {
  check_problem({.c_mask = LATENTKV_MASK_NONE, .mask = MaskKind::none});
  check_problem({.c_mask = LATENTKV_MASK_RANGES, .mask = MaskKind::ranges});
  check_problem({.c_mask = LATENTKV_MASK_TREE, .mask = MaskKind::tree});
  check_problem({.c_mask = LATENTKV_MASK_SPARSE, .mask = MaskKind::sparse});
  check_problem({.paging = LATENTKV_PAGING_COMPRESSED,
                 .page_table = PageTableView::compressed(kCompressedPages, kPageOffsets)});
  check_problem(
      {.paging = LATENTKV_PAGING_CONTIGUOUS, .page_table = PageTableView::contiguous(kFirstSlots)});
}

TEST_CASE("C: the reference back end gives the same bits as through C++") {
  latentkv_backend* backend = nullptr;
  ok(latentkv_backend_create_reference(&backend));
  CProblem problem(backend, {});
  latentkv_backend_destroy(backend);
  ok(problem.attend());
  CHECK(problem.results.output == attend_in_cpp({}).output);
}

TEST_CASE("C: fast precision keeps its bound") {
  CProblem problem(c_cpu_backend().get(), {}, {.precision = LATENTKV_PRECISION_FAST});
  ok(problem.attend());
  CHECK(relative_error(problem.results.output, attend_in_cpp({}).output) <= 2e-3);
}

TEST_CASE("C: in batch-invariant mode a sequence has the same bits alone as in a batch") {
  const auto backend = c_cpu_backend();
  CProblem both(backend.get(), {}, {.batch_invariant = 1});
  CProblem first(backend.get(), {}, {.batch_invariant = 1});
  first.batch.num_sequences = 1;
  ok(both.attend());
  ok(first.attend());
  both.check_against_cpp({});
  const int values = kQueryOffsets[1] * kHeads * kRowStride;
  both.results.output.resize(values);
  first.results.output.resize(values);
  CHECK(first.results.output == both.results.output);
}

TEST_CASE("C: phases on the engine's own threads") {
  constexpr int kWorkers = 3;
  CProblem problem(c_cpu_backend().get(), {}, {.max_workers = kWorkers});
  CHECK(problem.info.max_workers == kWorkers);
  std::barrier barrier(kWorkers);
  std::array<int, kWorkers> failures{};
  std::vector<std::thread> threads;
  threads.reserve(kWorkers);
  for (int worker = 0; worker < kWorkers; ++worker) {
    threads.emplace_back([&, worker] {
      for (int phase = 0; phase < problem.info.num_phases; ++phase) {
        failures[worker] +=
            latentkv_plan_run_phase(problem.plan.get(), phase, worker, kWorkers, &problem.cache,
                                    &problem.args, problem.workspace.data(),
                                    problem.workspace.size()) != LATENTKV_OK;
        barrier.arrive_and_wait();
      }
    });
  }
  for (std::thread& thread : threads) {
    thread.join();
  }
  CHECK(failures == std::array<int, kWorkers>{});
  problem.check_against_cpp({});
}

TEST_CASE("C: attending allocates nothing, and may reuse its schedule") {
  CProblem problem(c_cpu_backend().get(), {});
  problem.args.reuse_schedule = 1;
  refused(problem.attend(), "schedule");
  problem.args.reuse_schedule = 0;

  const std::int64_t before = allocation_count();
  const latentkv_status first = problem.attend();
  problem.args.reuse_schedule = 1;
  const latentkv_status second = problem.attend();
  const std::int64_t allocations = allocation_count() - before;
  ok(first);
  ok(second);
  CHECK(allocations == 0);
  problem.check_against_cpp({});
}

TEST_CASE("C: a bad attention call is named, and writes nothing") {
  const auto backend = c_cpu_backend();
  const auto check = [&](const ProblemOptions& setup, std::string_view words,
                         void (*corrupt)(CProblem&)) {
    CProblem problem(backend.get(), setup);
    corrupt(problem);
    refused(latentkv_plan_validate(problem.plan.get(), &problem.cache, &problem.args), words);
    refused(problem.attend(), words);
    CHECK(problem.results.output == Results().output);
  };
  check({}, "batch is null", [](CProblem& bad) { bad.args.batch = nullptr; });
  check({}, "num_sequences", [](CProblem& bad) { bad.batch.num_sequences = -1; });
  check({}, "num_tokens is 3", [](CProblem& bad) { bad.batch.num_tokens = 3; });
  check({}, "query_offsets is null", [](CProblem& bad) { bad.batch.query_offsets = nullptr; });
  check({}, "kv_lengths is null", [](CProblem& bad) { bad.batch.kv_lengths = nullptr; });
  check({}, "pages is null", [](CProblem& bad) { bad.batch.pages = nullptr; });
  check({}, "row_stride is -3", [](CProblem& bad) { bad.batch.row_stride = -3; });
  check({}, "paging is 4", [](CProblem& bad) { bad.batch.paging = 4; });
  check({}, "query.data is null", [](CProblem& bad) { bad.args.query.data = nullptr; });
  check({}, "output: dtype is 9", [](CProblem& bad) { bad.args.output.dtype = 9; });
  check({}, "pages[2] is 7", [](CProblem& bad) { bad.cache.num_pages = 7; });
  check({}, "expected bf16", [](CProblem& bad) { bad.cache.format = LATENTKV_CACHE_F16; });
  check({.paging = LATENTKV_PAGING_COMPRESSED}, "page_offsets is null",
        [](CProblem& bad) { bad.batch.page_offsets = nullptr; });
  check({.paging = LATENTKV_PAGING_CONTIGUOUS}, "first_slots is null",
        [](CProblem& bad) { bad.batch.first_slots = nullptr; });
  check({.c_mask = LATENTKV_MASK_RANGES}, "ranges is null",
        [](CProblem& bad) { bad.args.ranges = nullptr; });
  check({.c_mask = LATENTKV_MASK_TREE}, "tree is null",
        [](CProblem& bad) { bad.args.tree = nullptr; });
  check({.c_mask = LATENTKV_MASK_SPARSE}, "sparse_slots is null",
        [](CProblem& bad) { bad.args.sparse_slots = nullptr; });

  CProblem problem(backend.get(), {});
  refused(latentkv_plan_attend(problem.plan.get(), &problem.cache, &problem.args, nullptr,
                               problem.workspace.size(), nullptr),
          "workspace is null");
  problem.workspace.pop_back();
  refused(problem.attend(), "workspace has");
}

}  // namespace
}  // namespace latentkv::testing
