// Continuous batching with a shared prefix, chunked prefill, speculation and preemption.
#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <span>
#include <utility>
#include <vector>

#include "model.hpp"

namespace serving {

struct Request {
  std::vector<int> tokens;    ///< The whole prompt, then what has been generated.
  int remaining = 0;          ///< Tokens still to generate.
  std::vector<float> logits;  ///< [generated, kVocabulary]: the logits of each new token.
};

struct EngineOptions {
  int max_running = 1;
  int step_tokens = 1;   ///< Maximum tokens in a step. Longer prompts are prefilled in chunks.
  int draft_tokens = 0;  ///< Speculative tokens for each decoding request.
};

struct EngineCounts {
  int steps = 0;
  int mixed_steps = 0;  ///< With both prefill and decode.
  int accepted_drafts = 0;
  int rejected_drafts = 0;
  int preemptions = 0;
  int max_shared_pages = 0;
};

class Engine {
 public:
  Engine(Model& model, latentkv::PagedCache cache, const EngineOptions& options)
      : model_(model),
        cache_(std::move(cache)),
        options_(options),
        prefix_(cache_.add_sequence()) {}

  const EngineCounts& counts() const { return counts_; }

  /// Caches the tokens that every later request's prompt starts with.
  Status share_prefix(std::span<const int> tokens) {
    while (!tokens.empty()) {
      const std::size_t chunk = std::min<std::size_t>(tokens.size(), options_.step_tokens);
      Step step;
      LATENTKV_TRY(add_tokens(step, prefix_, tokens.first(chunk)));
      LATENTKV_TRY(model_.forward(cache_, step).status());
      tokens = tokens.subspan(chunk);
    }
    return {};
  }

  /// Runs the requests to completion. One joins at each step, and each leaves as it finishes.
  Status serve(std::span<Request> requests) {
    for (Request& request : requests) {
      waiting_.push_back(&request);
    }
    while (!waiting_.empty() || !running_.empty()) {
      if (!waiting_.empty() && std::ssize(running_) < options_.max_running && !admission_paused_) {
        LATENTKV_ASSIGN(const latentkv::SequenceId sequence, cache_.fork(prefix_));
        running_.push_back({waiting_.front(), sequence});
        waiting_.pop_front();
      }
      LATENTKV_TRY(run_step());
    }
    return {};
  }

 private:
  struct Running {
    Request* request;
    latentkv::SequenceId sequence;
    int drafts = 0;  ///< Draft tokens at the end of the current step.
  };

  /// Prompt-lookup drafting: copies the tokens that followed the last token's previous occurrence.
  static std::vector<int> draft(const std::vector<int>& tokens, int count) {
    const auto earlier = std::find(tokens.rbegin() + 1, tokens.rend(), tokens.back());
    if (earlier == tokens.rend()) return {};
    return {earlier.base(),
            earlier.base() + std::min<std::ptrdiff_t>(count, tokens.end() - earlier.base())};
  }

  Status add_tokens(Step& step, latentkv::SequenceId sequence, std::span<const int> tokens) {
    LATENTKV_ASSIGN(int position, cache_.length(sequence));
    LATENTKV_ASSIGN(const auto slots, cache_.append(sequence, static_cast<int>(tokens.size())));
    step.sequences.push_back(sequence);
    step.slots.insert(step.slots.end(), slots.begin(), slots.end());
    for (const int token : tokens) {
      step.tokens.push_back(token);
      step.positions.push_back(position++);
    }
    step.query_offsets.push_back(static_cast<std::int32_t>(step.tokens.size()));
    return {};
  }

  /// Adds the request's uncached tokens to the step, and draft tokens if the request is decoding.
  Status schedule(Step& step, Running& running) {
    const std::vector<int>& known = running.request->tokens;
    const int budget = options_.step_tokens - static_cast<int>(step.tokens.size());
    LATENTKV_ASSIGN(const int cached, cache_.length(running.sequence));
    const int missing = static_cast<int>(known.size()) - cached;
    std::vector<int> tokens(known.begin() + cached,
                            known.begin() + cached + std::min(missing, budget));
    running.drafts = 0;
    if (missing == 1) {
      const std::vector<int> drafts = draft(
          known, std::min({options_.draft_tokens, budget - 1, running.request->remaining - 1}));
      tokens.insert(tokens.end(), drafts.begin(), drafts.end());
      running.drafts = static_cast<int>(drafts.size());
    }
    return add_tokens(step, running.sequence, tokens);
  }

  /// Frees the youngest request's pages. The request is prefilled again later, with its
  /// generated tokens.
  Status preempt() {
    LATENTKV_TRY(cache_.release(running_.back().sequence));
    waiting_.push_front(running_.back().request);
    running_.pop_back();
    admission_paused_ = true;
    ++counts_.preemptions;
    return {};
  }

  Status run_step() {
    Step step;
    while (step.sequences.size() < running_.size() &&
           std::ssize(step.tokens) < options_.step_tokens) {
      Status status = schedule(step, running_[step.sequences.size()]);
      // A refused append has changed nothing, so it can simply be tried again.
      if (status.code() == latentkv::StatusCode::out_of_memory && running_.size() > 1)
        status = preempt();
      LATENTKV_TRY(status);
    }
    LATENTKV_ASSIGN(const std::vector<float> logits, model_.forward(cache_, step));
    count(step);
    for (std::size_t index = 0; index < step.sequences.size(); ++index) {
      LATENTKV_TRY(verify(running_[index], step, step.query_offsets[index + 1], logits));
    }
    for (const Running& running : running_) {
      if (running.request->remaining > 0) continue;
      LATENTKV_TRY(cache_.release(running.sequence));
      admission_paused_ = false;
    }
    std::erase_if(running_, [](const Running& running) { return running.request->remaining == 0; });
    return {};
  }

  /// Accepts draft tokens for as long as they match the model's, and rolls the rest back.
  /// `end` is where the request's tokens end in the step.
  Status verify(const Running& running, const Step& step, int end, std::span<const float> logits) {
    Request& request = *running.request;
    if (step.positions[end - 1] + 1 < std::ssize(request.tokens))
      return {};  // Still in its prompt.
    int accepted = 0;
    for (std::size_t token = end - running.drafts - 1;; ++token, ++accepted) {
      const std::span row = logits.subspan(token * kVocabulary, kVocabulary);
      request.tokens.push_back(
          static_cast<int>(std::max_element(row.begin(), row.end()) - row.begin()));
      request.logits.insert(request.logits.end(), row.begin(), row.end());
      --request.remaining;
      if (accepted == running.drafts || step.tokens[token + 1] != request.tokens.back()) break;
    }
    counts_.accepted_drafts += accepted;
    counts_.rejected_drafts += running.drafts - accepted;
    return cache_.truncate(running.sequence, static_cast<int>(request.tokens.size()) - 1);
  }

  void count(const Step& step) {
    std::size_t decoding = 0;
    for (std::size_t index = 0; index < step.sequences.size(); ++index) {
      decoding += running_[index].request->logits.empty() ? 0 : 1;
    }
    ++counts_.steps;
    counts_.mixed_steps += decoding > 0 && decoding < step.sequences.size() ? 1 : 0;
    counts_.max_shared_pages = std::max(counts_.max_shared_pages, cache_.stats().shared_pages);
  }

  Model& model_;
  latentkv::PagedCache cache_;
  EngineOptions options_;
  latentkv::SequenceId prefix_;
  std::deque<Request*> waiting_;
  std::vector<Running> running_;
  bool admission_paused_ = false;  ///< Set by a preemption, and cleared when a request ends.
  EngineCounts counts_;
};

}  // namespace serving
