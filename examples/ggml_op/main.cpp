// Runs MLA attention as a custom operator in ggml graphs, beside ggml's own attention.
#include <cmath>
#include <string>

#include "common/relative_error.hpp"
#include "common/workload.hpp"
#include "comparison.hpp"
#include "latentkv/cpu.hpp"
#include "program/json.hpp"
#include "program/memory_limit.hpp"
#include "program/output.hpp"

namespace ggml_example {
namespace {

namespace cli = latentkv::cli;
using example::relative_error;
using example::WorkloadStep;
using latentkv::Precision;

/// The library's bounds on the relative L2 error.
constexpr double kExactTolerance = 1e-5;
constexpr double kFastTolerance = 2e-3;

struct Options {
  example::Workload workload;
  std::string cache = "f16";
  std::string precision = "exact";
  int threads = 2;
  bool json = false;
};

/// Relative L2 errors, each the maximum over all steps.
struct Errors {
  double against_f32 = 0;
  double against_flash = 0;
  double flash_against_f32 = 0;

  void add(const Outputs& outputs) {
    const auto update_max = [](double& max_error, double error) {
      if (std::isnan(error) || error > max_error) max_error = error;
    };
    update_max(against_f32, relative_error(outputs.latentkv, outputs.f32));
    update_max(against_flash, relative_error(outputs.latentkv, outputs.flash));
    update_max(flash_against_f32, relative_error(outputs.flash, outputs.f32));
  }
};

Result<ggml_type> parse_type(const std::string& name) {
  for (int index = 0; index < GGML_TYPE_COUNT; ++index) {
    const char* const known = ggml_type_name(static_cast<ggml_type>(index));
    if (known != nullptr && name == known) return static_cast<ggml_type>(index);
  }
  return Status(latentkv::StatusCode::invalid_argument, "ggml has no type '" + name + "'");
}

Result<latentkv::Plan> make_plan(const Options& options, ggml_type cache_type) {
  latentkv::PlanOptions plan = options.workload.capacities();
  LATENTKV_ASSIGN(plan.cache_format, cache_format_of(cache_type));
  plan.precision = options.precision == "exact" ? Precision::exact : Precision::fast;
  plan.max_workers = options.threads;
  // The back end starts no threads: all the workers are ggml's.
  LATENTKV_ASSIGN(const latentkv::BackendPtr backend, latentkv::cpu_backend({.threads = 1}));
  LATENTKV_ASSIGN(const latentkv::AttentionConfig config, options.workload.config());
  return latentkv::Plan::create(backend, config.shape(), plan);
}

/// Most of the memory goes to ggml's f32 attention: one logit for every head, token and slot.
Status check_memory(const example::Workload& workload, const latentkv::Plan& plan) {
  constexpr double kRowCopies = 10;   // Queries and three outputs, inside and outside ggml.
  constexpr double kCacheCopies = 3;  // The stored cache, its f32 cast and its transpose.
  const double rows = static_cast<double>(plan.options().max_query_tokens) * workload.heads;
  const double slots =
      static_cast<double>(workload.num_sequences()) * workload.max_sequence_length();
  const double row_bytes = 1.0 * (plan.shape().key_dim() + plan.shape().rope_dim()) * sizeof(float);
  return cli::check_memory({{"logits", rows * slots * sizeof(float)},
                            {"queries and outputs", kRowCopies * rows * row_bytes},
                            {"cache", kCacheCopies * slots * row_bytes}});
}

void report(const Options& options, const MlaOp& op, int steps, const Errors& errors) {
  if (options.json) {
    return cli::print_json({{"ggml_version", ggml_version()},
                            {"kernel", op.plan().kernel_name()},
                            {"workers", op.workers()},
                            {"steps", steps},
                            {"rel_error_against_f32", errors.against_f32},
                            {"rel_error_against_flash", errors.against_flash},
                            {"rel_error_of_flash_against_f32", errors.flash_against_f32}});
  }
  cli::print_table(
      {{"ggml", ggml_version()},
       {"kernel", std::string(op.plan().kernel_name())},
       {"ggml threads at work", std::to_string(op.workers())},
       {"steps", std::to_string(steps)},
       {"error against ggml's f32 attention", cli::format_number(errors.against_f32, 2)},
       {"against its flash attention", cli::format_number(errors.against_flash, 2)},
       {"between those two", cli::format_number(errors.flash_against_f32, 2)}});
}

Status run(const Options& options) {
  const example::Workload& workload = options.workload;
  LATENTKV_ASSIGN(const ggml_type cache_type, parse_type(options.cache));
  LATENTKV_ASSIGN(const latentkv::Plan plan, make_plan(options, cache_type));
  LATENTKV_TRY(check_memory(workload, plan));
  MlaOp op(plan);
  LATENTKV_ASSIGN(Comparison comparison,
                  Comparison::create(op, cache_type, workload.num_sequences(),
                                     workload.max_sequence_length(), options.threads));
  Errors errors;
  int steps = 0;
  const int width = plan.shape().key_dim() + plan.shape().rope_dim();
  LATENTKV_TRY(workload.for_each_step(width, width, [&](const WorkloadStep& step) -> Status {
    LATENTKV_ASSIGN(const Outputs outputs, comparison.run(step));
    errors.add(outputs);
    ++steps;
    return {};
  }));
  report(options, op, steps, errors);

  // Flash attention's own error grows with the context, so no one bound suits it.
  const double bound =
      plan.options().precision == Precision::exact ? kExactTolerance : kFastTolerance;
  if (errors.against_f32 <= bound) return {};
  return {latentkv::StatusCode::invalid_argument,
          "the error against ggml's f32 attention exceeds " + cli::format_number(bound, 1)};
}

}  // namespace
}  // namespace ggml_example

int main(int argc, char** argv) {
  ggml_example::Options options;
  latentkv::cli::Command command("ggml_op", "MLA attention as a custom operator in a ggml graph");
  options.workload.declare(command);
  command.add_string("--cache", options.cache, "The cache's ggml type: f32, f16, bf16 or q8_0");
  command.add_choice("--precision", options.precision, {"exact", "fast"},
                     "The kernel's arithmetic");
  command.add_int("--threads", options.threads, 1, GGML_MAX_N_THREADS, "ggml's worker threads");
  command.add_flag("--json", options.json, "Print one JSON object");
  command.set_action([&] { return ggml_example::run(options); });
  return command.run(argc, argv);
}
