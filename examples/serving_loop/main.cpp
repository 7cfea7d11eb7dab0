// Serves a batch of requests the way an engine does, then runs each alone, with the same drafts, on
// one thread and at another page size. In batch-invariant mode every logit has the same bits both
// times.
#include <algorithm>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "engine.hpp"
#include "program/backends.hpp"
#include "program/json.hpp"
#include "program/output.hpp"

namespace serving {
namespace {

namespace cli = latentkv::cli;

constexpr int kMaxQuestionLength = 60;
constexpr int kPageSize = 16;
constexpr int kDraftDepth = 3;
constexpr int kMaxTreeTokens = 1 + DraftTree::kBranches * kDraftDepth;
constexpr EngineOptions kBatched{.max_running = 4, .step_tokens = 48, .draft_depth = kDraftDepth};
constexpr EngineOptions kAlone{.step_tokens = kMaxTreeTokens, .draft_depth = kDraftDepth};

struct Options {
  cli::BackendOptions backend;
  int requests = 6;
  int prefix = 500;
  int new_tokens = 48;
  int seed = 0;
  bool no_invariance = false;
  bool json = false;

  int max_sequence_length() const {
    return prefix + kMaxQuestionLength + new_tokens + kMaxTreeTokens;
  }
};

std::vector<Request> make_requests(const Options& options) {
  std::mt19937 random(options.seed);
  const auto add_random = [&](std::vector<int>& tokens, std::size_t count) {
    std::generate_n(std::back_inserter(tokens), count,
                    [&] { return static_cast<int>(random() % kVocabulary); });
  };
  std::vector<int> prefix;
  add_random(prefix, options.prefix);
  std::vector<Request> requests(options.requests, Request{.tokens = prefix});
  for (Request& request : requests) {
    add_random(request.tokens, 1 + random() % kMaxQuestionLength);
    request.remaining =
        options.new_tokens - static_cast<int>(random() % (options.new_tokens + 1) / 2);
  }
  return requests;
}

Result<EngineCounts> serve(const Options& options, const latentkv::BackendPtr& backend,
                           const EngineOptions& engine_options,
                           const latentkv::CacheOptions& cache_options,
                           std::span<Request> requests) {
  LATENTKV_ASSIGN(Model model,
                  Model::create(backend, {.cache_format = options.backend.cache,
                                          .precision = options.backend.precision(),
                                          .batch_invariant = !options.no_invariance,
                                          .max_sequences = engine_options.max_running,
                                          .max_query_tokens = engine_options.step_tokens,
                                          .max_kv_length = options.max_sequence_length()}));
  LATENTKV_ASSIGN(auto cache, latentkv::PagedCache::create(backend, model.config(), cache_options));
  Engine engine(model, std::move(cache), engine_options);
  LATENTKV_TRY(engine.serve(requests));
  return engine.counts();
}

bool same_bits(const Request& first, const Request& second) {
  return first.tokens == second.tokens && first.logits.size() == second.logits.size() &&
         std::memcmp(first.logits.data(), second.logits.data(),
                     first.logits.size() * sizeof(float)) == 0;
}

void report(const Options& options, const EngineCounts& counts, int identical) {
  const std::vector<std::pair<std::string, int>> figures = {
      {"requests", options.requests},
      {"steps", counts.steps},
      {"steps_mixing_prefill_and_decode", counts.mixed_steps},
      {"most_shared_pages", counts.max_shared_pages},
      {"prompt_tokens_found_in_cache", counts.prefix_tokens},
      {"accepted_drafts", counts.accepted_drafts},
      {"rejected_drafts", counts.rejected_drafts},
      {"accepted_paths_moved", counts.moved_paths},
      {"preemptions", counts.preemptions},
      {"requests_bit_identical_to_running_alone", identical}};
  cli::Json json = cli::Json::object();
  std::vector<std::vector<std::string>> rows;
  for (auto [name, value] : figures) {
    json[name] = value;
    std::replace(name.begin(), name.end(), '_', ' ');
    rows.push_back({name, std::to_string(value)});
  }
  options.json ? cli::print_json(json) : cli::print_table(rows);
}

Status run(const Options& options) {
  std::vector<Request> batched = make_requests(options);
  std::vector<Request> alone = batched;

  // The pool is barely larger than the longest request, so that preemptions happen.
  const int pool = options.max_sequence_length();
  const latentkv::CacheFormat format = options.backend.cache;
  LATENTKV_ASSIGN(const latentkv::BackendPtr backend, options.backend.make());
  LATENTKV_ASSIGN(
      const EngineCounts counts,
      serve(options, backend, kBatched,
            {.cache_format = format, .page_size = kPageSize, .max_tokens = pool}, batched));

  LATENTKV_ASSIGN(const latentkv::BackendPtr one_thread,
                  cli::make_backend(options.backend.backend, 1));
  const latentkv::CacheOptions own_cache{
      .cache_format = format, .page_size = 7, .max_tokens = options.max_sequence_length()};
  int identical = 0;
  for (std::size_t index = 0; index < alone.size(); ++index) {
    LATENTKV_TRY(serve(options, one_thread, kAlone, own_cache, {&alone[index], 1}).status());
    identical += same_bits(batched[index], alone[index]) ? 1 : 0;
  }
  report(options, counts, identical);
  if (options.no_invariance || identical == options.requests) return {};
  return {latentkv::StatusCode::invalid_argument, "batch invariance failed: some logits differ"};
}

}  // namespace
}  // namespace serving

int main(int argc, char** argv) {
  serving::Options options;
  latentkv::cli::Command command(
      "serving_loop", "Continuous batching with a prefix cache, swapping and tree speculation");
  command.add_int("--requests", options.requests, 1, 1000, "Requests to serve");
  command.add_int("--prefix", options.prefix, 0, 100'000, "Tokens that all prompts start with");
  command.add_int("--new", options.new_tokens, 1, 10'000, "Maximum new tokens of a request");
  command.add_int("--seed", options.seed, 0, 1'000'000'000, "Seed of the prompts");
  command.add_flag("--no-invariance", options.no_invariance,
                   "Turn batch-invariant mode off, to see the bits differ");
  options.backend.declare(command);
  command.add_flag("--json", options.json, "Print one JSON object");
  command.set_action([&] { return serving::run(options); });
  return command.run(argc, argv);
}
