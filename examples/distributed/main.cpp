// Runs MLA over the ranks of an MPI job, split by heads or by context, and compares the result with
// one process's.
#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "common/relative_error.hpp"
#include "context_parallel.hpp"
#include "latentkv/cpu.hpp"
#include "program/json.hpp"
#include "program/memory_limit.hpp"
#include "program/output.hpp"
#include "tensor_parallel.hpp"

namespace distributed {
namespace {

/// The limit on the relative L2 error, at `exact` precision.
constexpr double kTolerance = 1e-5;

struct Options {
  Workload workload;
  std::string split = "heads";
  int block_size = 16;
  int hidden_size = 1024;
  CacheFormat cache = CacheFormat::bf16;
  int threads = 1;
  bool json = false;

  PlanOptions plan() const {
    PlanOptions options = workload.capacities();
    options.cache_format = cache;
    return options;
  }
};

/// The lists have an entry for each rank.
struct Report {
  std::int64_t tokens = 0;
  double error = 0;  ///< On rank 0: the maximum over all steps.
  std::vector<std::int64_t> heads;
  std::vector<std::int64_t> cached_tokens;
  std::vector<std::int64_t> all_reduce_bytes_per_token;
  std::vector<std::int64_t> all_to_all_bytes_per_token;
};

/// MPI counts a message's values in an int.
Status check_message_sizes(const Options& options, const AttentionDims& dims) {
  const int tokens = options.plan().max_query_tokens;
  const int max_width = std::max(dims.hidden_size, dims.num_heads * (dims.v_head_dim + 1));
  const int max_tokens = std::numeric_limits<int>::max() / max_width;
  if (tokens <= max_tokens) return {};
  return {StatusCode::invalid_argument, "a step has " + std::to_string(tokens) +
                                            " tokens, but an MPI message holds at most " +
                                            std::to_string(max_tokens) + "; lower --chunk"};
}

/// Checks one rank's memory. Other ranks on the same machine are not counted.
Status check_memory(const Options& options, const AttentionDims& dims) {
  constexpr double kBf16Bytes = 2;
  constexpr double kRowCopies = 6;  // Queries, states, and two workspaces with two arrays each.
  const double head_weights = 1.0 * (dims.qk_nope_head_dim + dims.v_head_dim) * dims.kv_lora_rank +
                              1.0 * dims.v_head_dim * dims.hidden_size;
  const double rows = static_cast<double>(options.plan().max_query_tokens) * dims.num_heads;
  return cli::check_memory({{"weights", kBf16Bytes * dims.num_heads * head_weights},
                            {"one step", kRowCopies * rows * dims.kv_lora_rank * sizeof(float)}});
}

/// This rank's shard of each sequence.
Result<std::vector<ContextShard>> context_shards(const Options& options, const World& world) {
  std::vector<ContextShard> shards;
  for (const int prompt : options.workload.prompts) {
    LATENTKV_ASSIGN(
        const ContextShard shard,
        options.split == "contiguous"
            ? ContextShard::contiguous(world.rank(), world.size(), prompt)
            : ContextShard::interleaved(world.rank(), world.size(), options.block_size));
    shards.push_back(shard);
  }
  return shards;
}

/// Runs every step through `parallel`. Rank 0 also runs it alone, with all heads and the whole
/// cache under the causal mask.
template <class Parallel>
Result<Report> compare(const Options& options, const World& world, const Module& module,
                       Result<Parallel> parallel) {
  LATENTKV_TRY(parallel.status());
  std::optional<LocalAttention> alone;
  if (world.rank() == 0) {
    LATENTKV_ASSIGN(alone, LocalAttention::create(module, module.all_heads(), options.plan()));
  }
  Report report;
  const auto run_step = [&](const WorkloadStep& step) -> Status {
    report.tokens += step.tokens();
    LATENTKV_ASSIGN(const std::vector<float> output, parallel->forward(step));
    if (!alone) return {};
    LATENTKV_ASSIGN(const std::vector<float> expected, alone->forward(step));
    const double error = example::relative_error(output, expected);
    if (std::isnan(error) || error > report.error) report.error = error;
    return {};
  };
  const AttentionDims& dims = module.dims();
  LATENTKV_TRY(options.workload.for_each_step(dims.qk_head_dim(), dims.head_size(), run_step));
  report.heads = world.all_gather(parallel->heads());
  report.cached_tokens = world.all_gather(parallel->cached_tokens());
  report.all_reduce_bytes_per_token =
      world.all_gather(world.traffic().all_reduce_bytes / report.tokens);
  report.all_to_all_bytes_per_token =
      world.all_gather(world.traffic().all_to_all_bytes / report.tokens);
  return report;
}

Result<Report> run_split(const Options& options, World& world, const Module& module) {
  if (options.split == "heads") {
    return compare(options, world, module, TensorParallel::create(world, module, options.plan()));
  }
  LATENTKV_ASSIGN(const std::vector<ContextShard> shards, context_shards(options, world));
  return compare(options, world, module,
                 ContextParallel::create(world, module, options.plan(), shards));
}

void print(const Options& options, const Report& report) {
  if (options.json) {
    return cli::print_json({{"tokens", report.tokens},
                            {"rel_error", report.error},
                            {"heads", report.heads},
                            {"cached_tokens", report.cached_tokens},
                            {"all_reduce_bytes_per_token", report.all_reduce_bytes_per_token},
                            {"all_to_all_bytes_per_token", report.all_to_all_bytes_per_token}});
  }
  std::vector<std::vector<std::string>> rows = {
      {"rank", "heads", "cached tokens", "all-reduce bytes a token", "all-to-all bytes a token"}};
  for (std::size_t rank = 0; rank < report.heads.size(); ++rank) {
    rows.push_back({std::to_string(rank), std::to_string(report.heads[rank]),
                    std::to_string(report.cached_tokens[rank]),
                    std::to_string(report.all_reduce_bytes_per_token[rank]),
                    std::to_string(report.all_to_all_bytes_per_token[rank])});
  }
  cli::print_table(rows);
  cli::print_line("error against one process: " + cli::format_number(report.error, 2));
}

Status run(const Options& options) {
  LATENTKV_ASSIGN(const AttentionConfig config, options.workload.config(options.hidden_size));
  LATENTKV_TRY(check_message_sizes(options, config.dims()));
  LATENTKV_TRY(check_memory(options, config.dims()));
  LATENTKV_ASSIGN(const BackendPtr backend, cpu_backend({.threads = options.threads}));
  LATENTKV_ASSIGN(const Module module, Module::create(backend, config));

  // Only this thread calls MPI. A rank that fails from here on exits without finalising, and the
  // launcher then ends the ranks that wait for it.
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  World world;
  LATENTKV_ASSIGN(const Report report, run_split(options, world, module));
  MPI_Finalize();

  if (world.rank() == 0) print(options, report);
  if (report.error <= kTolerance) return {};
  return {StatusCode::invalid_argument,
          "the error against one process exceeds " + cli::format_number(kTolerance, 1)};
}

}  // namespace
}  // namespace distributed

int main(int argc, char** argv) {
  distributed::Options options;
  latentkv::cli::Command command(
      "distributed", "Tensor and context parallelism over MPI. Start it with mpirun -n RANKS.");
  command.add_choice("--split", options.split, {"heads", "contiguous", "interleaved"},
                     "What to shard: the heads, or the cache in contiguous ranges or in blocks");
  command.add_int("--block", options.block_size, 1, 65'536, "Positions in an interleaved block");
  options.workload.declare(command);
  command.add_int("--hidden", options.hidden_size, 1, 65'536, "The hidden size");
  command.add_cache_format("--cache", options.cache, "The cache's format");
  command.add_int("--threads", options.threads, 1, latentkv::kMaxWorkers, "Threads of each rank");
  command.add_flag("--json", options.json, "Print one JSON object");
  command.set_action([&] { return distributed::run(options); });
  return command.run(argc, argv);
}
