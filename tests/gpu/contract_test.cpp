// What a GPU plan promises beyond its results: about the runtime, and about bad input.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "emulator/runtime.hpp"
#include "gpu/problems.hpp"
#include "latentkv/detail/cache/row_codec.hpp"

namespace latentkv::testing {
namespace {

using emulator::counts;
using emulator::ScopedSettings;

/// A planned call on the emulator, whose index arrays can be overwritten.
struct Call {
  explicit Call(const ProblemSpec& spec)
      : backend(emulated(Arch::nvidia)),
        problem(must(conformance::Problem::create(spec))),
        plan(must(Plan::create(backend, spec.shape, problem->plan_options()))),
        workspace(must(backend->allocate(plan.workspace_bytes()))),
        placed(must(problem->place(backend))) {}

  Status attend() const { return plan.attend(placed.cache, placed.args, workspace.span()); }

  conformance::Outcome outcome() const {
    must(attend());
    must(placed.mirror.fetch());
    return must(problem->outcome());
  }

  void overwrite(std::span<const std::int32_t> array, std::size_t index, std::int32_t value) const {
    const std::span target(const_cast<std::int32_t*>(array.data()) + index, 1);
    must(backend->upload(std::as_bytes(std::span(&value, 1)), std::as_writable_bytes(target)));
  }

