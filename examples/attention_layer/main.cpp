// Runs one attention module of a model over a sequence, and checks it against the reference.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/attention_module.hpp"
#include "common/model_files.hpp"
#include "common/options.hpp"
#include "common/relative_error.hpp"
#include "latentkv/cache/footprint.hpp"
#include "module_choice.hpp"
#include "program/json.hpp"
#include "program/memory_limit.hpp"
#include "program/output.hpp"

namespace example {
namespace {

using namespace latentkv;

struct Options {
  CommonOptions common;
  std::string module;
  int layer = -1;
  std::string input;
  std::string output;
  int tokens = 16;
  int ranks = 1;
  bool no_reference = false;
};

struct Sequence {
  int tokens = 0;
  std::vector<float> values;  ///< [tokens, the module's input width]
};

struct Outcome {
  std::vector<float> output;  ///< [tokens, hidden]
  std::string kernel;
};

Result<Sequence> read_input(const std::string& path, int width) {
  LATENTKV_ASSIGN(const Checkpoint file, Checkpoint::open(path));
  LATENTKV_ASSIGN(const StoredTensor stored, file.stored("attn_input"));
  const std::int64_t tokens = stored.shape.empty() ? 0 : stored.shape.front();
  if (tokens < 1 || tokens > kMaxTokens) {
    return invalid(path, ": tensor 'attn_input' has ", tokens, " tokens, expected 1 to ",
                   kMaxTokens);
  }
  LATENTKV_ASSIGN(std::vector<float> values, load_floats(file, "attn_input", {tokens, width}));
  return Sequence{static_cast<int>(tokens), std::move(values)};
}

/// Values of variance 1, as a layer's input norm leaves them.
Result<Sequence> draw_input(int tokens, int width, std::uint64_t seed) {
  // A dummy matrix's variance is 1 / columns, so this one has a single column.
  const TensorShape shape = {std::int64_t{tokens} * width, 1};
  LATENTKV_ASSIGN(std::vector<float> values,
                  load_floats(DummyWeights(DType::f32, seed), "attn_input.weight", shape));
  return Sequence{tokens, std::move(values)};
}

Status check_request_fits(const Options& options, const AttentionConfig& config,
                          const ModelWeights& weights, int tokens) {
  constexpr double kSequenceCopies = 4;  // The input, a shard's output, and the two results.
  LATENTKV_ASSIGN(const ModelArchConfig model, ModelArchConfig::create({{config}}));
  LATENTKV_ASSIGN(const CacheFootprint footprint,
                  CacheFootprint::create(model, options.common.backend.cache));
  const double values = static_cast<double>(tokens) * config.fields().input_width();
  return latentkv::cli::check_memory(
      {{"weights", weights.resident_bytes(count_weights(config)) * options.ranks},
       {"cache", static_cast<double>(footprint.bytes(tokens).value_or(INT64_MAX))},
       {"input and output", kSequenceCopies * sizeof(float) * values}});
}

/// Runs `input` through the module with an empty cache, in steps of the given sizes.
Result<Outcome> run_shard(const BackendPtr& backend, const AttentionModule::Weights& weights,
                          const CommonOptions& options, const Sequence& input,
                          const std::vector<int>& steps) {
  const int max_step_tokens = *std::max_element(steps.begin(), steps.end());
  LATENTKV_ASSIGN(const AttentionModule module,
                  AttentionModule::create(backend, weights,
                                          options.layer_options(max_step_tokens, input.tokens)));
  LATENTKV_TRY(
      latentkv::cli::check_memory({{"workspace", static_cast<double>(module.workspace_bytes())}}));
  LATENTKV_ASSIGN(const Buffer workspace, backend->allocate(module.workspace_bytes()));
  LATENTKV_ASSIGN(const ModelArchConfig model, ModelArchConfig::create({{module.config()}}));
  CacheOptions cache_options = options.cache_options(input.tokens);
  cache_options.trim_windows = true;
  cache_options.max_sequences = 1;
  cache_options.max_step_tokens = max_step_tokens;
  LATENTKV_ASSIGN(PagedCache cache, PagedCache::create(backend, model, cache_options));
  const SequenceId sequence = cache.add_sequence();

  const std::size_t input_width = module.config().fields().input_width();
  const std::size_t hidden = model.hidden_size();
  Outcome outcome{std::vector<float>(input.tokens * hidden), std::string(module.kernel_name())};
  std::size_t done = 0;
  Step step(backend);
  for (const int tokens : steps) {
    LATENTKV_TRY(step.begin(cache, sequence, tokens, input.tokens));
    LATENTKV_TRY(step.forward(
        module, 0, std::span(input.values).subspan(done * input_width, tokens * input_width),
        std::span(outcome.output).subspan(done * hidden, tokens * hidden), workspace.span()));
    done += tokens;
  }
  return outcome;
}

/// Adds up the shards' outputs, as an all-reduce between tensor-parallel ranks would.
Result<Outcome> run_shards(const BackendPtr& backend,
                           const std::vector<AttentionModule::Weights>& shards,
                           const CommonOptions& options, const Sequence& input, int prefill) {
  const std::vector<int> steps = step_sizes(input.tokens, prefill, options.chunk);
  Outcome sum;
  for (const AttentionModule::Weights& shard : shards) {
    LATENTKV_ASSIGN(const Outcome part, run_shard(backend, shard, options, input, steps));
    sum.output.resize(part.output.size());
    std::transform(part.output.begin(), part.output.end(), sum.output.begin(), sum.output.begin(),
                   std::plus());
    sum.kernel = part.kernel;
  }
  return sum;
}

/// The relative L2 error against the double-precision back end, with the same cache format. The
/// reference prefills the whole sequence, so the comparison covers the split into steps too.
Result<double> error_against_reference(const std::vector<AttentionModule::Weights>& shards,
                                       CommonOptions options, const Sequence& input,
                                       const std::vector<float>& output) {
  LATENTKV_ASSIGN(const BackendPtr reference,
                  cli::make_backend("reference", options.backend.threads));
  options.chunk = CommonOptions().chunk;
  options.form = "auto";
  LATENTKV_ASSIGN(const Outcome expected,
                  run_shards(reference, shards, options, input, input.tokens));
  return relative_error(output, expected.output);
}

Status check_finite(const std::vector<float>& output, int hidden) {
  const auto found =
      std::find_if(output.begin(), output.end(), [](float value) { return !std::isfinite(value); });
  if (found == output.end()) return {};
  return invalid("the output of token ", (found - output.begin()) / hidden,
                 " is not finite; the input or the weights hold NaN, infinity or values too large");
}

Result<std::vector<AttentionModule::Weights>> load_shards(const ModuleChoice& module,
                                                          const ModelWeights& weights, int ranks) {
  std::vector<AttentionModule::Weights> shards;
  for (int rank = 0; rank < ranks; ++rank) {
    LATENTKV_ASSIGN(
        AttentionModule::Weights shard,
        AttentionModule::load(module.config, weights, module.prefix, weights.options(rank, ranks)));
    shards.push_back(std::move(shard));
  }
  return shards;
}

void print_report(const Options& options, const ModuleChoice& module, int tokens,
                  const std::string& kernel, std::optional<double> error) {
  const AttentionDims& dims = module.config.dims();
  const CacheFormat format = options.common.backend.cache;
  const std::string_view precision = to_string(options.common.backend.precision());
  if (options.common.json) {
    cli::print_json({{"module", module.prefix},
                     {"kind", to_string(dims.kind())},
                     {"num_heads", dims.num_heads},
                     {"head_size", dims.head_size()},
                     {"tokens", tokens},
                     {"cache", to_string(format)},
                     {"precision", precision},
                     {"kernel", kernel},
                     {"rel_error", cli::or_null(error)}});
    return;
  }
  cli::print_table(
      {{"module", module.prefix},
       {"attention", concat(to_string(dims.kind()), ", ", dims.num_heads, " heads, head size ",
                            dims.head_size())},
       {"tokens", concat(tokens)},
       {"kernel", concat(kernel, " (", to_string(format), " cache, ", precision, ")")},
       {"error against the reference", error ? cli::format_number(*error, 2) : "not measured"}});
}

Status run(const Options& options) {
  const CommonOptions& common = options.common;
  LATENTKV_ASSIGN(const BackendPtr backend, common.backend.make());
  LATENTKV_ASSIGN(const ConfigFile config, read_config(common));
  LATENTKV_ASSIGN(const ModelWeights weights, ModelWeights::open(common, config.keys));
  LATENTKV_ASSIGN(const ModuleChoice module,
                  options.module.empty() ? module_in_layer(config.arch, weights, options.layer)
                                         : module_named(config.arch, options.module));
  LATENTKV_TRY(check_runnable(module.config));
  LATENTKV_TRY(check_runs_alone(module));
  LATENTKV_TRY(module.config.shard(options.ranks).status());

  const int hidden = config.arch.hidden_size();
  const int input_width = module.config.fields().input_width();
  Sequence input{options.tokens};
  if (!options.input.empty()) {
    LATENTKV_ASSIGN(input, read_input(options.input, input_width));
  }
  LATENTKV_TRY(check_request_fits(options, module.config, weights, input.tokens));
  if (options.input.empty()) {
    LATENTKV_ASSIGN(input, draw_input(input.tokens, input_width, common.seed));
  }

  LATENTKV_ASSIGN(const auto shards, load_shards(module, weights, options.ranks));
  const int prefill = common.prefill >= 0 ? common.prefill : input.tokens * 3 / 4;
  LATENTKV_ASSIGN(const Outcome outcome, run_shards(backend, shards, common, input, prefill));
  LATENTKV_TRY(check_finite(outcome.output, hidden));
  std::optional<double> error;
  if (!options.no_reference) {
    LATENTKV_ASSIGN(error, error_against_reference(shards, common, input, outcome.output));
  }
  if (!options.output.empty()) {
    const NamedTensor tensor{"attn_output",
                             {DType::f32, {input.tokens, hidden}, outcome.output.data()}};
    LATENTKV_TRY(write_safetensors(options.output, {&tensor, 1}));
  }
  print_report(options, module, input.tokens, outcome.kernel, error);
  return {};
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  example::Options options;
  latentkv::cli::Command command(
      "attention_layer",
      "Runs one attention module of a model, and checks it against the reference");
  options.common.declare(command);
  command.require("--model");
  command.add_string("--module", options.module,
                     "The prefix of the module's tensors, such as model.layers.0.self_attn");
  command.add_int("--layer", options.layer, 0, latentkv::kMaxLayers,
                  "The layer to run; by default the first with a KV cache");
  command.add_string(
      "--input", options.input,
      "A safetensors file with attn_input [tokens, hidden]; twice as wide for EAGLE-3");
  command.add_string("--output", options.output, "A safetensors file to write attn_output to");
  command.add_int("--tokens", options.tokens, 1, example::kMaxTokens,
                  "The tokens to draw when there is no --input");
  command.add_int("--tp", options.ranks, 1, latentkv::kMaxHeads,
                  "Load this many shards of the heads, run each, and add up their outputs");
  command.add_flag("--no-reference", options.no_reference, "Skip the slow comparison");
  command.exclude("--module", "--dummy-weights");
  command.exclude("--module", "--layer");
  command.exclude("--input", "--tokens");
  command.set_action([&] { return example::run(options); });
  return command.run(argc, argv);
}
