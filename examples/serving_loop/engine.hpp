// Continuous batching with a prefix cache, chunked prefill, tree speculation and preemption by
// swap.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "draft_tree.hpp"
#include "model.hpp"

namespace serving {

struct Request {
  std::vector<std::int32_t> tokens;  ///< The whole prompt, then what has been generated.
  int remaining = 0;                 ///< Tokens still to generate.
  std::vector<float> logits;         ///< [generated, kVocabulary]: the logits of each new token.
  std::optional<latentkv::SavedSequence> swapped;
};

struct EngineOptions {
  int max_running = 1;
  int step_tokens = 1;  ///< Maximum tokens in a step; at least those of one draft tree.
  int draft_depth = 0;
};

struct EngineCounts {
  int steps = 0;
  int mixed_steps = 0;    ///< With both prefill and decode.
  int prefix_tokens = 0;  ///< Found in the prefix cache.
  int accepted_drafts = 0;
  int rejected_drafts = 0;
  int moved_paths = 0;  ///< Accepted paths whose rows had to be moved together.
  int preemptions = 0;
  int max_shared_pages = 0;
};

class Engine {
 public:
  Engine(Model& model, latentkv::PagedCache cache, const EngineOptions& options)
      : model_(model), cache_(std::move(cache)), options_(options) {}

  const EngineCounts& counts() const { return counts_; }

  /// Runs the requests to completion. One joins at each step, and each leaves as it finishes.
  Status serve(std::span<Request> requests) {
    for (Request& request : requests) {
      waiting_.push_back(&request);
    }
    while (!waiting_.empty() || !running_.empty()) {
      LATENTKV_TRY(admit());
      LATENTKV_TRY(run_step());
    }
    return {};
  }

 private:
  struct Running {
    Request* request;
    latentkv::SequenceId sequence;
    std::optional<DraftTree> tree;  ///< Its tokens in the current step, once it decodes.
  };

  /// The first running requests' part in a step.
  struct Schedule {
    std::vector<latentkv::SequenceId> sequences;
    std::vector<int> counts;
    std::vector<std::int32_t> tokens;
    std::vector<std::uint64_t> drafts;
  };

  Status admit() {
    if (waiting_.empty() || std::ssize(running_) == options_.max_running || admission_paused_)
      return {};
    Request& request = *waiting_.front();
    const Result<latentkv::SequenceId> sequence =
        request.swapped ? cache_.import_sequence(*request.swapped, request.tokens)
                        : cache_.add_from_prefix(request.tokens);
    admission_paused_ =
        sequence.status().code() == latentkv::StatusCode::out_of_memory && !running_.empty();
    if (admission_paused_) return {};
    LATENTKV_TRY(sequence.status());
    LATENTKV_ASSIGN(const int cached, cache_.length(*sequence));
    if (!request.swapped) counts_.prefix_tokens += cached;
    request.swapped.reset();
    running_.push_back({&request, *sequence});
    waiting_.pop_front();
    return {};
  }

  /// A tree is never cut to fit a step, so a request's drafts do not depend on the others.
  Result<Schedule> schedule() {
    Schedule step;
    for (Running& running : running_) {
      const Request& request = *running.request;
      const std::size_t budget = options_.step_tokens - step.tokens.size();
      LATENTKV_ASSIGN(const std::size_t cached, cache_.length(running.sequence));
      std::span tokens = std::span(request.tokens)
                             .subspan(cached, std::min(request.tokens.size() - cached, budget));
      if (!request.logits.empty()) {
        running.tree =
            DraftTree::guess(request.tokens, std::min(options_.draft_depth, request.remaining - 1));
        tokens = running.tree->tokens;
      }
      if (tokens.empty() || tokens.size() > budget) break;
      step.sequences.push_back(running.sequence);
      step.counts.push_back(static_cast<int>(tokens.size()));
      step.tokens.insert(step.tokens.end(), tokens.begin(), tokens.end());
      if (running.tree) {
        step.drafts.insert(step.drafts.end(), running.tree->ancestors.begin(),
                           running.tree->ancestors.end());
      }
      step.drafts.resize(step.tokens.size());  // 0 marks a prompt's token.
    }
    return step;
  }