  BackendPtr backend;
  std::unique_ptr<conformance::Problem> problem;
  Plan plan;
  Buffer workspace;
  conformance::PreparedCall placed;
};

ProblemSpec small_problem() {
  ProblemSpec spec = bf16_problem(latents(4, 32, 16), {{1, 40}, {2, 30, 1}});
  spec.page_size = 8;
  return spec;
}

bool is_untouched(const conformance::Outcome& outcome) {
  return std::all_of(outcome.output.begin(), outcome.output.end(), detail::is_nan);
}

TEST_CASE("no device, or a wrong number, is a clear error") {
  const emulator::DeviceProperties chip = emulator::small_chip(Arch::cdna);
  check_error(emulator::open_backend(Arch::cdna, chip, 1), {"device is 1", "expected 0"});
  const ScopedSettings scoped({.devices = 0});
  check_error(emulator::open_backend(Arch::cdna), {"no emulated device"});
}

TEST_CASE("a failure of any call to the runtime is reported") {
  // A deleter cannot report a failure, so `calls` leaves out those that free the last buffers.
  int calls = 0;
  const auto use_device = [&calls](int device) -> Status {
    LATENTKV_ASSIGN(
        const BackendPtr backend,
        emulator::open_backend(Arch::nvidia, emulator::small_chip(Arch::nvidia), device));
    const ProblemSpec spec = bf16_problem(latents(1, 16, 0), {{1, 1}});
    LATENTKV_ASSIGN(const auto problem, conformance::Problem::create(spec));
    LATENTKV_ASSIGN(const Plan plan, Plan::create(backend, spec.shape, problem->plan_options()));
    LATENTKV_ASSIGN(const Buffer workspace, backend->allocate(plan.workspace_bytes()));
    LATENTKV_ASSIGN(const conformance::PreparedCall call, problem->place(backend));
    LATENTKV_TRY(plan.attend(call.cache, call.args, workspace.span()));
    LATENTKV_TRY(call.mirror.fetch());
    calls = counts().runtime_calls;
    return {};
  };
  {
    const ScopedSettings scoped({.devices = 2});
    must(use_device(1));
    int current = -1;
    emulator::Runtime::current_device(&current);
    CHECK(current == 0);
  }
  REQUIRE(calls > 50);
  for (int failing = 0; failing < calls; ++failing) {
    const ScopedSettings scoped({.devices = 2, .failing_call = failing});
    check_error(use_device(1), {"an injected fault"});
    CHECK(emulator::runtime_state().context_stack.empty());
  }
  CHECK(emulated(Arch::nvidia)->allocate(std::size_t{1} << 40).status().code() ==
        StatusCode::out_of_memory);
}

TEST_CASE("a call neither allocates nor waits, and an empty one launches nothing") {
  Call call(small_problem());
  const ScopedSettings scoped;
  must(call.attend());
  CHECK(counts().launches == 3);
  CHECK(counts().allocations == 0);
  CHECK(counts().waits == 0);
  call.placed.args.batch = {};
  must(call.attend());
  CHECK(counts().launches == 3);
}

TEST_CASE("host memory, missing mask data and phases are refused before any launch") {
  ProblemSpec spec = small_problem();
  spec.mask = MaskKind::tree;
  const Call call(spec);
  const auto& [mirror, cache, args, host_args] = call.placed;
  const ScopedSettings scoped;
  std::vector<std::byte> on_host(call.workspace.size);
  check_error(call.plan.attend(cache, args, on_host), {"workspace", "host memory"});
  AttentionArgs wrong = args;
  wrong.batch.kv_lengths = host_args.batch.kv_lengths;
  check_error(call.plan.attend(cache, wrong, call.workspace.span()), {"kv_lengths", "host memory"});
  wrong = args;
  wrong.mask = {};
  check_error(call.plan.attend(cache, wrong, call.workspace.span()), {"tree", "no data"});
  check_error(call.plan.run_phase(0, 0, 1, cache, args, call.workspace.span()),
              {"run_phase", "GPU"});
  CHECK(counts().launches == 0);
}

TEST_CASE("a schedule serves later layers, and a workspace without one gives no result") {
  Call call(small_problem());
  call.placed.args.reuse_schedule = true;
  CHECK(is_untouched(call.outcome()));
  call.placed.args.reuse_schedule = false;
  const conformance::Outcome scheduled = call.outcome();

  call.problem->prepare();
  must(call.placed.mirror.refresh());
  call.placed.args.reuse_schedule = true;
  const ScopedSettings scoped;
  CHECK(call.outcome().output == scheduled.output);
  CHECK(counts().launches == 2);
}

TEST_CASE("the schedule of another plan, or of other sizes, is not followed") {
  Call call(small_problem());
  must(call.attend());
  call.problem->prepare();
  must(call.placed.mirror.refresh());
  call.placed.args.reuse_schedule = true;
  Batch& batch = call.placed.args.batch;
  const Batch whole = batch;
  batch = {whole.query_offsets.first(2), whole.kv_lengths.first(1), whole.page_table};
  CHECK(is_untouched(call.outcome()));
  batch = whole;
  for (int round = 0; round < 3; ++round) {  // Until a plan has the first one's address.
    call.plan = must(Plan::create(call.backend, call.plan.shape(), call.plan.options()));
    CHECK(is_untouched(call.outcome()));
  }
}

TEST_CASE("pages beyond 4 GiB and beyond 2^32 elements give the answer of near ones") {
  for (const CacheFormat format : {CacheFormat::bf16, CacheFormat::fp8, CacheFormat::f32}) {
    ProblemSpec spec = small_problem();
    spec.format = format;
    Call call(spec);
    const std::vector<float> expected = call.outcome().output;

    const CacheView& near = call.problem->cache();
    const std::int64_t stride = (std::int64_t{15} << 30) / near.num_pages / 16 * 16;
    const Buffer memory = must(call.backend->allocate(stride * near.num_pages));
    for (std::int64_t page = 0; page < near.num_pages; ++page) {
      const auto* const first = static_cast<const std::byte*>(near.key.data);
      must(
          call.backend->upload(std::span(first + page * near.key.page_stride, near.key.page_stride),
                               memory.span().subspan(page * stride)));
    }
    CacheView& far = call.placed.cache;
    far.key.data = memory.data.get();
    far.rope.data = memory.data.get() + near.layout.key_bytes();
    far.key.page_stride = far.rope.page_stride = stride;
    CHECK(call.outcome().output == expected);
  }
}

TEST_CASE("query offsets that decrease or exceed the plan's capacity leave the output untouched") {
  for (const auto& [index, value] : {std::pair(0, -1), {1, 4}, {2, 4}}) {
    const Call call(small_problem());
    call.overwrite(call.placed.args.batch.query_offsets, index, value);
    CHECK(is_untouched(call.outcome()));
  }
}

TEST_CASE("no length, page or slot leads outside its array, or into another sequence's result") {
  using Kind = PageTableView::Kind;
  constexpr int kMaxInt = std::numeric_limits<std::int32_t>::max();
  for (const CacheFormat format : {CacheFormat::bf16, CacheFormat::f32}) {
    for (const Kind table : {Kind::padded, Kind::compressed, Kind::contiguous}) {
      ProblemSpec spec = small_problem();
      spec.format = format;
      spec.table = table;
      spec.batch_invariant = true;
      const std::vector<float> intact = Call(spec).outcome().lse;
      for (const int value : {-kMaxInt - 1, -2, 1000, kMaxInt}) {
        const Call call(spec);
        const Batch& batch = call.placed.args.batch;
        call.overwrite(batch.kv_lengths, 0, value);
        if (table != Kind::contiguous) call.overwrite(batch.page_table.pages(), 1, value);
        if (table != Kind::padded) call.overwrite(batch.page_table.offsets(), 0, value);
        const std::vector<float> found = call.outcome().lse;
        const int heads = spec.shape.num_heads();
        CHECK(std::equal(found.begin() + heads, found.end(), intact.begin() + heads));
      }
    }
  }
  ProblemSpec sparse = small_problem();
  sparse.mask = MaskKind::sparse;
  sparse.sparse_width = 20;
  sparse.sparse_gaps = false;
  const Call call(sparse);
  call.overwrite(call.placed.args.mask.sparse_slots, 3, -1);
  const std::vector<float> skipped = call.outcome().output;
  for (const int value : {-2, static_cast<int>(call.placed.cache.num_slots()), kMaxInt}) {
    call.overwrite(call.placed.args.mask.sparse_slots, 3, value);
    CHECK(call.outcome().output == skipped);
  }
}

TEST_CASE("the MMA kernel dequantises every FP8 code as the reference does") {
  constexpr int kWidth = 256;
  for (const CacheFormat format : {CacheFormat::fp8, CacheFormat::fp8_fnuz}) {
    ProblemSpec spec = bf16_problem(latents(1, kWidth, 0), {{1, 1}});
    spec.format = format;
    spec.table = PageTableView::Kind::contiguous;
    const Call call(spec);
    const CacheView& cache = call.problem->cache();
    std::byte* const row =
        cache.key.at(0, call.placed.host_args.batch.page_table.slot(0, 0, cache.page_size));
    std::vector<int> nan_codes;
    for (int code = 0; code < kWidth; ++code) {
      row[code] = static_cast<std::byte>(code);
      if (!std::isnan(detail::dequantise_value(format, 1, {row}, kWidth, code))) continue;
      nan_codes.push_back(code);
      row[code] = {};
    }
    must(call.placed.mirror.refresh());
    const std::vector<float> found = call.outcome().output;
    for (int code = 0; code < kWidth; ++code) {
      CHECK(found[code] == detail::dequantise_value(format, cache.fp8_scale, {row}, kWidth, code));
    }
    for (const int code : nan_codes) {
      row[5] = static_cast<std::byte>(code);
      must(call.placed.mirror.refresh());
      CHECK(std::isnan(call.outcome().lse[0]));
    }
  }
}

}  // namespace
}  // namespace latentkv::testing
