// The kernels of the operations around attention, under the emulator.
#include <algorithm>
#include <limits>
#include <numbers>
#include <numeric>

#include "conformance/random.hpp"
#include "conformance/suite.hpp"
#include "latentkv/attention/paged_cache.hpp"
#include "latentkv/detail/config/rope_angles.hpp"
#include "latentkv/kernels/reference.hpp"
#include "on_device.hpp"

namespace latentkv::testing {
namespace {

using Floats = std::vector<float>;
using Slots = std::vector<std::int64_t>;

RowLayout latent_layout(int rank, int rope, CacheFormat format = CacheFormat::f32) {
  return must(RowLayout::create(must(AttentionShape::absorbed(1, rank, rope, 1)), format));
}

Floats counting(std::size_t count) {
  Floats values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

OutputView rows_of(const OnDevice<float>& array, int width) {
  return OutputView::dense(array.data(), DType::f32, 1, width);
}

TEST_CASE("the operations agree with the reference under each lane layout") {
  constexpr int kCasesEach = 40;
  std::uint64_t seed = 0;
  for (const Arch arch : emulator::kArchs) {
    const emulator::ScopedSettings scoped;
    const BackendPtr backend = emulated(arch);
    for (int index = 0; index < kCasesEach; ++index) {
      must(conformance::check_operations(seed++, backend));
    }
    CHECK(emulator::counts().matrix_instructions > 0);
  }
}

TEST_CASE("reducing a RoPE angle for CUDA keeps its cosine and sine") {
  for (const double angle : {0.0, 1e-9, 3.0, -7.5, 163839.25, 2147483647.0, 1e13}) {
    const double reduced = detail::reduced_angle_over_pi(angle) * std::numbers::pi;
    CHECK(std::abs(reduced) < 3.15);
    CHECK(std::abs(std::cos(reduced) - std::cos(angle)) < 1e-15);
    CHECK(std::abs(std::sin(reduced) - std::sin(angle)) < 1e-15);
  }
}

TEST_CASE("a block that takes many tiles of a matmul keeps them apart") {
  // Row r of the weights is all r, and there are five times as many tiles as blocks.
  constexpr int kRows = 10240;
  constexpr int kCols = 4;
  Floats matrix;
  for (const float row : counting(kRows)) {
    matrix.insert(matrix.end(), kCols, row);
  }
  const BackendPtr backend = emulated();
  const OnDevice<float> weights(backend, matrix);
  const OnDevice<float> input(backend, Floats(kCols, 1.0F / kCols));
  const OnDevice<float> output(backend, Floats(kRows));
  must(backend->multiply({WeightView::dense(weights.data(), DType::f32, kRows, kCols),
                          rows_of(input, kCols), rows_of(output, kRows), 1}));
  const bool is_right = output.get() == counting(kRows);
  CHECK(is_right);
}

TEST_CASE("an indexer's scores on matrix cores select what the reference selects") {
  constexpr int kHeads = 70;
  constexpr int kWidth = 40;
  constexpr int kKeys = 70;
  constexpr int kTop = 20;
  const auto select_on = [&](const BackendPtr& backend, DType type) {
    // Small integers are exact in every type, and so are their sums.
    conformance::Random random(3);
    const auto draw = [&](int count) {
      Floats values(count);
      std::generate(values.begin(), values.end(),
                    [&] { return static_cast<float>(random.between(-4, 4)); });
      return OnDevice(backend, values);
    };
    const OnDevice keys = draw(kKeys * kWidth);
    const OnDevice queries = draw(kHeads * kWidth);
    const OnDevice head_weights = draw(kHeads);
    const OnDevice<std::int32_t> indices(backend, {0, 1, kKeys});
    const OnDevice selection(backend, std::vector<std::int32_t>(kTop));
    const auto shape = detail::TopKShape::of(
        {.num_heads = kHeads, .head_dim = kWidth, .top_k = kTop}, {.max_kv_length = kKeys});
    const auto& own = static_cast<const detail::LayerBackend&>(*backend);
    const Buffer workspace = must(backend->allocate(own.top_k_workspace_bytes(shape)));
    must(own.indexer_top_k(
        {.shape = shape,
         .keys = must(CacheView::packed(latent_layout(kWidth, 0), keys.bytes(), kKeys)),
         .batch = {indices.span().first(2), indices.span().last(1),
                   PageTableView::contiguous(indices.span().first(1))},
         .tokens = 1,
         .queries = queries.data(),
         .head_weights = head_weights.data(),
         .selection = selection.data(),
         .compute_type = type},
        workspace.span(), {}));
    return selection.get();
  };
  const std::vector expected = select_on(reference_backend(), DType::f32);
  DType type = DType::f16;
  for (const Arch arch : emulator::kArchs) {
    const emulator::ScopedSettings scoped;
    type = type == DType::f16 ? DType::bf16 : DType::f16;
    CHECK(select_on(emulated(arch), type) == expected);
    CHECK(emulator::counts().matrix_instructions > 0);
  }
}

TEST_CASE("a device stores the reference's bytes for extreme values in every format") {
  constexpr int kWidth = 192;
  constexpr float kLargest = std::numeric_limits<float>::max();
  const Floats extremes = {0,           -0.0F, 1e-42F, 1e-30F, 7e4F, -kLargest, detail::kInfinity,
                           detail::kNan};
  // One row has nothing but the extreme value, and the next has it among ordinary ones.
  conformance::Random random(1);
  Floats values;
  for (const float extreme : extremes) {
    values.insert(values.end(), kWidth, extreme);
    for (int column = 0; column < kWidth; ++column) {
      values.push_back(column == 37 ? extreme : random.normal());
    }
  }
  Slots slots(values.size() / kWidth);
  std::iota(slots.rbegin(), slots.rend(), 0);

  for (const CacheFormat format : kCacheFormats) {
    const RowLayout layout = latent_layout(kWidth, 0, format);
    const auto stored_by = [&](const BackendPtr& backend) {
      const OnDevice<std::uint8_t> memory(
          backend, std::vector<std::uint8_t>(1 + layout.row_bytes() * slots.size(), 0xAB));
      const CacheView cache = must(CacheView::packed(layout, memory.bytes().subspan(1), 1));
      const OnDevice<float> rows(backend, values);
      must(backend->write_cache(cache, OnDevice(backend, slots).span(), {rows_of(rows, kWidth)}));
      return memory.get();
    };
    CAPTURE(to_string(format));
    const auto expected = stored_by(reference_backend());
    for (const Arch arch : {Arch::nvidia, Arch::cdna}) {
      const bool same_bytes = stored_by(emulated(arch)) == expected;
      CHECK(same_bytes);
    }
  }
}

TEST_CASE("a device reads and writes nothing through a slot or a position out of range") {
  const BackendPtr backend = emulated();
  const OnDevice<float> memory(backend, counting(8));
  const CacheView cache = must(CacheView::packed(latent_layout(2, 2), memory.bytes(), 1));
  const OnDevice<std::int64_t> bad(backend, {2, -2, std::int64_t{1} << 40});
  const OnDevice<std::int64_t> good(backend, {0, 1, -1});
  const OnDevice<float> rows(backend, Floats(12, 9));
  const OutputView view = rows_of(rows, 4);
  const OutputView rope = view.from(0, 0, 2);
  const OnDevice<float> table(backend, {0, 1});
  const OnDevice<std::int32_t> positions(backend, {1, -1, 1 << 30});
  const Rotation rotation{RopeLayout::interleaved, rows_of(table, 2), 1, positions.span(), 2};

  must(backend->write_cache(cache, bad.span(), {view, rope}));
  must(backend->write_latents(cache, bad.span(), {view, rope}));
  must(backend->write_latents(cache, good.span(), {view, rope, {}, rotation}));
  must(backend->copy_cache(cache, good.span(), cache, bad.span()));
  must(backend->copy_cache(cache, bad.span(), cache, good.span()));
  CHECK(memory.get() == counting(8));
  must(backend->transform_rows({view, view, 3, 1, 4, {}, rotation, 2}));
  CHECK(rows.get() == Floats(12, 9));
  must(backend->gather_cache(cache, bad.span(), {view, rope}));
  CHECK(rows.get() == Floats(12, 0));
}

TEST_CASE("a device copies many pairs as if one after another") {
  constexpr int kRows = 700;
  constexpr int kPairs = 300;
  const bool are_independent = GENERATE(false, true);
  conformance::Random random(2);
  Slots from(kPairs);
  Slots to(kPairs);
  Floats expected = counting(kRows);
  for (int pair = 0; pair < kPairs; ++pair) {
    from[pair] = random.between(0, kPairs);
    to[pair] = are_independent ? kRows - 1 - pair : random.between(0, kPairs);
    expected[to[pair]] = expected[from[pair]];
  }
  const BackendPtr backend = emulated();
  const OnDevice<float> memory(backend, counting(kRows));
  const CacheView cache = must(CacheView::packed(latent_layout(1, 0), memory.bytes(), 7));
  must(backend->copy_cache(cache, OnDevice(backend, from).span(), cache,
                           OnDevice(backend, to).span()));
  CHECK(memory.get() == expected);
}

TEST_CASE("a PagedCache on a device copies a shared page and closes a draft's gaps") {
  const BackendPtr backend = emulated();
  const AttentionShape shape = must(AttentionShape::absorbed(1, 1, 0, 1));
  // A page has more rows than the cache uploads at once.
  constexpr int kShared = 4200;
  PagedCache cache = must(PagedCache::create(
      backend, shape, 2,
      {.cache_format = CacheFormat::f32, .page_size = 5000, .max_tokens = 10000}));
  const CacheView& layer = cache.views().back();
  const SequenceId parent = cache.add_sequence();
  const OnDevice<float> rows(backend, counting(kShared));
  must(backend->write_cache(layer, OnDevice(backend, must(cache.append(parent, kShared))).span(),
                            {rows_of(rows, 1)}));
  const SequenceId child = must(cache.fork(parent));
  must(cache.commit_path(child, 4, std::vector{1, 3}));

  const BatchPages pages = must(cache.batch({&child, 1}));
  REQUIRE(pages.pages == std::vector{1});
  Slots slots(kShared - 2);
  std::iota(slots.begin(), slots.end(), 5000);
  const OnDevice<float> gathered(backend, Floats(slots.size()));
  must(backend->gather_cache(layer, OnDevice(backend, slots).span(), {rows_of(gathered, 1)}));
  Floats expected = counting(kShared - 4);
  expected.insert(expected.end(), {kShared - 3, kShared - 1});
  const bool same_rows = gathered.get() == expected;
  CHECK(same_rows);
}

TEST_CASE("a device merges empty states to zeros, and many states only with an lse") {
  const BackendPtr backend = emulated();
  const OnDevice<float> output(backend, {detail::kNan, 5});
  const OnDevice<float> lse(backend, {detail::kInfinity});
  const OnDevice<float> sink(backend, {1});
  std::vector<AttentionState> states(2, {rows_of(output, 2), rows_of(lse, 1)});
  must(backend->merge_states({states, rows_of(output, 2), rows_of(lse, 1), sink.span(), 1, 1, 2}));
  CHECK(output.get() == Floats{0, 0});
  CHECK(lse.get() == Floats{-detail::kInfinity});
  states.resize(49, states.front());
  check_error(backend->merge_states({states, rows_of(output, 2), {}, {}, 1, 1, 2}),
              {"49 states", "lse", "48"});
}

TEST_CASE("empty work and an array in host memory launch nothing") {
  const BackendPtr backend = emulated();
  const OnDevice<float> memory(backend, counting(8));
  const CacheView cache = must(CacheView::packed(latent_layout(4, 0), memory.bytes(), 1));
  const OutputView view = rows_of(memory, 4);
  const WeightView weights = WeightView::dense(memory.data(), DType::f32, 2, 4);
  const emulator::ScopedSettings scoped;
  must(backend->write_cache(cache, {}, {}));
  must(backend->write_latents(cache, {}, {}));
  must(backend->gather_cache(cache, {}, {}));
  must(backend->copy_cache(cache, {}, cache, {}));
  must(backend->merge_states({.heads = 1, .width = 4}));
  must(backend->transform_rows({.width = 4}));
  must(backend->multiply({.weights = weights}));

  const Slots slots = {0};
  Floats values(4);
  const OutputView host{values.data()};
  const AttentionState state{view, host};
  check_error(backend->write_cache(cache, slots, {view}), {"slots is in host memory"});
  check_error(backend->write_latents(cache, slots, {view}), {"slots is in host memory"});
  check_error(backend->gather_cache(cache, slots, {view}), {"slots is in host memory"});
  check_error(backend->copy_cache(cache, slots, cache, slots), {"from is in host memory"});
  check_error(backend->merge_states({{&state, 1}, view, {}, {}, 1, 1, 4}), {"lse is in host"});
  check_error(backend->transform_rows({view, host, 1, 1, 4}), {"output is in host memory"});
  check_error(backend->multiply({weights, host, view, 1}), {"input is in host memory"});
  CHECK(emulator::counts().launches == 0);
}

}  // namespace
}  // namespace latentkv::testing
