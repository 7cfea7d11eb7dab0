// How evenly a batch-invariant plan loads a chip. The shipped schedule runs with a main kernel that
// only counts its keys, so the lengths can be real ones.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <vector>

#include "emulator/runtime.hpp"
#include "gpu/attention/device_attention.hpp"
#include "gpu/attention/invariant_tile_scheduler.hpp"
#include "gpu/on_device.hpp"
#include "gpu/problems.hpp"

namespace latentkv::testing {
namespace {

namespace gpu = detail::gpu;
using Api = emulator::Api<Arch::nvidia>;
using Keys = std::vector<std::int64_t>;

constexpr int kMultiprocessors = 132;
constexpr int kLong = 128 << 10;

struct CountKernel {
  static constexpr int kThreads = Api::Gpu::kLanes;

  gpu::Schedule schedule;
  std::int64_t* keys;  ///< [blocks]

  void operator()() const {
    if (Api::Gpu::thread() > 0) return;
    std::int64_t total = 0;
    for (gpu::InvariantTileScheduler<Api::Gpu> work(schedule, 1); !work.done(); work.next()) {
      total += work.split().end_key - work.split().first_key;
    }
    Api::Gpu::store(keys + Api::Gpu::block(), total);
  }
};

/// The keys that each block attends to in a decode step of 16 heads, with tiles of 16 keys.
/// `lengths` are multiples of 16.
Keys keys_of_blocks(int blocks, const std::vector<std::int32_t>& lengths,
                    std::size_t* workspace_bytes = nullptr) {
  const BackendPtr backend = emulated();
  const auto device = must(gpu::Device<Api>::open(0));
  must(device.load<CountKernel>());
  const OnDevice keys(backend, Keys(blocks));
  const auto launch = [&](const gpu::AttentionParams& /*params*/, const gpu::Schedule& schedule,
                          Stream stream) {
    return device.launch(CountKernel{schedule, keys.data()}, blocks, 0, stream);
  };
  const int batch = static_cast<int>(lengths.size());
  const ProblemSpec spec =
      bf16_problem(latents(16, 16, 0), std::vector<conformance::SequenceSpec>(batch, {1, 1}));
  const PlanOptions options{.batch_invariant = true,
                            .max_sequences = batch,
                            .max_query_tokens = batch,
                            .max_kv_length = kMaxKvLength};
  const auto kernel = must(gpu::DeviceAttention<Api>::create(device, spec.shape, options,
                                                             {"count", blocks, 16, 16, launch}));
  if (workspace_bytes != nullptr) *workspace_bytes = kernel->workspace_bytes();

  const auto problem = must(conformance::Problem::create(spec));
  conformance::PreparedCall call = must(problem->place(backend));
  const OnDevice kv_lengths(backend, lengths);
  const OnDevice buffer_offsets(backend, std::vector<std::int32_t>(batch));
  call.args.batch.kv_lengths = kv_lengths.span();
  call.args.batch.page_table = PageTableView::contiguous(buffer_offsets.span());
  const Buffer workspace = must(backend->allocate(kernel->workspace_bytes()));
  must(kernel->run({call.cache, call.args, workspace.span()}, {}));

  Keys found = keys.get();
  CHECK(std::reduce(found.begin(), found.end()) ==
        std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0}));
  return found;
}

/// The mean load of the multiprocessors over the max, if blocks are dealt to them in turn.
double utilisation(int blocks, const std::vector<std::int32_t>& lengths) {
  const Keys keys = keys_of_blocks(blocks, lengths);
  Keys loads(kMultiprocessors);
  for (int block = 0; block < blocks; ++block) {
    loads[block % kMultiprocessors] += keys[block];
  }
  const double mean = static_cast<double>(std::reduce(keys.begin(), keys.end())) / kMultiprocessors;
  const double ratio = mean / static_cast<double>(std::ranges::max(loads));
  std::printf("%d blocks, batch %d, up to %d keys: utilisation %.2f\n", blocks,
              static_cast<int>(lengths.size()), std::ranges::max(lengths), ratio);
  return ratio;
}

TEST_CASE("one sequence of 128k keys fills 132 multiprocessors, also beside short ones") {
  std::vector<std::int32_t> mixed(200);
  for (int index = 0; index < std::ssize(mixed); ++index) {
    mixed[index] = index == 77 ? kLong : 16 * (index * 7 % 40);
  }
  for (const int blocks : {kMultiprocessors, 2 * kMultiprocessors}) {
    CHECK(utilisation(blocks, {kLong}) > 0.9);
    CHECK(utilisation(blocks, mixed) > 0.6);
  }
}

#ifndef LATENTKV_SANITIZED  // The combine kernel's many blocks are slow there.

TEST_CASE("sequences with more splits than the pool has slots fill the chip in segments") {
  CHECK(utilisation(2 * kMultiprocessors, std::vector(16, kLong)) > 0.9);
}

TEST_CASE("selftest's batches go in splits, in segments and whole, on small and large grids") {
  constexpr int kLength = conformance::kMergeLength;
  for (const int blocks : {12, kMultiprocessors}) {
    std::size_t workspace_bytes = 0;
    CHECK(std::ranges::max(keys_of_blocks(blocks, {kLength}, &workspace_bytes)) == 512);
    const auto [half_grid, whole_grid] = conformance::merge_order_batches(workspace_bytes);
    CHECK(keys_of_blocks(blocks, std::vector(1 + half_grid, kLength)).front() == 4096);
    const Keys whole = keys_of_blocks(blocks, std::vector(1 + whole_grid, kLength));
    CHECK(std::ranges::all_of(whole, [](auto keys) { return keys % kLength == 0; }));
  }
}

#endif

TEST_CASE("a sequence goes in splits if the pool holds them, else in segments, else whole") {
  constexpr int kLength = 4096 + 3 * 512 + 16;
  CHECK(std::ranges::max(keys_of_blocks(39, {kLength})) == 512);
  CHECK(keys_of_blocks(3, {kLength}) == Keys{4096, kLength - 4096, 0});
  CHECK(keys_of_blocks(3, {kLength, 0, kLength, kLength}) == Keys(3, kLength));
  CHECK(keys_of_blocks(3, {kLong}) == Keys{kLong, 0, 0});
}

TEST_CASE("if the pool cannot hold all long sequences, the longest is chunked") {
  // The pool has 32 slots. These need 25 and 9, and a block's share is about 16k keys.
  const Keys keys = keys_of_blocks(8, {96 << 10, 32 << 10});
  CHECK(std::ranges::max(keys) < 48 << 10);
}

}  // namespace
}  // namespace latentkv::testing
