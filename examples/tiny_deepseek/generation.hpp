// The two things to do with a decoder: continue a prompt, or measure a text's perplexity.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "decoder.hpp"
#include "sampler.hpp"

namespace example {

/// The first `tokens` of a prompt are prefilled in chunks, and the rest are decoded one by one.
struct PrefillOptions {
  int tokens;
  int chunk;
  bool keep_all_logits;
};

struct Generated {
  std::vector<int> ids;
  std::vector<float> prompt_logits;  ///< [prompt, vocabulary] if all are kept, else the last row.
  std::vector<float> new_logits;     ///< [ids, vocabulary] if all are kept, else empty.
  double prefill_tokens_per_s = 0;
  std::optional<double> decode_tokens_per_s;  ///< Absent if no token was decoded.
};

/// Appends `ids` to an empty sequence. Returns all tokens' logits, or only the last one's.
inline Result<std::vector<float>> run_prompt(Decoder& decoder, latentkv::PagedCache& cache,
                                             latentkv::SequenceId sequence,
                                             std::span<const int> ids,
                                             const PrefillOptions& prefill) {
  const int length = static_cast<int>(ids.size());
  std::vector<float> kept;
  int done = 0;
  for (const int tokens : step_sizes(length, prefill.tokens, prefill.chunk)) {
    const int last_if_final = done + tokens == length ? 1 : 0;
    const int num_logits = prefill.keep_all_logits ? tokens : last_if_final;
    LATENTKV_ASSIGN(
        const std::vector<float> logits,
        decoder.forward(cache, sequence, ids.subspan(done, tokens), length, num_logits));
    kept.insert(kept.end(), logits.begin(), logits.end());
    done += tokens;
  }
  if (!std::all_of(kept.begin(), kept.end(), [](float logit) { return std::isfinite(logit); })) {
    return invalid("the model's logits are not finite: a weight or a config value is broken");
  }
  return kept;
}

/// Calls `on_token` with each of the `count` new tokens as soon as it is chosen.
inline Result<Generated> generate(Decoder& decoder, latentkv::PagedCache& cache,
                                  std::span<const int> prompt, const PrefillOptions& prefill,
                                  int count, Sampler sampler,
                                  const std::function<void(int)>& on_token) {
  using Clock = std::chrono::steady_clock;
  const auto seconds_since = [](Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  const latentkv::SequenceId sequence = cache.add_sequence();
  const int length = static_cast<int>(prompt.size());

  Generated result;
  const Clock::time_point prefill_start = Clock::now();
  LATENTKV_ASSIGN(result.prompt_logits, run_prompt(decoder, cache, sequence, prompt, prefill));
  result.prefill_tokens_per_s = length / seconds_since(prefill_start);

  const std::span<const float> last = std::span(result.prompt_logits).last(decoder.vocab_size());
  std::vector<float> logits(last.begin(), last.end());
  const Clock::time_point decode_start = Clock::now();
  for (int index = 0; index < count; ++index) {
    const int id = sampler.next(logits);
    result.ids.push_back(id);
    on_token(id);
    if (prefill.keep_all_logits) {
      result.new_logits.insert(result.new_logits.end(), logits.begin(), logits.end());
    }
    // The last token is run too, which leaves the cache ready for the sequence's next turn.
    LATENTKV_ASSIGN(logits, decoder.forward(cache, sequence, {&id, 1}, length, 1));
  }
  if (count > 0) result.decode_tokens_per_s = count / seconds_since(decode_start);
  return result;
}

/// The per-token perplexity of `text`, cut into windows that each start from an empty cache.
inline Result<double> perplexity(Decoder& decoder, latentkv::PagedCache& cache,
                                 std::span<const int> text, std::size_t window,
                                 const PrefillOptions& prefill) {
  const std::size_t vocabulary = decoder.vocab_size();
  double loss = 0;
  double predictions = 0;
  for (std::size_t start = 0; start + 1 < text.size(); start += window) {
    const std::span<const int> ids = text.subspan(start, std::min(window, text.size() - start));
    const latentkv::SequenceId sequence = cache.add_sequence();
    LATENTKV_ASSIGN(const std::vector<float> logits,
                    run_prompt(decoder, cache, sequence, ids, prefill));
    LATENTKV_TRY(cache.release(sequence));
    for (std::size_t token = 0; token + 1 < ids.size(); ++token) {
      const std::span<const float> row = std::span(logits).subspan(token * vocabulary, vocabulary);
      loss -= std::log(softmax(row)[ids[token + 1]]);
      ++predictions;
    }
  }
  return std::exp(loss / predictions);
}

}  // namespace example
