// Small configs, and a layer with its cache and workspace, for the layers' tests.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <span>
#include <type_traits>
#include <vector>

#include "latentkv/attention/paged_cache.hpp"
#include "latentkv/cpu.hpp"
#include "latentkv/layer/dummy_weights.hpp"
#include "latentkv/layer/gqa_layer.hpp"
#include "latentkv/layer/mla_layer.hpp"
#include "support/relative_error.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {

using Floats = std::vector<float>;

inline constexpr int kHidden = 20;
inline constexpr double kExactTolerance = 1e-5;

inline BackendPtr cpu(int threads = 1) {
  const Result<BackendPtr> on_openmp = cpu_backend({.threads = threads});
  if (on_openmp.ok()) return *on_openmp;
  // Without OpenMP the work is partitioned the same way, and the parts run serially.
  const auto run_serially = [](void* /*pool*/, int count, Executor::Task task,
                               const void* context) {
    for (int worker = 0; worker < count; ++worker) {
      task(context, worker);
    }
  };
  return must(cpu_backend({.executor = {.workers = threads, .run = run_serially}}));
}

inline Floats random_floats(std::size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) {
    value = normal(generator);
  }
  return values;
}

/// Rows [first, first + count) of `values` [tokens, kHidden].
inline Floats rows(const Floats& values, std::size_t first, std::size_t count) {
  const std::span<const float> part = std::span(values).subspan(first * kHidden, count * kHidden);
  return {part.begin(), part.end()};
}

inline OutputView hidden_view(float* data, int hidden = kHidden) {
  return OutputView::dense(data, DType::f32, 1, hidden);
}

inline Floats joined(Floats first, const Floats& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline AttentionFields mla_fields() {
  return {.dims = {.hidden_size = kHidden,
                   .num_heads = 6,
                   .q_lora_rank = 12,
                   .kv_lora_rank = 32,
                   .qk_nope_head_dim = 10,
                   .qk_rope_head_dim = 4,
                   .v_head_dim = 7},
          .input_bias = true,
          .output_bias = true,
          .output_gate = OutputGate::per_head,
          .sinks = true};
}

inline AttentionFields sparse_fields(int pool_size = 0) {
  AttentionFields fields = mla_fields();
  fields.indexer = IndexerConfig{.num_heads = 5, .head_dim = 8, .top_k = 6, .pool_size = pool_size};
  return fields;
}

/// Learned scales and frequencies, a normed rope key, and an indexer with every option.
inline AttentionFields learned_fields() {
  AttentionFields fields = sparse_fields();
  fields.rope_key_norm = fields.learned_query_scale = fields.rope.learned_frequencies = true;
  fields.indexer->queries_from_input = fields.indexer->learned_query_scale = true;
  fields.indexer->first_tokens = 1;
  fields.indexer->recent_tokens = 2;
  return fields;
}

inline AttentionFields windowed(AttentionFields fields) {
  fields.sliding_window = 9;
  return fields;
}

inline AttentionFields gqa_fields() {
  return {.dims = {.hidden_size = kHidden, .num_heads = 6, .num_key_value_heads = 2, .head_dim = 8},
          .input_bias = true,
          .output_bias = true,
          .sinks = true};
}

inline MlaOptions default_options() {
  return {.plan = {.cache_format = CacheFormat::f32,
                   .max_sequences = 4,
                   .max_query_tokens = 400,
                   .max_kv_length = 400},
          .chunk_keys = 16};
}

struct Setup {
  MlaOptions options = default_options();
  BackendPtr backend = cpu();
  int page_size = 4;
  WeightOptions weights;
};

/// The arrays of one forward step, and the arguments that point into them.
struct Step {
  std::vector<std::int32_t> offsets{0};
  std::vector<std::int32_t> positions;
  std::vector<std::int64_t> slots;
  BatchPages pages;
  Floats input;
  Floats output;
  std::optional<CacheView> index_cache;
  int hidden = kHidden;

  LayerArgs args() {
    return {.batch = {offsets, pages.kv_lengths, pages.page_table()},
            .positions = positions,
            .slots = slots,
            .input = hidden_view(input.data(), hidden),
            .output = hidden_view(output.data(), hidden),
            .index_cache = index_cache};
  }
};

template <class Layer = MlaLayer>
struct Harness {
  explicit Harness(const AttentionFields& fields, const Setup& setup = {},
                   const TensorSource& source = DummyWeights())
      : layer(make_layer(must(AttentionConfig::create(fields)), setup, source)),
        cache(must(PagedCache::create(setup.backend,
                                      must(ModelArchConfig::create({{cache_config()}})),
                                      {.cache_format = setup.options.plan.cache_format,
                                       .page_size = setup.page_size,
                                       .max_tokens = 1024}))),
        workspace(layer.workspace_bytes(), std::byte{0xFF}) {}

  /// Appends `tokens[i]` slots to sequence `ids[i]`, and returns the step that fills them.
  Step begin(const std::vector<SequenceId>& ids, const std::vector<int>& tokens,
             const Floats& input) {
    Step step{.input = input, .output = Floats(input.size(), detail::kNan)};
    for (std::size_t index = 0; index < ids.size(); ++index) {
      const int length = must(cache.length(ids[index]));
      for (int token = 0; token < tokens[index]; ++token) {
        step.positions.push_back(length + token);
      }
      step.offsets.push_back(step.offsets.back() + tokens[index]);
    }
    step.hidden = layer.config().dims().hidden_size;
    step.slots = must(cache.append(ids, tokens));
    step.pages = must(cache.batch(ids));
    step.index_cache = cache.index_views().front();
    return step;
  }

  Status forward(const LayerArgs& args) {
    return layer.forward(cache.views().front(), args, workspace);
  }

  Floats run(const std::vector<SequenceId>& ids, const std::vector<int>& tokens,
             const Floats& input) {
    Step step = begin(ids, tokens, input);
    must(forward(step.args()));
    return step.output;
  }

  Floats extend(SequenceId id, const Floats& input) {
    const int tokens = static_cast<int>(input.size()) / layer.config().dims().hidden_size;
    return run({id}, {tokens}, input);
  }

  /// Prefills a new sequence in one step.
  Floats prefill(const Floats& input) { return extend(cache.add_sequence(), input); }

  Layer layer;
  PagedCache cache;
  std::vector<std::byte> workspace;  ///< Starts as NaN.

 private:
  static Layer make_layer(const AttentionConfig& config, const Setup& setup,
                          const TensorSource& source) {
    if constexpr (std::is_same_v<Layer, MlaLayer>) {
      const MlaWeights weights = must(MlaWeights::create(config, source, "", setup.weights));
      return must(MlaLayer::create(setup.backend, weights, setup.options));
    } else {
      const GqaWeights weights = must(GqaWeights::create(config, source, "", setup.weights));
      return must(GqaLayer::create(setup.backend, weights, setup.options.plan));
    }
  }

  /// The config that sizes the cache. A module that shares a selection caches no indexer keys and
  /// cannot be a model's first, so its indexer is dropped.
  AttentionConfig cache_config() const {
    AttentionFields fields = layer.config().fields();
    if (fields.indexer && fields.indexer->shared) fields.indexer.reset();
    return must(AttentionConfig::create(fields));
  }
};

}  // namespace latentkv::testing
