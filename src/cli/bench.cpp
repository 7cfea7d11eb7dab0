// latentkv bench: times one attention call, beside the machine's own limit.
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "commands.hpp"
#include "graph_runners.hpp"
#include "program/backends.hpp"
#include "program/json.hpp"
#include "program/memory_limit.hpp"
#include "program/messages.hpp"
#include "program/output.hpp"
#include "timing/device_timing.hpp"
#include "timing/machine_limits.hpp"
#include "timing/timed_attention.hpp"

namespace latentkv::cli {
namespace {

using benchmark::median;
using benchmark::now;

struct BenchOptions {
  BackendOptions backend;
  benchmark::Workload workload;
  std::optional<CacheFormat> extra_format;
  double seconds = 1.0;
  bool json = false;
};

struct Timing {
  double call_seconds;
  int calls;
  double peak_flops = 0;             ///< CPU only: one core's FMA peak.
  double copy_bytes_per_second = 0;  ///< GPU only: the bandwidth of a copy.
};

/// Alternates calls with FMA loops, so that a change of clock speed or load affects both equally.
Result<Timing> measure_on_cpu(benchmark::TimedAttention& attention, double seconds) {
  constexpr int kMinRounds = 3;
  constexpr double kRoundSeconds = 0.02;
  LATENTKV_TRY(attention.run());
  std::vector<double> calls;
  std::vector<double> peaks;
  for (const double end = now() + seconds; now() < end || peaks.size() < kMinRounds;) {
    const double round_start = now();
    const double operations = benchmark::run_fma_loop();
    peaks.push_back(operations / (now() - round_start));
    do {
      const double start = now();
      LATENTKV_TRY(attention.run());
      calls.push_back(now() - start);
    } while (now() < round_start + kRoundSeconds);
  }
  return Timing{median(calls), static_cast<int>(calls.size()), median(peaks)};
}

Result<Timing> measure(benchmark::TimedAttention& attention, const Backend& backend,
                       const BenchOptions& options) {
  if (!backend.is_device()) return measure_on_cpu(attention, options.seconds);
  LATENTKV_ASSIGN(const GraphRunnerPtr graph_runner, make_graph_runner(options.backend.backend));
  LATENTKV_ASSIGN(const benchmark::DeviceTiming timing,
                  benchmark::time_on_device(attention, backend, *graph_runner, options.seconds));
  return Timing{.call_seconds = timing.call_seconds,
                .calls = timing.calls,
                .copy_bytes_per_second = timing.copy_bytes_per_second};
}

void report(const benchmark::TimedAttention& attention, const Backend& backend,
            const Timing& timing, double error, bool json) {
  const Plan& plan = attention.plan();
  const int threads = plan.options().max_workers;
  const double milliseconds = timing.call_seconds * 1e3;
  const double gflops = attention.operations() / timing.call_seconds / 1e9;
  const double gbytes = attention.cache_bytes() / timing.call_seconds / 1e9;
  const double peak = timing.peak_flops / 1e9;
  const double copy = timing.copy_bytes_per_second / 1e9;
  if (json) {
    Json figures = {{"kernel", plan.kernel_name()},
                    {"median_ms", milliseconds},
                    {"gflops", gflops},
                    {"gbytes_per_s", gbytes},
                    {"rel_error", error},
                    {"backend", backend.name()},
                    {"cache", to_string(plan.options().cache_format)},
                    {"calls", timing.calls},
                    {"workspace_bytes", plan.workspace_bytes()}};
    if (backend.is_device()) {
      figures["copy_gbytes_per_s"] = copy;
    } else {
      figures["threads"] = threads;
      figures["precision"] = to_string(plan.options().precision);
      figures["core_fma_peak_gflops"] = peak;
    }
    return print_json(figures);
  }
  std::string runner = concat(threads, threads == 1 ? " thread" : " threads");
  std::string arithmetic = concat(format_number(gflops, 4), " GFLOP/s; one core's f32 FMA peak is ",
                                  format_number(peak, 4));
  std::string read = concat(format_number(gbytes, 4), " GB/s");
  if (backend.is_device()) {
    runner = backend.name();
    arithmetic = concat(format_number(gflops / 1e3, 4), " TFLOP/s");
    read += concat(": ", format_number(100 * gbytes / copy, 3), "% of a copy's ",
                   format_number(copy, 4));
  }
  print_table(
      {{"kernel", concat(plan.kernel_name(), ", ", to_string(plan.options().cache_format),
                         " cache, ", runner)},
       {"median", concat(format_number(milliseconds, 4), " ms over ", timing.calls, " calls")},
       {"arithmetic", arithmetic},
       {"cache read", read},
       {"workspace", format_bytes(static_cast<double>(plan.workspace_bytes()))},
       {"error", concat(format_number(error, 2), " relative to the reference")}});
}

Status bench(const BenchOptions& options) {
  benchmark::Workload workload = options.workload;
  workload.format = options.backend.cache;
  workload.extra_format = options.extra_format;
  workload.precision = options.backend.precision();
  LATENTKV_ASSIGN(const BackendPtr backend, options.backend.make());
  LATENTKV_ASSIGN(const conformance::ProblemSpec spec, benchmark::describe(workload));
  LATENTKV_TRY(
      check_memory({{"cache, queries and outputs", conformance::Problem::memory_needed(spec)}}));
  LATENTKV_ASSIGN(auto attention, benchmark::TimedAttention::create(spec, backend));
  LATENTKV_ASSIGN(const Timing timing, measure(attention, *backend, options));
  LATENTKV_ASSIGN(const double error, attention.sampled_error());
  report(attention, *backend, timing, error, options.json);
  return {};
}

}  // namespace

void add_bench_command(Command& program) {
  constexpr int kMaxSequences = 1 << 16;
  const auto options = std::make_shared<BenchOptions>();
  benchmark::Workload& workload = options->workload;
  Command& command = program.add_subcommand("bench", "Time one attention call over shuffled pages");
  command.add_int("--heads", workload.heads, 1, kMaxHeads, "Query heads");
  command.add_int("--context", workload.context, 1, kMaxKvLength, "Cached tokens of each sequence");
  command.add_int("--queries", workload.queries, 1, kMaxKvLength, "Query tokens of each sequence");
  command.add_int("--batch", workload.batch, 1, kMaxSequences, "Sequences");
  command.add_int("--min-context", workload.min_context, 1, kMaxKvLength,
                  "Make the batch ragged, with lengths from this to --context");
  command.add_int("--prefill", workload.prefill, 1, kMaxKvLength,
                  "Time causal expanded attention over this many tokens instead of decode");
  command.add_int("--sparse", workload.sparse, 1, 1 << 20, "Attend to this many random slots");
  command.add_int("--extra", workload.extra, 1, 1 << 20,
                  "Also attend to this many random slots of a second cache, as DeepSeek-V4 does");
  command.add_cache_format("--extra-cache", options->extra_format,
                           "Format of the second cache (default: as --cache)");
  command.need("--extra", "--sparse");
  command.need("--extra-cache", "--extra");
  command.add_int("--latent", workload.latent, 1, kMaxHeadWidth, "Width of the latent");
  command.add_int("--rope", workload.rope, 0, kMaxHeadWidth, "Width of the rope part");
  command.add_int("--page-size", workload.page_size, 1, 1 << 20, "Tokens in a page");
  command.add_int("--kv-heads", workload.kv_heads, 1, kMaxHeads,
                  "Time GQA with this many KV heads of width 128 instead of MLA");
  command.add_int("--sink-lead", workload.sink_lead, 1, 1000,
                  "Use peaked logits: a sink and local keys, this far above a flat tail");
  command.add_flag("--bf16-queries", workload.bf16_queries, "Pass bf16 queries, not f32 ones");
  command.add_flag("--invariant", workload.batch_invariant, "Use batch-invariant mode");
  options->backend.declare(command);
  command.add_double("--seconds", options->seconds, 0, 3600, "How long to measure");
  command.add_flag("--json", options->json, "Print one JSON object");
  for (const char* decode_only : {"--context", "--queries", "--min-context", "--latent"}) {
    command.exclude("--prefill", decode_only);
  }
  command.exclude("--kv-heads", "--latent");
  command.exclude("--kv-heads", "--rope");
  command.set_action([options] { return bench(*options); });
}

}  // namespace latentkv::cli
