// latentkv selftest: the conformance suite, on the user's own machine.
#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "commands.hpp"
#include "conformance/suite.hpp"
#include "graph_runners.hpp"
#include "latentkv/cpu.hpp"
#include "program/backends.hpp"
#include "program/gpus.hpp"
#include "program/json.hpp"
#include "program/messages.hpp"
#include "program/output.hpp"

namespace latentkv::cli {
namespace {

struct SelftestOptions {
  BackendOptions backend;
  int cases = 100;
  std::int64_t seed = 0;
  std::string instruction_set;
  bool list = false;
  bool json = false;
};

struct BackendResult {
  conformance::MaxErrors errors;
  std::set<std::string> kernels;  ///< On a GPU, those that passed a fixed case.
};

Result<std::vector<std::string>> instruction_sets(const std::string& backend) {
  if (backend == "cpu") return cpu_instruction_sets();
  return gpu_instruction_sets(backend);
}

Result<BackendPtr> make_backend_for(const std::string& backend, const std::string& set) {
  if (backend == "cpu") return cpu_backend({.instruction_set = set});
  return make_gpu_backend(backend, set);
}

/// The back end that would be used, and one for each other supported instruction set.
Result<std::vector<BackendPtr>> backends_to_test(const SelftestOptions& options) {
  const std::string& name = options.backend.backend;
  LATENTKV_ASSIGN(const std::vector<std::string> sets, instruction_sets(name));
  if (!options.instruction_set.empty()) {
    if (sets.empty()) return unsupported("this build has no instruction sets for ", name);
    LATENTKV_ASSIGN(const BackendPtr only, make_backend_for(name, options.instruction_set));
    return std::vector{only};
  }
  LATENTKV_ASSIGN(const BackendPtr chosen, options.backend.make());
  std::vector backends{chosen};
  for (const std::string& set : sets) {
    LATENTKV_ASSIGN(const BackendPtr backend, make_backend_for(name, set));
    if (backend->name() != chosen->name()) backends.push_back(backend);
  }
  return backends;
}

void report(const SelftestOptions& options, const std::vector<BackendPtr>& backends,
            const std::vector<BackendResult>& results) {
  Json entries = Json::array();
  std::vector<std::vector<std::string>> rows = {
      {"back end", "arithmetic", "output", "log-sum-exp"}};
  std::vector<std::vector<std::string>> kernels;
  for (std::size_t index = 0; index < backends.size(); ++index) {
    const std::string name(backends[index]->name());
    Json entry = {{"name", name}};
    for (const auto& [arithmetic, errors] : results[index].errors) {
      entry[concat(arithmetic, "_rel_error")] = errors.output;
      entry[concat(arithmetic, "_lse_error")] = errors.lse;
      rows.push_back({name, std::string(arithmetic), format_number(errors.output, 2),
                      format_number(errors.lse, 2)});
    }
    for (const std::string& kernel : results[index].kernels) {
      entry["kernels"].push_back(kernel);
      kernels.push_back({name, kernel});
    }
    entries.push_back(entry);
  }
  if (options.json) {
    print_json({{"passed", true}, {"cases", options.cases}, {"backends", entries}});
    return;
  }
  print_line(concat("Passed ", options.cases, " cases. Largest errors against the reference:"));
  print_table(rows, "  ");
  if (kernels.empty()) return;
  print_line("Kernels that passed the fixed cases:");
  print_table(kernels, "  ");
}

/// Checks one case, directly and in a graph, and notes which kernel it got.
Status check_kernel(const conformance::ProblemSpec& spec, const BackendPtr& backend,
                    conformance::GraphRunner& graph_runner, BackendResult& result) {
  LATENTKV_ASSIGN(const auto problem, conformance::Problem::create(spec));
  LATENTKV_ASSIGN(const Plan plan, Plan::create(backend, spec.shape, problem->plan_options()));
  const auto errors = conformance::check_attention(spec, {&backend, 1});
  LATENTKV_TRY(errors.status().with_context(plan.kernel_name()));
  LATENTKV_TRY(
      conformance::check_replay(spec, backend, graph_runner).with_context(plan.kernel_name()));
  for (const auto& [arithmetic, found] : errors->front()) {
    result.errors[arithmetic].update_max(found);
  }
  result.kernels.emplace(plan.kernel_name());
  return {};
}

Status check_gpu(const SelftestOptions& options, const BackendPtr& backend, BackendResult& result) {
  constexpr int kCasesPerReplay = 4;
  print_note(concat("checking graph capture and replay on ", backend->name()));
  LATENTKV_ASSIGN(const GraphRunnerPtr graph_runner, make_graph_runner(options.backend.backend));
  for (int index = 0; index < options.cases; index += kCasesPerReplay) {
    LATENTKV_TRY(conformance::check_replay(options.seed + index, backend, *graph_runner));
  }
  const std::vector<conformance::ProblemSpec> fixed = conformance::kernel_cases();
  const int count = std::min(options.cases, static_cast<int>(fixed.size()));
  print_note(concat("checking ", count, " of the ", fixed.size(), " fixed cases"));
  for (int index = 0; index < count; ++index) {
    LATENTKV_TRY(check_kernel(fixed[index], backend, *graph_runner, result));
  }
  // These fill the whole GPU, so a run too short for all the fixed cases leaves them out.
  if (count < std::ssize(fixed)) return {};
  print_note("checking batch invariance in batches that fill the GPU");
  LATENTKV_TRY(conformance::check_merge_order(CacheFormat::f32, backend));
  return conformance::check_merge_order(CacheFormat::bf16, backend);
}

Result<std::vector<BackendResult>> run_checks(const SelftestOptions& options,
                                              const std::vector<BackendPtr>& backends) {
  print_note(concat("checking ", options.cases, " cases from seed ", options.seed));
  LATENTKV_ASSIGN(const auto errors, conformance::run_suite(options.seed, options.cases, backends));
  std::vector<BackendResult> results(backends.size());
  for (std::size_t index = 0; index < backends.size(); ++index) {
    results[index].errors = errors[index];
    if (!backends[index]->is_device()) continue;
    LATENTKV_TRY(check_gpu(options, backends[index], results[index]));
  }
  return results;
}

Status list_instruction_sets(const std::string& backend) {
  LATENTKV_ASSIGN(const std::vector<std::string> sets, instruction_sets(backend));
  for (const std::string& set : sets) {
    print_line(set);
  }
  return {};
}

Status selftest(const SelftestOptions& options) {
  if (options.list) return list_instruction_sets(options.backend.backend);
  LATENTKV_ASSIGN(const std::vector<BackendPtr> backends, backends_to_test(options));
  const auto results = run_checks(options, backends);
  if (!results.ok() && options.json) {
    print_json({{"passed", false}, {"error", results.status().message()}});
  }
  LATENTKV_TRY(results.status());
  report(options, backends, *results);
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
  command.add_string("--instruction-set", options->instruction_set,
                     "Check this one alone (default: each that this machine runs)");
  command.add_flag("--list", options->list, "Only print the instruction sets, one to a line");
  command.exclude("--list", "--json");
  command.set_action([options] { return selftest(*options); });
}

}  // namespace latentkv::cli
