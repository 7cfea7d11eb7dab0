// The options that both model examples take.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "common/errors.hpp"
#include "latentkv/attention/paged_cache.hpp"
#include "latentkv/layer/mla_options.hpp"
#include "program/backends.hpp"
#include "program/command_line.hpp"

namespace example {

inline constexpr int kMaxTokens = 1 << 24;

struct CommonOptions {
  std::string model;
  std::vector<std::string> overrides;
  bool dummy_weights = false;
  std::string dummy_type = "bf16";
  std::int64_t seed = 0;

  int prefill = -1;  ///< -1: the example's own default.
  int chunk = 256;
  std::string form = "auto";
  bool batch_invariant = false;

  int page_size = 64;
  latentkv::cli::BackendOptions backend;
  bool json = false;
  bool allow_unused_tensors = false;
  std::string activations = "f32";

  void declare(latentkv::cli::Command& command) {
    command.add_string("--model", model, "A checkpoint folder, a GGUF file, or a config file");
    command.add_overrides(overrides);
    command.add_flag("--dummy-weights", dummy_weights, "Draw random weights for the config");
    command.add_choice("--dummy-type", dummy_type, {"f32", "f16", "bf16", "fp8", "fp8_fnuz"},
                       "The type of dummy matrices; the FP8 ones are block-quantised");
    command.need("--dummy-type", "--dummy-weights");
    command.add_flag("--allow-unused-tensors", allow_unused_tensors,
                     "Run even if the checkpoint has weights that would be left out");
    command.add_int("--seed", seed, 0, std::numeric_limits<std::int64_t>::max(),
                    "The seed of everything random");
    command.add_int("--prefill", prefill, 0, kMaxTokens,
                    "Prefill this many of the given tokens, and decode the rest one by one");
    command.add_int("--chunk", chunk, 1, kMaxTokens, "Maximum tokens in a prefill step");
    command.add_choice("--form", form, {"auto", "absorbed", "expanded"}, "How MLA is computed");
    command.add_choice("--activations", activations, {"f32", "f16", "bf16"},
                       "On a GPU, the activations' type in attention modules");
    command.add_flag("--batch-invariant", batch_invariant,
                     "Make the output's bits independent of chunking, paging and threads");
    command.add_int("--page-size", page_size, 1, kMaxTokens, "Tokens in a cache page");
    backend.declare(command);
    command.add_flag("--json", json, "Print one JSON object");
  }

  /// Options for one sequence of up to `context` tokens, with at most `step` tokens in a step.
  latentkv::MlaOptions layer_options(int step, int context) const {
    latentkv::MlaOptions options{.plan = {.cache_format = backend.cache,
                                          .precision = backend.precision(),
                                          .batch_invariant = batch_invariant,
                                          .max_query_tokens = step,
                                          .max_kv_length = context}};
    if (form == "absorbed") options.form = latentkv::MlaForm::absorbed;
    if (form == "expanded") options.form = latentkv::MlaForm::expanded;
    if (activations == "f16") options.plan.activation_type = latentkv::DType::f16;
    if (activations == "bf16") options.plan.activation_type = latentkv::DType::bf16;
    return options;
  }

  latentkv::CacheOptions cache_options(int context) const {
    return {.cache_format = backend.cache, .page_size = page_size, .max_tokens = context};
  }
};

/// The sizes of the steps that process `tokens` tokens: the first `prefill` of them in chunks, and
/// the others one by one.
inline std::vector<int> step_sizes(int tokens, int prefill, int chunk) {
  prefill = std::min(prefill, tokens);
  std::vector<int> sizes;
  for (int done = 0; done < tokens; done += sizes.back()) {
    sizes.push_back(done < prefill ? std::min(chunk, prefill - done) : 1);
  }
  return sizes;
}

}  // namespace example
