// Batch-invariant plans: a row's bits do not depend on how its KV splits are divided among blocks.
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "emulator/runtime.hpp"
#include "gpu/on_device.hpp"
#include "gpu/problems.hpp"

namespace latentkv::testing {
namespace {

using conformance::Outcome;
using conformance::Problem;

// With tiles of 16 keys a KV split has 512 keys, and a segment 4096.
constexpr int kSegmentKeys = 4096;
/// Has more splits than the pool of one multiprocessor, and its last tokens straddle a split's
/// start.
constexpr int kLength = kSegmentKeys + 3 * 512 + 3;

/// The emulator runs up to three blocks on a multiprocessor, and the pool has four slots a block.
BackendPtr chip_of(int multiprocessors, Arch arch = Arch::nvidia) {
  emulator::DeviceProperties chip = emulator::small_chip(arch);
  chip.multiprocessors = multiprocessors;
  return must(emulator::open_backend(arch, chip));
}

ProblemSpec invariant_problem(const AttentionShape& shape, CacheFormat format, MaskKind mask,
                              std::vector<conformance::SequenceSpec> sequences) {
  ProblemSpec spec = bf16_problem(shape, std::move(sequences));
  spec.format = format;
  spec.mask = mask;
  spec.batch_invariant = true;
  spec.sinks = true;
  spec.logit_stddev = 3;
  return spec;
}

/// The bits of the outputs and log-sum-exps of `count` tokens from `first`.
std::vector<std::uint32_t> bits_of(const ProblemSpec& spec, const BackendPtr& backend, int first,
                                   int count) {
  const auto problem = must(Problem::create(spec));
  const Outcome outcome = must(problem->run(backend));
  std::vector<std::uint32_t> bits;
  for (const std::vector<float>* values : {&outcome.output, &outcome.lse}) {
    const std::size_t per_token = values->size() / problem->tokens();
    for (const float value : std::span(*values).subspan(first * per_token, count * per_token)) {
      bits.push_back(std::bit_cast<std::uint32_t>(value));
    }
  }
  return bits;
}

/// Checks the only sequence of `alone` against the reference, and that its bits are the same in
/// each way of dividing it. invariant_schedule_test.cpp shows that these chips divide it so.
void check_divisions(const ProblemSpec& alone, Arch arch) {
  INFO(alone.text());
  const auto [queries, length, id] = alone.sequences.front();
  must(check_on(chip_of(1, arch), alone));
  const auto in_segments = bits_of(alone, chip_of(1, arch), 0, queries);
  const auto in_splits = bits_of(alone, chip_of(13, arch), 0, queries);
  CHECK(in_splits == in_segments);

  // With as many long sequences as blocks, each block takes one whole.
  ProblemSpec batched = alone;
  batched.sequences = {{1, length, 1}, {1, 0, 2}, {queries, length, id}, {1, length, 3}};
  batched.page_size = 24;
  CHECK(bits_of(batched, chip_of(1, arch), 2, queries) == in_segments);
}

ProblemSpec narrow_problem(CacheFormat format, MaskKind mask, int queries, int length) {
  return invariant_problem(latents(2, 16, 0), format, mask, {{queries, length}});
}

TEST_CASE("a row has the same bits whole, in segments and in single splits") {
  check_divisions(narrow_problem(CacheFormat::bf16, MaskKind::ranges, 3, kLength), Arch::nvidia);
  check_divisions(narrow_problem(CacheFormat::f32, MaskKind::causal, 6, kLength), Arch::cdna);
}

#ifndef LATENTKV_SANITIZED  // These would take minutes, and reach no other address.

TEST_CASE("selftest's check of the merge order passes") {
  must(conformance::check_merge_order(CacheFormat::f32, chip_of(2)));
  must(conformance::check_merge_order(CacheFormat::bf16, chip_of(2)));
}

TEST_CASE("the division of the splits changes no bit under the other masks, or in three segments") {
  check_divisions(narrow_problem(CacheFormat::bf16, MaskKind::causal, 6, 2 * kSegmentKeys + 3),
                  Arch::nvidia);
  check_divisions(narrow_problem(CacheFormat::bf16, MaskKind::none, 1, kLength), Arch::rdna3);
  check_divisions(narrow_problem(CacheFormat::bf16, MaskKind::tree, 6, kLength), Arch::nvidia);
  ProblemSpec sparse = narrow_problem(CacheFormat::bf16, MaskKind::sparse, 1, 300);
  sparse.sparse_width = kLength;
  check_divisions(sparse, Arch::cdna);
}

TEST_CASE("a token has the same bits in decode as in a chunk whose other rows see more splits") {
  constexpr int kQueries = 6;
  constexpr int kTokens = 3;  // These end before the second segment.
  for (const MaskKind mask : {MaskKind::causal, MaskKind::ranges}) {
    const ProblemSpec chunk =
        narrow_problem(CacheFormat::fp8, mask, kQueries, kSegmentKeys + kQueries - kTokens);
    const auto expected = bits_of(chunk, chip_of(1), 0, kTokens);
    ProblemSpec decode = chunk;
    decode.sequences.clear();
    for (int token = 1; token <= kTokens; ++token) {
      decode.sequences.push_back({1, kSegmentKeys - kTokens + token});
    }
    INFO(chunk.text());
    CHECK(bits_of(decode, chip_of(13), 0, kTokens) == expected);
  }
}

TEST_CASE("a window that starts inside a segment keeps its segments' bounds") {
  const ProblemSpec spec = narrow_problem(CacheFormat::bf16, MaskKind::ranges, 2, kLength);
  const auto problem = must(Problem::create(spec));
  const auto output_with = [&](int multiprocessors, KeyRange other_window) {
    const BackendPtr backend = chip_of(multiprocessors);
    const Plan plan = must(Plan::create(backend, spec.shape, problem->plan_options()));
    const Buffer workspace = must(backend->allocate(plan.workspace_bytes()));
    const OnDevice<KeyRange> windows(backend, {{2700, kLength - 1}, other_window});
    conformance::PreparedCall call = must(problem->place(backend));
    call.args.mask.ranges = windows.span();
    must(plan.attend(call.cache, call.args, workspace.span()));
    must(call.mirror.fetch());
    std::vector<float> output = must(problem->outcome()).output;
    output.resize(output.size() / 2);
    return output;
  };
  const std::vector<float> expected = output_with(1, {0, kLength});
  CHECK(output_with(13, {0, 0}) == expected);
  CHECK(output_with(13, {600, 700}) == expected);
}

#endif

TEST_CASE("block groups, KV heads and wide values keep their own partial outputs") {
  const AttentionShape grouped = must(AttentionShape::grouped(6, 3, 16, 16, 0.25));
  const std::vector<ProblemSpec> specs = {
      invariant_problem(latents(64, 16, 0), CacheFormat::bf16, MaskKind::causal, {{1, 1100}}),
      invariant_problem(grouped, CacheFormat::bf16, MaskKind::causal, {{1, 700}, {2, 600, 1}}),
      invariant_problem(latents(2, 520, 0), CacheFormat::f32, MaskKind::none, {{1, 600}}),
      // Tiles of 32 keys, so splits of 1024.
      invariant_problem(latents(40), CacheFormat::bf16, MaskKind::causal, {{1, 1100}})};
  for (const ProblemSpec& spec : specs) {
    INFO(spec.text());
    const int tokens = must(Problem::create(spec))->tokens();
    must(check_on(chip_of(8), spec));
    CHECK(bits_of(spec, chip_of(8), 0, tokens) == bits_of(spec, chip_of(1), 0, tokens));
  }
}

TEST_CASE("a chunked schedule serves later layers, and a stale one gives no result") {
  const BackendPtr backend = chip_of(2);
  const auto problem =
      must(Problem::create(narrow_problem(CacheFormat::bf16, MaskKind::causal, 1, 1100)));
  const auto new_plan = [&] {
    return must(Plan::create(backend, problem->spec().shape, problem->plan_options()));
  };
  const Plan plan = new_plan();
  const Buffer workspace = must(backend->allocate(plan.workspace_bytes()));
  const auto attend = [&](const Plan& used, bool reuse_schedule) {
    conformance::PreparedCall call = must(problem->place(backend));
    call.args.reuse_schedule = reuse_schedule;
    must(used.attend(call.cache, call.args, workspace.span()));
    must(call.mirror.fetch());
    return must(problem->outcome()).output;
  };
  const std::vector<float> scheduled = attend(plan, false);
  CHECK(attend(plan, true) == scheduled);
  for (const float value : attend(new_plan(), true)) {
    CHECK(detail::is_nan(value));
  }
}

TEST_CASE("a captured call is replayed with lengths that are divided in another way") {
  const BackendPtr backend = chip_of(1);
  const ProblemSpec spec = narrow_problem(CacheFormat::bf16, MaskKind::none, 1, kLength);
  const auto problem = must(Problem::create(spec));
  const Plan plan = must(Plan::create(backend, spec.shape, problem->plan_options()));
  const Buffer workspace = must(backend->allocate(plan.workspace_bytes()));
  const conformance::PreparedCall call = must(problem->place(backend));
  emulator::Graph graph;
  must(graph.capture(
      [&](Stream stream) { return plan.attend(call.cache, call.args, workspace.span(), stream); }));
  for (const int length : {kLength, 1100, 30}) {
    problem->truncate(std::array{length});
    const std::vector<float> expected = must(problem->run(backend)).output;
    problem->prepare();
    must(call.mirror.refresh());
    must(graph.replay());
    must(call.mirror.fetch());
    CHECK(must(problem->outcome()).output == expected);
  }
}

TEST_CASE("the workspace does not depend on max_kv_length, and takes under 64 bytes a row tile") {
  const BackendPtr backend = chip_of(132);
  const auto bytes = [&](int tokens, int length) {
    const PlanOptions options{
        .batch_invariant = true, .max_query_tokens = tokens, .max_kv_length = length};
    return must(Plan::create(backend, latents(128), options)).workspace_bytes();
  };
  constexpr std::size_t kTiles = 8192 * 128 / 64;
  CHECK(bytes(8192, kMaxKvLength) == bytes(8192, 8192));
  CHECK(bytes(8192, kMaxKvLength) < bytes(1, 1) + 64 * kTiles);
  CHECK(bytes(8192, kMaxKvLength) < 128 << 20);
}

}  // namespace
}  // namespace latentkv::testing
