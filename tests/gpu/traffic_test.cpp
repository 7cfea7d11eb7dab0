// What the emulator counts of the MMA kernel's use of memory.
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <vector>

#include "conformance/random.hpp"
#include "gpu/on_device.hpp"
#include "gpu/problems.hpp"

namespace latentkv::testing {
namespace {

using emulator::counts;
using emulator::ScopedSettings;

#ifndef LATENTKV_SANITIZED  // It would take minutes, and count the same.

constexpr int kPageSize = 64;

/// Runs one decode step over shuffled pages, and returns its traffic over the minimum: the
/// cache, the queries and the output once each. No address depends on a value, so all are zero.
double traffic_ratio(const BackendPtr& backend, int heads, int batch, int length) {
  const AttentionShape shape = latents(heads);
  const Plan plan =
      must(Plan::create(backend, shape, {.max_sequences = batch, .max_query_tokens = batch}));
  std::vector<std::int32_t> offsets(batch + 1);
  std::iota(offsets.begin(), offsets.end(), 0);
  std::vector<std::int32_t> pages(std::int64_t{batch} * length / kPageSize);
  std::iota(pages.begin(), pages.end(), 0);
  conformance::Random(0).shuffle(pages);

  const std::int64_t rows = std::int64_t{batch} * heads;
  const int query_width = shape.key_dim() + shape.rope_dim();
  const Buffer cache = must(backend->allocate(plan.layout().row_bytes() * batch * length));
  const Buffer queries = must(backend->allocate(rows * query_width * 2));
  const Buffer output = must(backend->allocate(rows * shape.value_dim() * 2));
  const Buffer workspace = must(backend->allocate(plan.workspace_bytes()));
  const OnDevice query_offsets(backend, offsets);
  const OnDevice lengths(backend, std::vector(batch, length));
  const OnDevice page_table(backend, pages);
  const InputView query = InputView::dense(queries.data.get(), DType::bf16, heads, query_width);
  const AttentionArgs args{
      .batch = {query_offsets.span(), lengths.span(),
                PageTableView::padded(page_table.span(), length / kPageSize)},
      .query = query,
      .query_rope = query.from(0, 0, shape.key_dim()),
      .output = OutputView::dense(output.data.get(), DType::bf16, heads, shape.value_dim())};
  must(plan.attend(must(CacheView::packed(plan.layout(), cache.span(), kPageSize)), args,
                   workspace.span()));
  return static_cast<double>(counts().global_bytes) /
         static_cast<double>(cache.size + queries.size + output.size);
}

TEST_CASE("16 heads, batch 64 and 4096 tokens: near the minimum traffic, and no bank conflict") {
  const ScopedSettings scoped({.counts_accesses = true});
  const BackendPtr h100 = must(emulator::open_backend(Arch::nvidia, {"sm_90", 132, 227 << 10}));
  const double ratio = traffic_ratio(h100, 16, 64, 4096);
  std::printf("traffic %.4f times the minimum; %.0f bank conflicts in %.0f shared instructions\n",
              ratio, static_cast<double>(counts().bank_conflicts),
              static_cast<double>(counts().shared_instructions));
  CHECK(ratio >= 1);
  CHECK(ratio <= 1.1);
  CHECK(counts().shared_instructions > 0);
  CHECK(counts().bank_conflicts == 0);
}

#endif

TEST_CASE("the other NVIDIA tilings, and FP8 rows, have no bank conflict either") {
  ProblemSpec fp8 = bf16_problem(latents(64), {{1, 100}});
  fp8.format = CacheFormat::fp8_block;
  for (const ProblemSpec& spec :
       {bf16_problem(latents(32), {{1, 100}}), bf16_problem(latents(64), {{1, 100}}),
        bf16_problem(latents(32, 256), {{1, 100}}),
        bf16_problem(must(AttentionShape::grouped(4, 1, 128, 128, 0.09)), {{1, 100}}),
        bf16_problem(must(AttentionShape::grouped(4, 1, 256, 256, 0.06)), {{1, 100}}),
        bf16_problem(must(AttentionShape::expanded(1, 128, 64, 128, 0.07)), {{128, 128}}), fp8}) {
    const ScopedSettings scoped({.counts_accesses = true});
    must(check_on(emulated(Arch::nvidia), spec));
    INFO(spec.text());
    CHECK(counts().matrix_instructions > 0);
    CHECK(counts().bank_conflicts == 0);
  }
}

}  // namespace
}  // namespace latentkv::testing
