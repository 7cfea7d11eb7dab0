// The shipped attention kernels against the reference, under each architecture's lane layout.
#include <cstdint>
#include <set>
#include <vector>

#include "cuda/kernels.hpp"
#include "emulator/graph_runner.hpp"
#include "gpu/fast_divmod.hpp"
#include "gpu/problems.hpp"
#include "hip/kernels.hpp"

namespace latentkv::testing {
namespace {

using conformance::InputProfile;

#ifdef LATENTKV_SANITIZED
constexpr int kSuiteCases = 12;
#else
constexpr int kSuiteCases = 56;
#endif

/// All but the SIMT kernel.
template <class... Launchers>
constexpr std::size_t count_tilings(detail::gpu::KernelList<Launchers...> /*list*/) {
  return sizeof...(Launchers) - 1;
}

TEST_CASE("the conformance suite passes under each lane layout") {
  std::uint64_t first_seed = 2000;
  for (const Arch arch : emulator::kArchs) {
    must(conformance::run_suite(first_seed, kSuiteCases, std::array{emulated(arch)}));
    first_seed += kSuiteCases;
  }
}

TEST_CASE("every tiling is chosen for some shape, and agrees with the reference in both types") {
  const std::vector<ProblemSpec> specs = {
      bf16_problem(latents(40, 256, 32), {{1, 70}}),
      bf16_problem(latents(12), {{1, 90}}),
      bf16_problem(latents(20), {{1, 90}}),
      bf16_problem(latents(24), {{3, 110}}),
      bf16_problem(must(AttentionShape::grouped(8, 2, 128, 128, 0.09)), {{1, 90}}),
      bf16_problem(must(AttentionShape::expanded(1, 128, 64, 128, 0.07)), {{140, 150}}),
      bf16_problem(must(AttentionShape::expanded(1, 192, 64, 256, 0.06)), {{40, 70}})};
  using emulator::EmulatedGpu;
  const std::array tilings = {count_tilings(detail::gpu::Sm80Kernels<EmulatedGpu<Arch::nvidia>>{}),
                              count_tilings(detail::gpu::HipKernels<EmulatedGpu<Arch::cdna>>{}),
                              count_tilings(detail::gpu::HipKernels<EmulatedGpu<Arch::rdna3>>{}),
                              count_tilings(detail::gpu::HipKernels<EmulatedGpu<Arch::rdna4>>{})};
  for (const Arch arch : emulator::kArchs) {
    const BackendPtr backend = emulated(arch);
    std::set<std::string> kernels;
    for (ProblemSpec spec : specs) {
      kernels.insert(kernel_for(backend, spec));
      must(check_on(backend, spec));
      spec.format = CacheFormat::q8_0;
      spec.query_type = DType::f16;
      must(check_on(backend, spec));
    }
    CHECK(kernels.size() == tilings[static_cast<int>(arch)]);
    CHECK(kernels.count("plain-f32") == 0);
  }
}

TEST_CASE("every format keeps its bound on hard inputs at logit stddev 10") {
  const std::array profiles = {InputProfile::gaussian, InputProfile::spread_norms,
                               InputProfile::outlier_balanced, InputProfile::large_rope,
                               InputProfile::dominant_key};
  std::size_t turn = 0;
  for (const CacheFormat format : kCacheFormats) {
    for (const DType queries : {DType::f16, DType::bf16}) {
      ProblemSpec spec = bf16_problem(latents(16), {{1, 200}});
      spec.format = format;
      spec.query_type = queries;
      spec.profile = profiles[turn % profiles.size()];
      spec.logit_stddev = 10;
      must(check_on(emulated(emulator::kArchs[turn++ % emulator::kArchs.size()]), spec));
    }
  }
}

TEST_CASE("tiny f16 queries count on matrix cores that take subnormals as zero") {
  ProblemSpec spec{.shape = must(AttentionShape::absorbed(16, 64, 64, 1)), .sequences = {{1, 100}}};
  spec.query_type = DType::f16;
  spec.profile = InputProfile::large_rope;
  spec.logit_stddev = 0.1F;
  must(check_on(emulated(Arch::cdna), spec));
}

TEST_CASE("work is divided correctly on chips of any size") {
  ProblemSpec many = bf16_problem(latents(2, 32, 0), {});
  for (int id = 0; id < 140; ++id) {  // More than the schedule has threads.
    many.sequences.push_back({id % 5 == 0 ? 0 : 1, id % 70 == 1 ? 900 : id % 9, id});
  }
  ProblemSpec long_one = bf16_problem(latents(3, 24, 2), {{1, 5000}});  // More splits than lanes.
  long_one.sinks = true;
  const ProblemSpec in_groups = bf16_problem(latents(96, 32, 0), {{1, 500}, {2, 40, 1}});
  for (const int multiprocessors : {1, 13}) {
    const BackendPtr backend =
        must(emulator::open_backend(Arch::nvidia, {"sm_90", multiprocessors, 227 << 10}));
    must(check_on(backend, long_one));
    must(check_on(backend, in_groups));
    if (multiprocessors > 1) must(check_on(backend, many));
  }
}

TEST_CASE("a chip with 99 KiB of shared memory gets tiles that fit") {
  const ProblemSpec spec = bf16_problem(latents(128), {{1, 40}});
  const BackendPtr small = must(emulator::open_backend(Arch::nvidia, {"sm_89", 2, 99 << 10}));
  CHECK(kernel_for(small, spec) == "mma-512+64-32x16");
  must(check_on(small, spec));
  CHECK(kernel_for(emulated(Arch::nvidia), spec) == "mma-512+64-64x32");
}

TEST_CASE("a captured call is replayed with other lengths") {
  emulator::GraphRunner graph_runner;
  std::uint64_t seed = 3000;
  for (const Arch arch : emulator::kArchs) {
    for (int round = 0; round < kSuiteCases / 12; ++round) {
      must(conformance::check_replay(seed++, emulated(arch), graph_runner));
    }
  }
}

TEST_CASE("a Divisor divides exactly") {
  for (const std::uint32_t value : {1U, 2U, 3U, 7U, 64U, 1000U, (1U << 30) + 1, (1U << 31) - 1}) {
    const detail::gpu::FastDivmod divisor(value);
    const std::uint32_t last_multiple = ~0U / value * value;
    for (const std::uint32_t dividend :
         {0U, 1U, value - 1, value, 1U << 31, last_multiple - 1, last_multiple, ~0U}) {
      CHECK(divisor.quotient(dividend) == dividend / value);
      CHECK(divisor.remainder(dividend) == dividend % value);
    }
  }
}

}  // namespace
}  // namespace latentkv::testing
