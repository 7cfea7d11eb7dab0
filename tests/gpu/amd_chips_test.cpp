// Which kernels an AMD chip gets, and the back end of a chip without matrix instructions.
#include <array>
#include <cstdint>

#include "emulator/graph_runner.hpp"
#include "gpu/problems.hpp"
#include "hip/chips.hpp"

namespace latentkv::testing {
namespace {

using detail::gpu::arch_of;
using detail::gpu::has_arch;
using detail::gpu::has_chip;

#ifdef LATENTKV_SANITIZED
constexpr int kCases = 6;
#else
constexpr int kCases = 24;
#endif

TEST_CASE("a chip gets matrix instructions only if its lane layout is known") {
  for (const char* chip : {"gfx90a", "gfx942", "gfx950"}) {
    CHECK(arch_of(chip) == Arch::cdna);
  }
  for (const char* chip : {"gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151"}) {
    CHECK(arch_of(chip) == Arch::rdna3);
  }
  for (const char* chip : {"gfx1200", "gfx1201"}) {
    CHECK(arch_of(chip) == Arch::rdna4);
  }
  for (const char* chip : {"gfx906", "gfx908", "gfx1030", "gfx1170", "gfx1250", "gfx110", ""}) {
    CHECK(arch_of(chip) == Arch::generic);
  }
}

TEST_CASE("a build's list of chips is matched by whole names") {
  constexpr std::string_view kBuilt = "gfx90a:xnack- gfx1100 gfx1201";
  for (const char* chip : {"gfx90a", "gfx1100", "gfx1201"}) {
    CHECK(has_chip(kBuilt, chip));
  }
  for (const char* chip : {"gfx90", "gfx110", "gfx11000", "1201", "xnack-", "gfx1200", ""}) {
    CHECK_FALSE(has_chip(kBuilt, chip));
  }
  CHECK(has_arch(kBuilt, Arch::cdna));
  CHECK_FALSE(has_arch(kBuilt, Arch::generic));
}

TEST_CASE("a generic chip passes the conformance suite without a matrix instruction") {
  const emulator::ScopedSettings scoped;
  const BackendPtr backend = emulated(Arch::generic);
  CHECK(kernel_for(backend, bf16_problem(latents(16), {{1, 40}})) == "plain-f32");
  must(conformance::run_suite(4000, kCases, std::array{backend}));
  emulator::GraphRunner graph_runner;
  must(conformance::check_replay(4100, backend, graph_runner));
  CHECK(emulator::counts().matrix_instructions == 0);
}

TEST_CASE("a generic chip's operations agree with the reference where others use matrix cores") {
  // These seeds reach the MMA matmul on a chip that has one.
  for (const Arch arch : {Arch::rdna4, Arch::generic}) {
    const emulator::ScopedSettings scoped;
    const BackendPtr backend = emulated(arch);
    for (std::uint64_t seed = 0; seed < 20; ++seed) {
      must(conformance::check_operations(seed, backend));
    }
    CHECK((emulator::counts().matrix_instructions > 0) == (arch == Arch::rdna4));
  }
}

}  // namespace
}  // namespace latentkv::testing
