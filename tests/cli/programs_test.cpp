#include <cmath>
#include <string>

#include "latentkv/cpu.hpp"
#include "support/programs.hpp"

namespace latentkv::testing {
namespace {

ConfigKeys bench(std::string_view arguments) {
  return json_of(run_program(LATENTKV_COMMAND, concat("bench --json --seconds 0 ", arguments)));
}

/// The operations or bytes of one call: the reported rate times the reported time.
long total(const ConfigKeys& report, std::string_view rate) {
  return std::lround(must(report.get_double(rate)) * must(report.get_double("median_ms")) * 1e6);
}

TEST_CASE("bench counts operations and bytes as documented, and checks its result") {
  const ConfigKeys decode = bench("--heads 20 --context 300 --queries 2 --batch 3 --cache f32");
  CHECK(total(decode, "gflops") == 2L * 3 * 20 * 2 * 300 * (576 + 512));
  CHECK(total(decode, "gbytes_per_s") == 3L * 300 * 576 * 4);
  CHECK(must(decode.get_string("precision")) == "exact");
  CHECK(must(decode.get_double("rel_error")) > 0);
  CHECK(must(decode.get_double("rel_error")) < 1e-5);
  std::string instruction_set(must(cpu_backend())->name().substr(4));
  // These two have no f32 kernel of their own.
  if (instruction_set == "amx") instruction_set = "avx512vnni";
  if (instruction_set == "avx2f32") instruction_set = "avx2";
  CHECK(must(decode.get_string("kernel")) == instruction_set + "-f32-512+64");

  const ConfigKeys prefill = bench("--heads 3 --prefill 100");
  CHECK(total(prefill, "gflops") == 3L * 100 * 101 * (192 + 128));
  CHECK(must(prefill.get_string("precision")) == "fast");
  CHECK(must(prefill.get_double("rel_error")) < 2e-3);

  CHECK(total(bench("--context 500 --sparse 64 --cache q8_0"), "gbytes_per_s") == 64L * 612);
}

TEST_CASE("bench tells bad usage from bad input") {
  check_fails(run_program(LATENTKV_COMMAND, "bench --heads 0"), 2, {"--heads"});
  check_fails(run_program(LATENTKV_COMMAND, "bench --cache int4"), 2, {"int4"});
  check_fails(run_program(LATENTKV_COMMAND, "bench --cache q8_0 --rope 16"), 1, {"q8_0", "16"});
  check_fails(run_program(LATENTKV_COMMAND, "bench --context 2 --queries 3"), 1, {"query count"});
  check_fails(run_program(LATENTKV_COMMAND, "bench --prefill 1000000000 --heads 128"), 1,
              {"needs", "TiB"});
}

TEST_CASE("an error keeps printable UTF-8 and escapes every other byte") {
  const auto check_shown = [](std::string_view value, std::string_view shown) {
    check_fails(run_program(LATENTKV_COMMAND, "bench --cache " + shell_word(value)), 2,
                {shell_word(shown)});
  };
  const std::string printable = "a\xC3\xA9\xE2\x82\xAC\xF0\x9F\x99\x82";
  check_shown(printable, printable);
  check_shown("\n\x1B\x7F", R"(\x0a\x1b\x7f)");
  check_shown("\xC2\x9B", R"(\xc2\x9b)");                  // A C1 control.
  check_shown("\xE2\x80\xA8", R"(\xe2\x80\xa8)");          // A line separator.
  check_shown("\xC0\xAF", R"(\xc0\xaf)");                  // An overlong form.
  check_shown("\xED\xA0\x80", R"(\xed\xa0\x80)");          // A surrogate.
  check_shown("\xF4\x90\x80\x80", R"(\xf4\x90\x80\x80)");  // Beyond U+10FFFF.
  check_shown("\x80\xE2\x82", R"(\x80\xe2\x82)");          // Incomplete characters.
}

TEST_CASE("selftest covers every instruction set of this CPU") {
  const Run run = run_program(LATENTKV_COMMAND, "selftest --cases 5 --json");
  CHECK(must(json_of(run).get_bool("passed")));
  for (const std::string& name : cpu_instruction_sets()) {
    check_has(run.out, {"cpu-" + name});
  }
}

TEST_CASE("serving_loop's batched logits equal each request's alone, bit for bit") {
  const std::string identical = "requests_bit_identical_to_running_alone";
  for (const char* options : {"", "--cache f32 --threads 3", "--cache fp8_block --seed 1"}) {
    INFO(options);
    const ConfigKeys report =
        json_of(run_program(SERVING_LOOP, concat("--json --requests 5 ", options)));
    CHECK(must(report.get_int(identical)) == 5);
    for (const char* happened : {"steps_mixing_prefill_and_decode", "most_shared_pages",
                                 "accepted_drafts", "rejected_drafts", "preemptions",
                                 "prompt_tokens_found_in_cache", "accepted_paths_moved"}) {
      INFO(happened);
      CHECK(must(report.get_int(happened)) > 0);
    }
  }
  const Run without = run_program(SERVING_LOOP, "--json --requests 2 --no-invariance");
  CHECK(must(json_of(without).get_int(identical)) == 0);
}

TEST_CASE("the minimal example runs, and the README quotes it") {
  const Run run = run_program(MINIMAL, "");
  CHECK(run.exit_code == 0);
  check_has(run.out, {"head size 576"});
  check_has(read_file(SOURCE_DIR "/README.md"),
            {read_file(SOURCE_DIR "/examples/minimal/main.cpp")});
}

}  // namespace
}  // namespace latentkv::testing
