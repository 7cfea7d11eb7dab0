// Bugs that other MLA kernels and caches have shipped, each on the smallest input that shows it.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "attention/one_hot_problem.hpp"
#include "conformance/suite.hpp"

namespace latentkv::testing {
namespace {

void check_runs(const Result<AttentionShape>& shape) {
  for (const Precision precision : {Precision::exact, Precision::fast}) {
    must(conformance::check_attention(
        {.shape = must(shape), .sequences = {{1, 130}}, .precision = precision}, cpu_backends()));
  }
}

/// Attends with a zero query to the first `length` tokens of a page, which averages their values.
std::vector<float> mean_of_page(const BackendPtr& backend, const AttentionShape& shape,
                                const CacheView& cache, std::int32_t page, std::int32_t length) {
  const Plan plan = must(Plan::create(backend, shape, {.cache_format = cache.layout.format()}));
  std::vector<std::byte> workspace(plan.workspace_bytes());
  const std::vector<float> query(shape.key_dim());
  std::vector<float> output(shape.value_dim());
  const std::array<std::int32_t, 2> offsets = {0, 1};
  must(plan.attend(cache,
                   {.batch = {offsets, {&length, 1}, PageTableView::padded({&page, 1}, 1)},
                    .query = {query.data()},
                    .query_rope = {query.data()},
                    .output = {output.data()}},
                   workspace));
  return output;
}

/// Address space that faults when touched, except where it has been committed.
class Reservation {
 public:
  explicit Reservation(std::size_t bytes)
      : memory_(static_cast<std::byte*>(mmap(nullptr, bytes, PROT_NONE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
                bytes) {
    REQUIRE(memory_.data() != MAP_FAILED);
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() { munmap(memory_.data(), memory_.size()); }

  std::span<std::byte> memory() const { return memory_; }

  void commit(std::int64_t offset, std::int64_t bytes) const {
    constexpr std::int64_t kMaxOsPageBytes = 65536;
    const std::int64_t start = offset / kMaxOsPageBytes * kMaxOsPageBytes;
    REQUIRE(mprotect(memory_.data() + start, offset + bytes - start, PROT_READ | PROT_WRITE) == 0);
  }

 private:
  std::span<std::byte> memory_;
};

/// Writes two rows to one page of a 9 GiB pool and attends to them. Touching any other page faults.
void check_page_of_huge_pool(std::int32_t page) {
  constexpr int kPageSize = 64;
  const AttentionShape shape = must(AttentionShape::absorbed(1, 512, 64, 1));
  const RowLayout layout = must(RowLayout::create(shape, CacheFormat::bf16));
  for (const BackendPtr& backend : all_backends()) {
    const Reservation pool(std::size_t{9} << 30);
    const CacheView cache = must(CacheView::packed(layout, pool.memory(), kPageSize));
    pool.commit(page * cache.key.page_stride, cache.key.page_stride);
    std::vector<float> rows(1024, 1.0F);
    std::fill_n(rows.begin(), 512, 4.0F);
    const InputView view{rows.data(), DType::f32, 512};
    const std::int64_t slot = std::int64_t{page} * kPageSize;
    must(backend->write_cache(cache, std::array{slot, slot + 1}, {view, view}));
    CHECK(std::ranges::equal(mean_of_page(backend, shape, cache, page, 2), std::vector(512, 2.5F)));
  }
}

TEST_CASE("pitfall: 8, 12, 20 and 96 heads run") {
  for (const int heads : {8, 12, 20, 96}) {
    check_runs(AttentionShape::absorbed(heads, 512, 64, 0.07));
  }
}

TEST_CASE("pitfall: rank 512 with rope 0 runs, and so does qk 256 with v 256") {
  check_runs(AttentionShape::absorbed(16, 512, 0, 0.0625));
  check_runs(AttentionShape::expanded(4, 192, 64, 256, 0.0625));
  check_runs(AttentionShape::expanded(4, 256, 0, 256, 0.0625));
}

TEST_CASE("pitfall: an FP8 latent has one scale, as key and as value") {
  for (const BackendPtr& backend : all_backends()) {
    OneHotProblem problem({0, 1}, {2});
    std::array<std::uint8_t, 32> codes{};
    codes[0] = codes[17] = 0x38;  // 1.0
    problem.options.cache_format = CacheFormat::fp8;
    problem.cache = must(CacheView::packed(must(RowLayout::create(problem.shape, CacheFormat::fp8)),
                                           std::as_writable_bytes(std::span(codes)), 2));
    problem.cache.fp8_scale = 2;
    problem.cache.fp8_value_scale = 100;
    problem.queries[0] = std::log(3.0F) / 2;  // Odds of 3 to 1, if the key is scaled by 2.
    must(problem.attend(backend));
    CHECK(near(problem.output[0], 0.75 * 2));
    CHECK(near(problem.output[1], 0.25 * 2));
  }
}

TEST_CASE("pitfall: dequantising a 656-byte row uses the stored scale unchanged") {
  const AttentionShape shape = must(AttentionShape::absorbed(1, 512, 64, 1));
  std::array<std::byte, 656> row{};
  std::fill_n(row.begin(), 512, std::byte{0x40});  // 2.0
  const std::array scales = {0.3F, 1e-6F, 7.0F, 0.5F};
  std::memcpy(&row[512], scales.data(), sizeof(scales));
  const CacheView cache =
      must(CacheView::packed(must(RowLayout::create(shape, CacheFormat::fp8_block)), row, 1));
  for (const BackendPtr& backend : all_backends()) {
    const std::vector<float> output = mean_of_page(backend, shape, cache, 0, 1);
    CHECK(std::array{output[0], output[128], output[383], output[511]} ==
          std::array{0.6F, 2e-6F, 14.0F, 1.0F});
  }
}

TEST_CASE("pitfall: a large, nearly empty pool is read only where tokens live") {
  check_page_of_huge_pool(0);
}

TEST_CASE("pitfall: a row beyond 4 GiB and beyond 2^32 elements gives the answer of row 0") {
  check_page_of_huge_pool(60'000);
  check_page_of_huge_pool(130'000);
}

TEST_CASE("pitfall: NaN in the spare slots of the last page has no effect") {
  OneHotProblem problem({0, 1}, {13});
  std::fill(problem.latents.begin() + std::ptrdiff_t{13} * OneHotProblem::kSlots,
            problem.latents.end(), detail::kNan);
  const std::array<std::int32_t, 4> pages = {0, 1, 2, 3};
  problem.args.batch.page_table = PageTableView::padded(pages, 4);
  problem.check_attends_to({"0123456789abc"});
}

TEST_CASE("pitfall: an empty sequence overwrites its NaN with zeros and -infinity") {
  OneHotProblem({0, 1, 2}, {1, 0}).check_attends_to({"0", ""});
}

TEST_CASE("pitfall: merging two empty states gives zeros and -infinity") {
  for (const BackendPtr& backend : all_backends()) {
    const float garbage = detail::kNan;
    // FlashMLA marks an empty row with +infinity.
    const std::array empty = {-detail::kInfinity, detail::kInfinity};
    for (const float& other : empty) {
      const std::array<AttentionState, 2> states = {
          {{{&garbage}, {&empty[0]}}, {{&garbage}, {&other}}}};
      float output = detail::kNan;
      float lse = detail::kNan;
      const float sink = 1;
      must(backend->merge_states({states, {&output}, {&lse}, {&sink, 1}, 1, 1, 1}));
      CHECK(output == 0);
      CHECK(lse == -detail::kInfinity);
    }
  }
}

TEST_CASE("pitfall: two shards with unequal log-sum-exps merge to unsharded attention") {
  for (const BackendPtr& backend : all_backends()) {
    OneHotProblem first({0, 1}, {1});
    OneHotProblem second({0, 1}, {2});
    second.first_slots = {1};
    for (OneHotProblem* shard : {&first, &second}) {
      shard->queries[0] = std::log(6.0F);  // The three keys' odds are 6 : 1 : 1.
      must(shard->attend(backend));
    }
    const std::array<AttentionState, 2> states = {
        {{first.args.output, first.args.lse}, {second.args.output, second.args.lse}}};
    must(backend->merge_states({states,
                                first.args.output,
                                first.args.lse,
                                {},
                                1,
                                OneHotProblem::kHeads,
                                OneHotProblem::kSlots}));
    CHECK(near(first.output[0], 0.75));
    CHECK(near(first.output[2], 0.125));
    CHECK(near(first.lse[0], std::log(8.0)));
  }
}

TEST_CASE("pitfall: with 2 causal queries over 2 keys, query 0 attends to key 0 only") {
  OneHotProblem({0, 2}, {2}).check_attends_to({"0", "01"});
}

TEST_CASE("pitfall: the page table of 256 sequences of 3 queries is indexed by sequence") {
  std::vector<std::int32_t> offsets = {0};
  std::vector<std::int32_t> pages;
  std::vector<std::string> expected;
  for (int sequence = 0; sequence < 256; ++sequence) {
    offsets.push_back(offsets.back() + 3);
    pages.push_back(sequence % 4);
    const std::string page = std::array{"012", "456", "89a", "cde"}[sequence % 4];
    expected.insert(expected.end(), {page.substr(0, 1), page.substr(0, 2), page});
  }
  OneHotProblem problem(offsets, std::vector<std::int32_t>(256, 3));
  problem.args.batch.page_table = PageTableView::padded(pages, 1);
  problem.check_attends_to(expected);
}

TEST_CASE("pitfall: page size 1 works") {
  OneHotProblem problem({0, 2}, {3}, MaskKind::causal, 1);
  const std::array<std::int32_t, 3> pages = {9, 2, 14};
  problem.args.batch.page_table = PageTableView::padded(pages, 3);
  problem.check_attends_to({"29", "29e"});
}

}  // namespace
}  // namespace latentkv::testing
