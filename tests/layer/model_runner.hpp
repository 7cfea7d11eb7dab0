// A stack of attention modules on dummy weights, run step by step on any back end.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "latentkv/layer/shared_row_layer.hpp"
#include "layer/harness.hpp"

namespace latentkv::testing {

using Tokens = std::vector<std::int32_t>;

/// A sliding module for `ratio` 0, and otherwise a sparse or a heavily compressed one.
inline AttentionFields v4_fields(int ratio, bool is_sparse = false) {
  AttentionFields fields{.dims = {.hidden_size = kHidden,
                                  .num_heads = 4,
                                  .q_lora_rank = 12,
                                  .qk_rope_head_dim = 4,
                                  .head_dim = 16,
                                  .shared_row = true,
                                  .o_groups = 2,
                                  .o_lora_rank = 6}};
  fields.sliding_window = 7;
  fields.sinks = true;
  fields.compress_ratio = ratio;
  fields.compressor.overlaps = is_sparse;
  if (!is_sparse) return fields;
  fields.indexer = {.num_heads = 12, .head_dim = 8, .top_k = 3 * ratio, .pool_size = ratio};
  fields.indexer->key_norm = NormKind::rms;
  fields.indexer->rope_last = true;
  return fields;
}

inline ModelArchConfig model_of(const std::vector<AttentionFields>& modules) {
  std::vector<ModelArchConfig::Layer> layers;
  layers.reserve(modules.size());
  for (const AttentionFields& fields : modules) {
    layers.push_back({must(AttentionConfig::create(fields))});
  }
  return must(ModelArchConfig::create(layers));
}

inline ModelArchConfig v4_model() {
  return model_of({v4_fields(0), v4_fields(4, true), v4_fields(6)});
}

/// Dense, sliding and sparse modules, the last with forced tokens.
inline ModelArchConfig mixed_model() {
  return model_of({mla_fields(), windowed(mla_fields()), sparse_fields(), windowed(gqa_fields()),
                   learned_fields()});
}

inline Tokens random_ids(std::size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  Tokens ids(count);
  for (std::int32_t& id : ids) {
    id = static_cast<std::int32_t>(generator() % 1000);
  }
  return ids;
}

struct RunnerSetup {
  BackendPtr backend = cpu();
  int page_size = 4;
  bool batch_invariant = true;
  int max_tokens = 2000;
  int max_step_tokens = 200;
  CacheFormat format = CacheFormat::f32;
  MlaForm form = MlaForm::automatic;
  DType activation_type = DType::f32;
  DType matrix_type = DType::f32;
  bool shares_schedule = true;
};

class ModelRunner {
 public:
  static constexpr int kSequences = 8;
  static constexpr int kRollback = 12;

  explicit ModelRunner(const ModelArchConfig& model, const RunnerSetup& setup = {})
      : cache(must(PagedCache::create(setup.backend, model, cache_options(setup)))),
        backend_(setup.backend),
        shares_schedule_(setup.shares_schedule) {
    PlanOptions plan{.cache_format = setup.format,
                     .batch_invariant = setup.batch_invariant,
                     .max_sequences = kSequences,
                     .max_query_tokens = setup.max_step_tokens,
                     .max_kv_length = setup.max_tokens};
    plan.activation_type = setup.activation_type;
    for (const AttentionConfig& config : model.attentions()) {
      const DummyWeights source(setup.matrix_type, layers_.size());
      if (config.kind() == AttentionKind::mla) {
        add(MlaLayer::create(backend_, must(MlaWeights::create(config, source, "")),
                             {plan, setup.form}));
      } else if (config.kind() == AttentionKind::grouped) {
        add(GqaLayer::create(backend_, must(GqaWeights::create(config, source, "")), plan));
      } else {
        add(SharedRowLayer::create(backend_, must(SharedRowWeights::create(config, source, "")),
                                   plan));
      }
    }
  }

