// Generates text with a DeepSeek-style model. This file holds options and reports; decoder.cpp is
// the part that an engine author would write.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>
#include <vector>

#include "common/model_files.hpp"
#include "common/options.hpp"
#include "decoder.hpp"
#include "generation.hpp"
#include "latentkv/cache/footprint.hpp"
#include "program/json.hpp"
#include "program/memory_limit.hpp"
#include "program/output.hpp"
#include "tokens.hpp"

namespace example {
namespace {

using namespace latentkv;

constexpr int kDefaultNewBytes = 176;
constexpr int kDefaultNewIds = 16;

struct Options {
  CommonOptions common{.model = DEFAULT_MODEL};
  int layers = 0;  ///< 0: all.
  std::string prompt = "And it came to pass";
  bool prompt_was_given = false;
  std::vector<int> ids;
  int new_tokens = -1;  ///< -1: one of the defaults above.
  double temperature = 0;
  double top_p = 1;
  std::string logits;
  std::string perplexity;
  int window = 256;
};

/// The prompt, and the context length that it and its continuation need.
struct Request {
  std::vector<int> ids;
  bool is_text = false;
  int new_tokens = 0;
  int context = 0;
  PrefillOptions prefill{};

  int max_step_tokens() const {
    const int given = std::min(static_cast<int>(ids.size()), context);
    return std::max(std::min({given, prefill.tokens, prefill.chunk}), 1);
  }
};

Result<std::vector<int>> given_ids(const Options& options, int vocab_size) {
  if (!options.ids.empty()) return options.ids;
  const bool reads_text = options.prompt_was_given || !options.perplexity.empty();
  if (vocab_size != kByteVocabulary && !reads_text) return std::vector{0, 1 % vocab_size};
  if (vocab_size != kByteVocabulary && !options.common.dummy_weights) {
    return unsupported("vocab_size is ", vocab_size, ", expected ", kByteVocabulary,
                       " for text: this example has no tokenizer, so pass --ids");
  }
  if (!options.perplexity.empty()) return read_bytes_as_ids(options.perplexity);
  if (options.prompt.empty()) return invalid("--prompt is empty, expected at least one byte");
  return bytes_as_ids(options.prompt);
}

Result<Request> make_request(const Options& options, int vocab_size) {
  Request request;
  LATENTKV_ASSIGN(request.ids, given_ids(options, vocab_size));
  for (const int id : request.ids) {
    if (id >= vocab_size) return invalid("token id is ", id, ", expected 0 to ", vocab_size - 1);
  }
  const int length = static_cast<int>(request.ids.size());
  const bool measures_perplexity = !options.perplexity.empty();
  request.is_text = vocab_size == kByteVocabulary && options.ids.empty();
  request.new_tokens = options.new_tokens;
  if (options.new_tokens < 0)
    request.new_tokens = request.is_text ? kDefaultNewBytes : kDefaultNewIds;
  request.context =
      measures_perplexity ? std::min(options.window, length) : length + request.new_tokens;
  request.prefill = {.tokens = options.common.prefill < 0 ? length : options.common.prefill,
                     .chunk = options.common.chunk,
                     .keep_all_logits = measures_perplexity || !options.logits.empty()};
  return request;
}

Status check_request_fits(const Request& request, const ModelArchConfig& arch,
                          const DecoderConfig& config, const ModelWeights& weights,
                          CacheFormat format) {
  LATENTKV_ASSIGN(const CacheFootprint footprint, CacheFootprint::create(arch, format));
  const double context = request.context;
  const double logit_rows = request.prefill.keep_all_logits ? context : 1;
  const double step_width = 3.0 * config.hidden_size + 2.0 * config.intermediate_size;
  const double values = logit_rows * config.vocab_size + request.max_step_tokens() * step_width;
  return latentkv::cli::check_memory(
      {{"weights", weights.resident_bytes(Decoder::count_weights(arch, config))},
       {"cache", context * static_cast<double>(footprint.bytes_per_token())},
       {"activations", values * sizeof(float)}});
}

/// The bytes per token if every head's keys and values were cached, at the same bytes per value.
double expanded_bytes_per_token(const ModelArchConfig& arch, const PagedCache& cache) {
  double bytes = static_cast<double>(cache.stats().bytes_per_token);
  for (int layer = 0; layer < arch.num_layers(); ++layer) {
    const AttentionDims& dims = arch.attentions()[layer].dims();
    if (dims.kind() != AttentionKind::mla) continue;
    const double row = static_cast<double>(cache.views()[layer].layout.row_bytes());
    const double values =
        dims.num_heads * static_cast<double>(dims.qk_head_dim() + dims.value_dim());
    const bool shares_rows = arch.attentions()[layer].fields().shares_cache;
    bytes += row * values / dims.head_size() - (shares_rows ? 0 : row);
  }
  return bytes;
}

Status write_logits(const std::string& path, const Generated& generated, std::int64_t vocab_size) {
  const auto rows = [&](const std::vector<float>& logits) {
    return Tensor{DType::f32, {std::ssize(logits) / vocab_size, vocab_size}, logits.data()};
  };
  std::vector<NamedTensor> tensors = {{"logits", rows(generated.prompt_logits)}};
  if (!generated.ids.empty()) tensors.push_back({"generated_logits", rows(generated.new_logits)});
  return write_safetensors(path, tensors);
}

void print_now(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

void print_report(const Options& options, const Request& request, const Generated& generated,
                  std::string_view kernel, const CacheStats& stats, double expanded_per_token) {
  const CacheFormat format = options.common.backend.cache;
  const std::string_view precision = to_string(options.common.backend.precision());
  const std::int64_t bytes = stats.num_tokens * stats.bytes_per_token;
  const double expanded_bytes = static_cast<double>(stats.num_tokens) * expanded_per_token;
  if (options.common.json) {
    cli::Json report;
    report["generated_ids"] = generated.ids;
    if (request.is_text) report["text"] = std::string(generated.ids.begin(), generated.ids.end());
    report["kernel"] = kernel;
    report["cache"] = to_string(format);
    report["precision"] = precision;
    report["prefill_tokens_per_s"] = generated.prefill_tokens_per_s;
    report["decode_tokens_per_s"] = cli::or_null(generated.decode_tokens_per_s);
    report["cache_bytes"] = bytes;
    report["expanded_cache_bytes"] = static_cast<std::int64_t>(expanded_bytes);
    cli::print_json(report);
    return;
  }
  const auto speed = [](std::size_t tokens, double rate) {
    const std::string number = rate < 100 ? cli::format_number(rate, 3) : concat(std::lround(rate));
    return concat(tokens, " tokens, ", number, " tokens/s");
  };
  print_now("\n\n");
  cli::print_table(
      {{"prefill", speed(request.ids.size(), generated.prefill_tokens_per_s)},
       {"decode", speed(generated.ids.size(), generated.decode_tokens_per_s.value_or(0))},
       {"kernel", concat(kernel, " (", precision, ")")},
       {"cache",
        concat(cli::format_bytes(static_cast<double>(bytes)), " in ", to_string(format),
               "; expanded keys and values would take ", cli::format_bytes(expanded_bytes))}});
}

Status continue_prompt(const Options& options, const Request& request, const ModelArchConfig& arch,
                       Decoder& decoder, PagedCache& cache) {
  const auto show = [&](int id) {
    if (!options.common.json) print_now(request.is_text ? byte_as_text(id) : concat(id, " "));
  };
  if (request.is_text) std::for_each(request.ids.begin(), request.ids.end(), show);
  const Sampler sampler(options.temperature, options.top_p, options.common.seed);
  LATENTKV_ASSIGN(const Generated generated, generate(decoder, cache, request.ids, request.prefill,
                                                      request.new_tokens, sampler, show));
  if (!options.logits.empty()) {
    LATENTKV_TRY(write_logits(options.logits, generated, decoder.vocab_size()));
  }
  print_report(options, request, generated, decoder.kernel_name(), cache.stats(),
               expanded_bytes_per_token(arch, cache));
  return {};
}

Status report_perplexity(const Options& options, const Request& request, Decoder& decoder,
                         PagedCache& cache) {
  constexpr int kDigits = 6;
  LATENTKV_ASSIGN(const double result,
                  perplexity(decoder, cache, request.ids, request.context, request.prefill));
  if (options.common.json) {
    cli::print_json({{"perplexity", result}, {"kernel", decoder.kernel_name()}});
  } else {
    cli::print_table({{"perplexity for each byte", cli::format_number(result, kDigits)},
                      {"kernel", std::string(decoder.kernel_name())}});
  }
  return {};
}

Status run(const Options& options) {
  const CommonOptions& common = options.common;
  LATENTKV_ASSIGN(const BackendPtr backend, common.backend.make());
  if (is_gguf(common.model) && !common.dummy_weights) {
    return unsupported("this example's decoder lacks GGUF's names for embeddings and experts. ",
                       "attention_layer runs the model's attention alone");
  }

  // The config is checked in full before any weight is loaded.
  LATENTKV_ASSIGN(const ConfigFile file, read_config(common));
  const int layers = options.layers == 0 ? file.arch.num_layers() : options.layers;
  if (layers > file.arch.num_layers()) {
    return invalid("--layers is ", layers, ", expected 1 to ", file.arch.num_layers());
  }
  LATENTKV_ASSIGN(const DecoderConfig config, read_decoder_config(file, layers));
  LATENTKV_ASSIGN(const ModelArchConfig arch, file.arch.first_layers(layers));
  LATENTKV_ASSIGN(const Request request, make_request(options, config.vocab_size));
  LATENTKV_ASSIGN(const ModelWeights weights, ModelWeights::open(common, file.keys));
  LATENTKV_TRY(check_request_fits(request, arch, config, weights, common.backend.cache));

  const MlaOptions layer_options = common.layer_options(request.max_step_tokens(), request.context);
  LATENTKV_ASSIGN(Decoder decoder, Decoder::load(backend, arch, config, weights, layer_options));
  LATENTKV_ASSIGN(PagedCache cache,
                  PagedCache::create(backend, arch, common.cache_options(request.context)));
  if (!options.perplexity.empty()) return report_perplexity(options, request, decoder, cache);
  return continue_prompt(options, request, arch, decoder, cache);
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  using example::kMaxTokens;
  constexpr double kMaxTemperature = 100;
  example::Options options;
  latentkv::cli::Command command(
      "tiny_deepseek",
      "Generates text with a DeepSeek-style model: by default a small one that reads bytes");
  options.common.declare(command);
  command.add_int("--layers", options.layers, 1, latentkv::kMaxLayers, "Run only the first layers");
  command.add_string("--prompt", options.prompt, "Text, for a model whose tokens are bytes");
  command.add_int_list("--ids", options.ids, 0, kMaxTokens, "The prompt's tokens, such as 1,2,3");
  command.add_int("--new", options.new_tokens, 0, kMaxTokens,
                  "The tokens to generate: by default 176 bytes of text, or 16 ids");
  command.add_double("--temperature", options.temperature, 0, kMaxTemperature, "0 is greedy");
  command.add_double("--top-p", options.top_p, 0, 1,
                     "Sample among the likeliest tokens that together have this probability");
  command.add_string("--logits", options.logits,
                     "A safetensors file to write logits and generated_logits to");
  command.add_string("--perplexity", options.perplexity, "Score this text file instead");
  command.add_int("--window", options.window, 2, kMaxTokens, "The bytes scored as one sequence");
  command.exclude("--prompt", "--ids");
  command.need("--top-p", "--temperature");
  command.need("--window", "--perplexity");
  for (const char* other : {"--prompt", "--ids", "--new", "--temperature", "--logits"}) {
    command.exclude("--perplexity", other);
  }
  command.set_action([&] {
    options.prompt_was_given = command.was_given("--prompt");
    return example::run(options);
  });
  return command.run(argc, argv);
}
