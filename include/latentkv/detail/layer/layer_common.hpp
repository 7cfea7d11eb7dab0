// What every layer holds, and how its steps begin.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "latentkv/detail/attention/plan_id.hpp"
#include "latentkv/detail/layer/placement.hpp"
#include "latentkv/detail/layer/step_checks.hpp"
#include "latentkv/detail/layer/token_tables.hpp"
#include "latentkv/layer/layer_args.hpp"
#include "latentkv/layer/step_schedule.hpp"

namespace latentkv::detail {

/// A step that has been checked.
struct LayerStep {
  LayerOps ops;
  int tokens = 0;  ///< If 0, there is nothing to do, and the other members are not set.
  TokenTables tables{};
  ScheduledPlan* shared_plan = nullptr;  ///< For `LayerOps::attend`.
};

class LayerCommon {
 public:
  /// `options` are the layer's; `attention_options` derives those of its attention.
  /// `rope_alpha` is as for `RopeTable::with_learned_frequencies`, or empty.
  static Result<LayerCommon> create(BackendPtr backend, const AttentionConfig& config,
                                    const PlanOptions& options,
                                    std::span<const float> rope_alpha = {}) {
    if (backend == nullptr) return invalid("backend is null");
    LATENTKV_TRY(check_plan_options(options));
    const AttentionFields& fields = config.fields();
    LATENTKV_TRY(check_workspace_rows("max_query_tokens", options.max_query_tokens,
                                      max_token_width(config)));
    if (options.mask != MaskKind::causal && (fields.indexer || fields.sliding_window > 0)) {
      return unsupported("mask is ", to_string(options.mask), ", expected causal: the module's ",
                         fields.indexer ? "indexer" : "sliding window", " makes its own mask");
    }
    LATENTKV_TRY(check_range("max_query_tokens", options.max_query_tokens, 1,
                             kMaxCount / std::max(scaled_heads(fields), 1)));
    LayerCommon common(std::move(backend), config, options, rope_alpha);
    if (!rope_alpha.empty()) {
      LATENTKV_ASSIGN(common.rope_, common.rope_.with_learned_frequencies(rope_alpha));
    }
    LATENTKV_TRY(place(*common.backend_, common.rope_.frequencies_));
    return common;
  }

  const AttentionConfig& config() const { return config_; }
  const PlanOptions& options() const { return options_; }
  /// On the default stream.
  const LayerOps& ops() const { return ops_; }

  /// The options of the attention inside the layer.
  PlanOptions attention_options() const {
    PlanOptions inner = options_;
    if (config_.fields().sliding_window > 0) inner.mask = MaskKind::ranges;
    return inner;
  }

  /// An arena that has measured what `begin_step` takes.
  Arena measuring_arena() const {
    Arena arena;
    take_slots(arena);
    take_tables(arena, 0);
    return arena;
  }

  /// Makes all the step's checks, and fills its token tables unless an earlier layer has. `layout`
  /// is what `cache` must have. `arena` is over `workspace`, and has taken nothing yet.
  Result<LayerStep> begin_step(const RowLayout& layout, const CacheView& cache,
                               const LayerArgs& args, std::span<std::byte> workspace, Arena& arena,
                               Stream stream) const {
    const StepChecks checks(config_, options_, layout, cache, args);
    std::int64_t* const sorted_slots = take_slots(arena);
    LayerStep step{ops_.on(stream)};
    LATENTKV_ASSIGN(step.tokens, ops_.device() != nullptr
                                     ? checks.on_device(*ops_.device(), workspace)
                                     : checks.on_host(sorted_slots));
    if (step.tokens == 0) return step;
    step.tables = take_tables(arena, step.tokens);
    SharedSchedule* shared = nullptr;
    if (args.schedule != nullptr) {
      LATENTKV_ASSIGN(shared, args.schedule->enter(number_, cache, args, stream));
    }
    if (shared != nullptr) {
      Arena shared_arena(shared->tables.span());
      step.tables = take_tables(shared_arena, step.tokens);
      step.shared_plan = &shared->attention;
      if (shared->has_tables) return step;
    }
    Batch batch = args.batch;
    if (options_.mask == MaskKind::sparse) batch.kv_lengths = {};
    LATENTKV_TRY(step.tables.fill(step.ops, config_.fields(), rope_.angles(), batch, args));
    if (shared != nullptr) shared->has_tables = true;
    return step;
  }

  /// Checks a step whose index arrays are in host memory, whatever the back end.
  Status validate(const RowLayout& layout, const CacheView& cache, const LayerArgs& args) const {
    std::vector<std::int64_t> sorted_slots(args.slots.size());
    return StepChecks(config_, options_, layout, cache, args).on_host(sorted_slots.data()).status();
  }

  /// `StepSchedule::add`, for the layer that holds this object and `plan`.
  Status join(StepSchedule& schedule, const Plan& plan) const {
    if (schedule.find(number_) != nullptr) return {};
    SharedSchedule* shared = nullptr;
    if (ops_.device() != nullptr) {
      Arena tables;
      take_tables(tables, 0);
      LATENTKV_ASSIGN(shared, schedule.find_or_add(kind(), plan, tables.bytes()));
    }
    schedule.members_.push_back({number_, shared});
    return {};
  }

 private:
  LayerCommon(BackendPtr backend, const AttentionConfig& config, const PlanOptions& options,
              std::span<const float> rope_alpha)
      : backend_(std::move(backend)),
        ops_(*backend_, options),
        config_(config),
        options_(options),
        rope_(config),
        rope_alpha_(rope_alpha.begin(), rope_alpha.end()) {}

  /// An upper bound on the values per token of any workspace array.
  static std::int64_t max_token_width(const AttentionConfig& config) {
    const AttentionDims& dims = config.dims();
    std::int64_t values = std::int64_t{dims.num_heads} * (dims.qk_head_dim() + dims.value_dim());
    if (const std::optional<IndexerConfig>& indexer = config.fields().indexer) {
      values += std::int64_t{indexer->num_heads} * indexer->head_dim + indexer->top_k;
      if (indexer->queries_from_input) values += config.fields().input_width();
    }
    return values + dims.head_size() + std::int64_t{2} * dims.q_lora_rank;
  }

  std::int64_t* take_slots(Arena& arena) const {
    return arena.take<std::int64_t>(options_.max_query_tokens);
  }

  TokenTables take_tables(Arena& arena, int tokens) const {
    return TokenTables::take(arena, config_.fields(), rope_, options_.max_query_tokens, tokens);
  }

  /// Modules that share another's rows or selection are of its kind.
  LayerKind kind() const {
    LayerKind own{backend_, config_.fields(), options_, rope_alpha_};
    own.fields.shares_cache = false;
    own.fields.cache_source_distance = 0;
    // An indexer's learned scale needs a table that a module without the indexer does not fill.
    if (own.fields.indexer && !own.fields.indexer->learned_query_scale) {
      own.fields.indexer->shared = false;
    }
    return own;
  }

  BackendPtr backend_;
  LayerOps ops_;
  AttentionConfig config_;
  PlanOptions options_;
  RopeTable rope_;
  std::vector<float> rope_alpha_;
  std::int64_t number_ = next_plan_id();  ///< Identifies the layer to a StepSchedule.
};

}  // namespace latentkv::detail