  /// Returns the last hidden states [tokens, kHidden], with each module's output added to its
  /// input.
  Result<Floats> step(const std::vector<SequenceId>& ids, const std::vector<int>& counts,
                      const Tokens& tokens, std::span<const std::uint64_t> drafts = {}) {
    LATENTKV_ASSIGN(const CacheStep step, cache.begin_step(ids, counts, drafts));
    Floats hidden;
    for (const std::int32_t token : tokens) {
      hidden = joined(std::move(hidden), random_floats(kHidden, token));
    }
    Floats output(hidden.size());
    LATENTKV_ASSIGN(const Buffer states, backend_->allocate(hidden.size() * sizeof(float)));
    const OutputView view = hidden_view(reinterpret_cast<float*>(states.data.get()));
    for (std::size_t index = 0; index < layers_.size(); ++index) {
      LATENTKV_TRY(backend_->upload(std::as_bytes(std::span(hidden)), states.span()));
      LayerArgs args = step.args(index, view, view);
      if (shares_schedule_) args.schedule = &schedule_;
      LATENTKV_TRY(layers_[index](cache.views()[index], args, workspace_.span()));
      LATENTKV_TRY(backend_->download(states.span(), std::as_writable_bytes(std::span(output))));
      std::transform(hidden.begin(), hidden.end(), output.begin(), hidden.begin(), std::plus());
    }
    return hidden;
  }

  Floats extend(SequenceId id, const Tokens& tokens) {
    return must(step({id}, {static_cast<int>(tokens.size())}, tokens));
  }

  /// The states of the last `count` of `tokens`, from one prefill of a sequence of its own.
  Floats alone(const Tokens& tokens, std::size_t count) {
    const SequenceId id = cache.add_sequence();
    const Floats all = extend(id, tokens);
    must(cache.release(id));
    return rows(all, tokens.size() - count, count);
  }

  std::size_t workspace_bytes() const { return workspace_.size; }

  PagedCache cache;

 private:
  static CacheOptions cache_options(const RunnerSetup& setup) {
    CacheOptions options{
        .cache_format = setup.format, .page_size = setup.page_size, .max_tokens = setup.max_tokens};
    options.trim_windows = true;
    options.max_sequences = kSequences;
    options.max_step_tokens = setup.max_step_tokens;
    options.max_rollback = kRollback;
    return options;
  }

  template <class Layer>
  void add(Result<Layer> made) {
    const Layer layer = must(std::move(made));
    if (layer.workspace_bytes() > workspace_.size)
      workspace_ = must(backend_->allocate(layer.workspace_bytes()));
    must(schedule_.add(layer));
    layers_.push_back(
        [layer](const CacheView& rows, const LayerArgs& args, std::span<std::byte> workspace) {
          return layer.forward(rows, args, workspace);
        });
  }

  BackendPtr backend_;
  std::vector<std::function<Status(const CacheView&, const LayerArgs&, std::span<std::byte>)>>
      layers_;
  Buffer workspace_;
  StepSchedule schedule_;
  bool shares_schedule_;
};

inline Tokens concatenated(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Runs a deep draft tree beside a long prefill and a decode, keeps a path whose rows have to move,
/// and goes on. Each node must equal its path run as a plain sequence.
inline void check_tree_beside_prefill(ModelRunner& runner, int prefix_tokens) {
  ModelRunner plain(mixed_model());
  // The second branch is deeper than the windows.
  const std::vector<int> parents = {-1, 0, 1, 0, 3, 4, 5, 6, 7, 8, 9, 10};
  const Tokens prefix = random_ids(prefix_tokens, 1);
  const Tokens nodes = random_ids(parents.size(), 2);
  const Tokens prompt = random_ids(70, 3);
  std::vector<Tokens> paths;
  std::vector<std::uint64_t> drafts(prompt.size());
  for (std::size_t node = 0; node < parents.size(); ++node) {
    const int parent = parents[node];
    paths.push_back(concatenated(parent < 0 ? prefix : paths[parent], {nodes[node]}));
    drafts.push_back((parent < 0 ? 0 : drafts[prompt.size() + parent]) | std::uint64_t{1} << node);
  }
  drafts.push_back(0);

  const SequenceId drafting = runner.cache.add_sequence();
  runner.extend(drafting, prefix);
  const SequenceId decoding = must(runner.cache.fork(drafting));
  const Floats found =
      must(runner.step({runner.cache.add_sequence(), drafting, decoding}, {70, 12, 1},
                       concatenated(concatenated(prompt, nodes), {5}), drafts));
  Floats expected = plain.alone(prompt, prompt.size());
  for (const Tokens& path : paths) {
    expected = joined(expected, plain.alone(path, 1));
  }
  expected = joined(expected, plain.alone(concatenated(prefix, {5}), 1));
  CHECK(relative_error(found, expected) < kExactTolerance);

  must(runner.cache.commit_path(drafting, 12, std::vector{0, 3, 4}));
  CHECK(relative_error(runner.extend(drafting, {7}), plain.alone(concatenated(paths[4], {7}), 1)) <
        kExactTolerance);
}

}  // namespace latentkv::testing
