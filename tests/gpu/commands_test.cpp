// The latentkv command's own code, linked with the emulator.
#include "support/programs.hpp"

namespace latentkv::testing {
namespace {

TEST_CASE("selftest checks a GPU, and its graphs") {
  const Run run = run_program(LATENTKV_CLI, "selftest --backend hip --cases 2");
  CHECK(run.exit_code == 0);
  check_has(run.err, {"graph capture and replay"});
  check_has(run.out, {"Passed 2 cases", "emulated-gfx90a"});
}

TEST_CASE("selftest goes through a GPU's instruction sets, and names the kernels that ran") {
  CHECK(run_program(LATENTKV_CLI, "selftest --backend cuda --list").out == "mma\nwgmma\n");
  const Run run = run_program(LATENTKV_CLI, "selftest --backend cuda --cases 1 --seed 1");
  CHECK(run.exit_code == 0);
  check_has(run.out, {"emulated-sm_90 ", "emulated-sm_90-wgmma", "mma-512+64-16x16"});
  check_fails(run_program(LATENTKV_CLI, "selftest --backend cuda --instruction-set avx2"), 1,
              {"'avx2'", "mma, wgmma"});
}

TEST_CASE("selftest runs and replays a wgmma kernel and its fallback") {
  const Run run = run_program(LATENTKV_CLI,
                              "selftest --backend cuda --instruction-set wgmma --cases 2 --seed 1");
  CHECK(run.exit_code == 0);
  check_has(run.err, {"graph capture and replay on emulated-sm_90-wgmma", "checking 2 of the"});
  check_has(run.out, {"Passed 2 cases", " wgmma-512"});
}

TEST_CASE("bench times a GPU beside a copy, and checks the result") {
  const ConfigKeys report =
      json_of(run_program(LATENTKV_CLI, "bench --backend cuda --context 200 --seconds 0 --json"));
  CHECK(must(report.get_string("kernel")) == "mma-512+64-16x16");
  CHECK(must(report.get_double("copy_gbytes_per_s")) > 0);
  const double error = must(report.get_double("rel_error"));
  CHECK((error > 0 && error < 1e-2));
}

}  // namespace
}  // namespace latentkv::testing
