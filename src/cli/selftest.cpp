// latentkv selftest: the conformance suite, on the user's own machine.
#include <memory>
#include <string>
#include <vector>

#include "commands.hpp"
#include "conformance/suite.hpp"
#include "graph_runners.hpp"
#include "latentkv/cpu.hpp"
#include "program/backends.hpp"
#include "program/json.hpp"
#include "program/messages.hpp"
#include "program/output.hpp"

namespace latentkv::cli {
namespace {

struct SelftestOptions {
  BackendOptions backend;
  int cases = 100;
  std::int64_t seed = 0;
  bool json = false;
};

/// The back end that would be used, and for the CPU one for each other supported instruction set.
Result<std::vector<BackendPtr>> backends_to_test(const BackendOptions& options) {
  LATENTKV_ASSIGN(const BackendPtr chosen, options.make());
  std::vector backends{chosen};
  if (options.backend != "cpu") return backends;
  for (const std::string& name : cpu_instruction_sets()) {
    LATENTKV_ASSIGN(const BackendPtr backend, cpu_backend({.instruction_set = name}));
    if (backend->name() != chosen->name()) backends.push_back(backend);
  }
  return backends;
}

void report(const SelftestOptions& options, const std::vector<BackendPtr>& backends,
            const std::vector<conformance::MaxErrors>& worst) {
  Json entries = Json::array();
  std::vector<std::vector<std::string>> rows = {
      {"back end", "arithmetic", "output", "log-sum-exp"}};
  for (std::size_t index = 0; index < backends.size(); ++index) {
    Json entry = {{"name", backends[index]->name()}};
    for (const auto& [arithmetic, errors] : worst[index]) {
      entry[concat(arithmetic, "_rel_error")] = errors.output;
      entry[concat(arithmetic, "_lse_error")] = errors.lse;
      rows.push_back({std::string(backends[index]->name()), std::string(arithmetic),
                      format_number(errors.output, 2), format_number(errors.lse, 2)});
    }
    entries.push_back(entry);
  }
  if (options.json) {
    print_json({{"passed", true}, {"cases", options.cases}, {"backends", entries}});
    return;
  }
  print_line(concat("Passed ", options.cases, " cases. Largest errors against the reference:"));
  print_table(rows, "  ");
}

Result<std::vector<conformance::MaxErrors>> run_checks(const SelftestOptions& options,
                                                       const std::vector<BackendPtr>& backends) {
  constexpr int kCasesPerReplay = 4;
  print_note(concat("checking ", options.cases, " cases from seed ", options.seed));
  LATENTKV_ASSIGN(auto worst, conformance::run_suite(options.seed, options.cases, backends));
  if (!backends.front()->is_device()) return worst;
  print_note("checking graph capture and replay");
  LATENTKV_ASSIGN(const GraphRunnerPtr graph_runner, make_graph_runner(options.backend.backend));
  for (int index = 0; index < options.cases; index += kCasesPerReplay) {
    LATENTKV_TRY(conformance::check_replay(options.seed + index, backends.front(), *graph_runner));
  }
  return worst;
}

Status selftest(const SelftestOptions& options) {
  LATENTKV_ASSIGN(const std::vector<BackendPtr> backends, backends_to_test(options.backend));
  const auto worst = run_checks(options, backends);
  if (!worst.ok() && options.json) {
    print_json({{"passed", false}, {"error", worst.status().message()}});
  }
  LATENTKV_TRY(worst.status());
  report(options, backends, *worst);
  return {};
}

}  // namespace

void add_selftest_command(Command& program) {
  const auto options = std::make_shared<SelftestOptions>();
  Command& command = program.add_subcommand(
      "selftest", "Compare this machine's kernels with the reference on seeded random problems");
  options->backend.declare_backend(command);
  command.add_int("--cases", options->cases, 1, 1'000'000, "How many problems to draw");
  command.add_int("--seed", options->seed, 0, std::int64_t{1} << 60, "The first problem's seed");
  command.add_flag("--json", options->json, "Print one JSON object");
  command.set_action([options] { return selftest(*options); });
}

}  // namespace latentkv::cli
