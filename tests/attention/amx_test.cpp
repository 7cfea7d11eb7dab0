// How the AMX back end shares a process with its engine. A program of its own, as the permission to
// use AMX cannot be given back. It needs a CPU with AMX.
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "conformance/relative_error.hpp"
#include "hard_problem.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {
namespace {

using TileConfig = std::array<std::uint8_t, 64>;

TileConfig read_tile_config() {
  TileConfig config;
  asm volatile("sttilecfg %0" : "=m"(config));
  return config;
}

bool has_permission() {
  constexpr int kGetPermissions = 0x1022;
  constexpr int kTileData = 18;
  std::uint64_t components = 0;
  REQUIRE(syscall(SYS_arch_prctl, kGetPermissions, &components) == 0);
  return ((components >> kTileData) & 1) != 0;
}

TEST_CASE("the AMX back end leaves the engine's signal stack and tile configuration alone") {
  if (cpu_instruction_sets().front() != "amx") {
    std::puts("skipped: this CPU has no AMX");
    return;
  }
  const BackendPtr amx = must(cpu_backend({.threads = 1, .instruction_set = "amx"}));
  const BackendPtr vnni = must(cpu_backend({.threads = 1, .instruction_set = "avx512vnni"}));
  conformance::Random random(1);
  // Both parts are an odd number of vector pairs wide.
  const HardProblem problem(must(AttentionShape::absorbed(40, 288, 32, 1.0 / 16)), 1, 1000, 3,
                            random);
  const std::vector<float> exact = problem.attend(amx, Precision::exact);
  const std::vector<float> on_vnni = problem.attend(vnni, Precision::fast);
  CHECK_FALSE(has_permission());

  // Linux refuses AMX beside a signal stack of the traditional size.
  std::vector<char> memory(8192);
  const stack_t small{.ss_sp = memory.data(), .ss_size = memory.size()};
  stack_t original{};
  REQUIRE(sigaltstack(&small, &original) == 0);
  const std::vector<float> refused = problem.attend(amx, Precision::fast);
  REQUIRE(sigaltstack(&original, nullptr) == 0);
  CHECK_FALSE(has_permission());
  CHECK(refused == on_vnni);

  const std::vector<float> on_amx = problem.attend(amx, Precision::fast);
  CHECK(has_permission());
  CHECK(on_amx != on_vnni);
  CHECK(conformance::relative_error(on_amx, exact) < 2e-3);
  CHECK(read_tile_config() == TileConfig{});

  // Palette 1, with one register of 3 rows of 8 bytes.
  TileConfig own{1};
  own[16] = 8;
  own[48] = 3;
  asm volatile("ldtilecfg %0" : : "m"(own));
  CHECK(problem.attend(amx, Precision::fast) == on_amx);
  CHECK(read_tile_config() == own);
}

}  // namespace
}  // namespace latentkv::testing
