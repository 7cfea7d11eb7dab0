// A ragged batch from prefill to decode, as a list of steps, with seeded inputs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "common/random.hpp"
#include "latentkv/attention/problem.hpp"
#include "latentkv/config/attention_config.hpp"
#include "program/command_line.hpp"

namespace example {

/// One call of attention. A sequence that has finished has no query tokens in it.
struct WorkloadStep {
  std::vector<std::int32_t> query_offsets = {0};  ///< [sequences + 1]
  std::vector<std::int32_t> kv_lengths;           ///< [sequences], the new tokens included.
  std::vector<int> sequences;                     ///< [tokens]: the sequence of each token.
  std::vector<int> positions;                     ///< [tokens]: its position in that sequence.
  /// [tokens, heads, query width]. Each head's last columns are its rope part, already rotated.
  std::vector<float> queries;
  std::vector<float> latents;  ///< [tokens, rank + rope]: the new rows of the cache.

  int tokens() const { return query_offsets.back(); }
};

/// Each sequence prefills its prompt in chunks and then decodes, so short prompts decode in the
/// same batch as the prefill of long ones.
struct Workload {
  int heads = 16;
  std::vector<int> prompts = {150, 1, 37};  ///< The length of each sequence's prompt.
  int chunk = 64;
  int new_tokens = 4;

  void declare(latentkv::cli::Command& command) {
    command.add_int("--heads", heads, 1, 1024, "Query heads");
    command.add_int_list("--prompts", prompts, 1, 65'536, "The length of each sequence's prompt");
    command.add_int("--chunk", chunk, 1, 4096, "Maximum tokens of one prompt in a step");
    command.add_int("--new", new_tokens, 0, 4096, "Tokens to decode after each prompt");
  }

  int num_sequences() const { return static_cast<int>(prompts.size()); }
  int max_sequence_length() const {
    return *std::max_element(prompts.begin(), prompts.end()) + new_tokens;
  }

  /// A module of DeepSeek-V3's widths with this many heads.
  latentkv::Result<latentkv::AttentionConfig> config(int hidden_size = 7168) const {
    return latentkv::AttentionConfig::create({.dims = {.hidden_size = hidden_size,
                                                       .num_heads = heads,
                                                       .kv_lora_rank = 512,
                                                       .qk_nope_head_dim = 128,
                                                       .qk_rope_head_dim = 64,
                                                       .v_head_dim = 128}});
  }

  /// Options whose capacities hold every step.
  latentkv::PlanOptions capacities() const {
    const auto add_chunk = [&](int sum, int prompt) { return sum + std::min(prompt, chunk); };
    return {.max_sequences = num_sequences(),
            .max_query_tokens = std::accumulate(prompts.begin(), prompts.end(), 0, add_chunk),
            .max_kv_length = max_sequence_length()};
  }

  /// Calls `visit(step)`, which returns a Status, for each step in turn. The inputs are normal
  /// numbers, the same in every process.
  template <class Visit>
  latentkv::Status for_each_step(int query_width, int latent_width, const Visit& visit) const {
    NormalGenerator normal;
    const auto draw = [&](std::int64_t count) {
      std::vector<float> values(count);
      std::generate(values.begin(), values.end(), [&] { return normal(); });
      return values;
    };
    WorkloadStep step = next_step(std::vector<std::int32_t>(prompts.size(), 0));
    for (; step.tokens() > 0; step = next_step(step.kv_lengths)) {
      step.queries = draw(std::int64_t{step.tokens()} * heads * query_width);
      step.latents = draw(std::int64_t{step.tokens()} * latent_width);
      LATENTKV_TRY(visit(step));
    }
    return {};
  }

 private:
  /// The step that follows when the sequences have `lengths`, without its inputs.
  WorkloadStep next_step(const std::vector<std::int32_t>& lengths) const {
    WorkloadStep step;
    for (int sequence = 0; sequence < num_sequences(); ++sequence) {
      const int length = lengths[sequence];
      const int prompt = prompts[sequence];
      const int end = length < prompt ? std::min(length + chunk, prompt)
                                      : std::min(length + 1, prompt + new_tokens);
      for (int position = length; position < end; ++position) {
        step.sequences.push_back(sequence);
        step.positions.push_back(position);
      }
      step.query_offsets.push_back(step.tokens() + end - length);
      step.kv_lengths.push_back(end);
    }
    return step;
  }
};

}  // namespace example