  /// Moves the youngest request to host memory.
  Status swap_out() {
    const Running& youngest = running_.back();
    LATENTKV_ASSIGN(youngest.request->swapped, cache_.export_sequence(youngest.sequence));
    LATENTKV_TRY(cache_.release(youngest.sequence));
    waiting_.push_front(youngest.request);
    running_.pop_back();
    admission_paused_ = true;
    ++counts_.preemptions;
    return {};
  }

  Status run_step() {
    LATENTKV_ASSIGN(const Schedule planned, schedule());
    LATENTKV_ASSIGN(const std::int64_t pages,
                    cache_.pages_needed(planned.sequences, planned.counts));
    if (pages > cache_.available_pages() && running_.size() > 1) return swap_out();

    LATENTKV_ASSIGN(const latentkv::CacheStep step,
                    cache_.begin_step(planned.sequences, planned.counts, planned.drafts));
    LATENTKV_ASSIGN(const std::vector<float> logits, model_.forward(cache_, step, planned.tokens));
    count(planned);
    std::span<const float> rest = logits;
    for (std::size_t index = 0; index < planned.sequences.size(); ++index) {
      const std::size_t values = static_cast<std::size_t>(planned.counts[index]) * kVocabulary;
      LATENTKV_TRY(advance(running_[index], rest.first(values)));
      rest = rest.subspan(values);
    }
    for (const Running& running : running_) {
      if (running.request->remaining > 0) continue;
      LATENTKV_TRY(cache_.release(running.sequence));
      admission_paused_ = false;
    }
    std::erase_if(running_, [](const Running& running) { return running.request->remaining == 0; });
    return {};
  }

  static void add_best_token(Request& request, std::span<const float> logits) {
    request.tokens.push_back(
        static_cast<std::int32_t>(std::max_element(logits.begin(), logits.end()) - logits.begin()));
    request.logits.insert(request.logits.end(), logits.begin(), logits.end());
    --request.remaining;
  }

  /// Only prompts go to the prefix cache: a draft's rows are rounded as its place in the tree has
  /// it.
  Status advance(const Running& running, std::span<const float> logits) {
    Request& request = *running.request;
    if (running.tree) return verify(running.sequence, *running.tree, request, logits);
    LATENTKV_ASSIGN(const int cached, cache_.length(running.sequence));
    if (cached == std::ssize(request.tokens)) add_best_token(request, logits.last(kVocabulary));
    return cache_.cache_prefix(running.sequence, std::span(request.tokens).first(cached));
  }

  /// Follows the tree for as long as it has the model's tokens, and drops the other nodes.
  Status verify(latentkv::SequenceId sequence, const DraftTree& tree, Request& request,
                std::span<const float> logits) {
    std::vector<int> path;
    for (int node = 0; node >= 0; node = tree.child(node, request.tokens.back())) {
      path.push_back(node);
      add_best_token(request,
                     logits.subspan(static_cast<std::size_t>(node) * kVocabulary, kVocabulary));
    }
    const auto nodes = static_cast<int>(tree.tokens.size());
    const auto kept = static_cast<int>(path.size());
    counts_.accepted_drafts += kept - 1;
    counts_.rejected_drafts += nodes - kept;
    counts_.moved_paths += path.back() >= kept ? 1 : 0;
    return cache_.commit_path(sequence, nodes, path);
  }

  void count(const Schedule& step) {
    std::size_t decoding = 0;
    for (std::size_t index = 0; index < step.sequences.size(); ++index) {
      decoding += running_[index].tree ? 1 : 0;
    }
    ++counts_.steps;
    counts_.mixed_steps += decoding > 0 && decoding < step.sequences.size() ? 1 : 0;
    counts_.max_shared_pages = std::max(counts_.max_shared_pages, cache_.stats().shared_pages);
  }

  Model& model_;
  latentkv::PagedCache cache_;
  EngineOptions options_;
  std::deque<Request*> waiting_;
  std::vector<Running> running_;
  bool admission_paused_ = false;  ///< Set when pages run out, and cleared when a request ends.
  EngineCounts counts_;
};

}  // namespace serving
