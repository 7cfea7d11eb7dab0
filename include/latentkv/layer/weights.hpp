// The weights of one attention module. They exist only when complete, wherever they came from.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/config/attention_config.hpp"
#include "latentkv/detail/layer/module_loader.hpp"
#include "latentkv/detail/layer/placed_copies.hpp"
#include "latentkv/layer/module_prefix.hpp"
#include "latentkv/layer/runnable.hpp"
#include "latentkv/layer/weight_options.hpp"

namespace latentkv {

namespace detail {

/// The output projection, gate and sinks, which MLA and GQA have in common.
struct OutputTensors {
  Linear o_proj;
  std::optional<Linear> gate;
  SharedArray<float> sinks;  ///< [heads], or empty.
};

/// Head h's query at position p is multiplied by slope[h] * (1 + ln(p + 1)) + offset[h]. Both are
/// [heads], or empty if the module has no such scale.
struct QueryScaleTensors {
  SharedArray<float> slope;
  SharedArray<float> offset;
};

struct IndexerTensors {
  Linear query;
  Linear key;
  SharedArray<float> key_norm_weight;  ///< [index_head_dim]
  SharedArray<float> key_norm_bias;    ///< [index_head_dim], or empty for an RMSNorm.
  Linear head_weights;
  SharedArray<float> pool_bias;          ///< [pool_size, index_head_dim], or empty without pools.
  SharedArray<float> pool_gate;          ///< [index_head_dim, hidden], or empty without pools.
  SharedArray<float> input_norm_weight;  ///< [hidden], or empty if the query latent is read.
  SharedArray<float> input_norm_bias;
  QueryScaleTensors query_scale;
};

struct MlaTensors {
  std::optional<Linear> q_a_proj;
  SharedArray<float> q_a_norm;
  Linear query;                     ///< `q_b_proj`, or `q_proj` where there is no query latent.
  std::optional<Linear> kv_a_proj;  ///< Absent if the module shares a cache.
  SharedArray<float> kv_a_norm;
  Linear kv_b_proj;
  OutputTensors output;
  std::optional<IndexerTensors> indexer;  ///< Also absent if the selection is shared.
  SharedArray<float> rope_key_norm;       ///< [rope], or empty.
  QueryScaleTensors query_scale;
  std::vector<float> rope_alpha;  ///< [rope / 2] in host memory, or empty.
};

struct GqaTensors {
  Linear query;
  Linear key;
  Linear value;
  OutputTensors output;
};

/// The config of the shard that `options` asks for, if a layer of `kind` can run it.
inline Result<AttentionConfig> runnable_shard(const AttentionConfig& config, AttentionKind kind,
                                              const WeightOptions& options) {
  LATENTKV_TRY(check_runnable(config));
  if (config.kind() != kind) {
    return invalid("attention kind is ", to_string(config.kind()), ", expected ", to_string(kind));
  }
  LATENTKV_ASSIGN(AttentionConfig shard, config.shard(options.ranks));
  LATENTKV_TRY(check_range("rank", options.rank, 0, options.ranks - 1));
  return shard;
}

inline Result<OutputTensors> load_output(const ModuleLoader& loader, const WeightOptions& options) {
  LATENTKV_ASSIGN(const Linear o_proj, loader.linear("o_proj"));
  LATENTKV_ASSIGN(std::optional<Linear> gate, loader.optional_linear("linear_gate"));
  if (gate) gate = LinearShards::outputs(*gate, options.rank, options.ranks);
  LATENTKV_ASSIGN(const SharedArray<float> sinks, loader.floats("learnable_sink_param"));
  const std::size_t own_sinks = sinks.span().size() / options.ranks;
  return OutputTensors{LinearShards::inputs(o_proj, options.rank, options.ranks), gate,
                       sinks.part(options.rank * own_sinks, own_sinks)};
}

/// `prefix` is "" or "indexer.". Takes part `rank` of `ranks` of the heads.
inline Result<QueryScaleTensors> load_query_scale(const ModuleLoader& loader,
                                                  std::string_view prefix, int rank, int ranks) {
  LATENTKV_ASSIGN(std::vector<float> slope, loader.floats(concat(prefix, "ssmax_scaling.s")));
  LATENTKV_ASSIGN(std::vector<float> offset, loader.floats(concat(prefix, "ssmax_scaling.b")));
  for (std::size_t head = 0; head < slope.size(); ++head) {
    offset[head] -= slope[head];
  }
  const std::size_t heads = slope.size() / ranks;
  return QueryScaleTensors{SharedArray(std::move(slope)).part(rank * heads, heads),
                           SharedArray(std::move(offset)).part(rank * heads, heads)};
}

/// The logarithms of the learned factors of RoPE's frequencies, or nothing. The model has one such
/// tensor, beside its layers.
inline Result<std::vector<float>> load_rope_alpha(const AttentionConfig& config,
                                                  const TensorSource& source,
                                                  std::string_view prefix) {
  if (!config.rope().learned_frequencies) return std::vector<float>();
  const TensorShape shape = {config.dims().rope_dim() / 2};
  if (prefix.starts_with("blk.")) {  // GGUF stores the factors' reciprocals.
    LATENTKV_ASSIGN(std::vector<float> alpha, load_floats(source, "rope_freqs.weight", shape));
    for (float& value : alpha) {
      value = -std::log(value);
    }
    return alpha;
  }
  const std::size_t layers = prefix.rfind("layers.");
  const std::string_view model = prefix.substr(0, layers == std::string_view::npos ? 0 : layers);
  return load_floats(source, concat(model, "lerope.alpha"), shape);
}

inline Result<IndexerTensors> load_indexer(const ModuleLoader& loader) {
  LATENTKV_ASSIGN(const Linear query, loader.linear("indexer.wq_b"));
  LATENTKV_ASSIGN(const Linear key, loader.linear("indexer.wk"));
  LATENTKV_ASSIGN(const Linear head_weights, loader.linear("indexer.weights_proj"));
  IndexerTensors tensors{.query = query, .key = key, .head_weights = head_weights};
  LATENTKV_ASSIGN(tensors.key_norm_weight, loader.floats("indexer.k_norm.weight"));
  LATENTKV_ASSIGN(tensors.key_norm_bias, loader.floats("indexer.k_norm.bias"));
  LATENTKV_ASSIGN(tensors.pool_bias, loader.floats("indexer.index_kpool_compress_ape"));
  LATENTKV_ASSIGN(tensors.pool_gate, loader.floats("indexer.index_kpool_compress_gate"));
  LATENTKV_ASSIGN(tensors.input_norm_weight, loader.floats("indexer.q_input_norm.weight"));
  LATENTKV_ASSIGN(tensors.input_norm_bias, loader.floats("indexer.q_input_norm.bias"));
  LATENTKV_ASSIGN(tensors.query_scale, load_query_scale(loader, "indexer.", 0, 1));
  return tensors;
}

}  // namespace detail

/// The weights of an MLA module. Matrices stay in the source's memory and type. The absorbed
/// matrices are submatrices of `kv_b_proj`, so there is nothing to prepare after loading.
/// Immutable, and cheap to copy.
class MlaWeights {
 public:
  /// `source` is a Checkpoint, DummyWeights or a TensorMap, and need not outlive the call; the
  /// data of a tensor without an `owner` must outlive the weights and their layers. `prefix` names
  /// the module, such as "model.layers.0.self_attn". `config` describes the whole module.
  static Result<MlaWeights> create(const AttentionConfig& config, const TensorSource& source,
                                   std::string_view prefix, const WeightOptions& options = {}) {
    LATENTKV_ASSIGN(const AttentionConfig shard,
                    detail::runnable_shard(config, AttentionKind::mla, options));
    const detail::ModuleLoader loader(config, source, prefix, options);
    LATENTKV_ASSIGN(const std::optional<Linear> q_a_proj, loader.optional_linear("q_a_proj"));
    LATENTKV_ASSIGN(const Linear query, loader.linear(q_a_proj ? "q_b_proj" : "q_proj"));
    LATENTKV_ASSIGN(const std::optional<Linear> kv_a_proj,
                    loader.optional_linear("kv_a_proj_with_mqa"));
    LATENTKV_ASSIGN(const Linear kv_b_proj, loader.linear("kv_b_proj"));
    LATENTKV_ASSIGN(const detail::OutputTensors output, detail::load_output(loader, options));
    detail::MlaTensors tensors{
        .q_a_proj = q_a_proj,
        .query = detail::LinearShards::outputs(query, options.rank, options.ranks),
        .kv_a_proj = kv_a_proj,
        .kv_b_proj = detail::LinearShards::outputs(kv_b_proj, options.rank, options.ranks),
        .output = output};
    LATENTKV_ASSIGN(tensors.q_a_norm, loader.floats("q_a_layernorm.weight"));
    LATENTKV_ASSIGN(tensors.kv_a_norm, loader.floats("kv_a_layernorm.weight"));
    LATENTKV_ASSIGN(tensors.rope_key_norm, loader.floats("k_rope_only_layernorm.weight"));
    LATENTKV_ASSIGN(tensors.query_scale,
                    detail::load_query_scale(loader, "", options.rank, options.ranks));
    LATENTKV_ASSIGN(tensors.rope_alpha, detail::load_rope_alpha(config, source, prefix));
    if (config.fields().indexer && !config.fields().indexer->shared) {
      LATENTKV_ASSIGN(tensors.indexer, detail::load_indexer(loader));
    }
    LATENTKV_TRY(loader.check_all_used());
    return MlaWeights(shard, std::move(tensors));
  }

  /// The config of the heads that these weights hold.
  const AttentionConfig& config() const { return config_; }

 private:
  friend class MlaLayer;

  MlaWeights(AttentionConfig config, detail::MlaTensors tensors)
      : config_(std::move(config)),
        tensors_(
            std::make_shared<const detail::PlacedCopies<detail::MlaTensors>>(std::move(tensors))) {}

  AttentionConfig config_;
  std::shared_ptr<const detail::PlacedCopies<detail::MlaTensors>> tensors_;
};

/// The weights of an MHA, GQA or MQA module, with the same contract as MlaWeights.
class GqaWeights {
 public:
  static Result<GqaWeights> create(const AttentionConfig& config, const TensorSource& source,
                                   std::string_view prefix, const WeightOptions& options = {}) {
    LATENTKV_ASSIGN(const AttentionConfig shard,
                    detail::runnable_shard(config, AttentionKind::grouped, options));
    const detail::ModuleLoader loader(config, source, prefix, options);
    LATENTKV_ASSIGN(const Linear query, loader.linear("q_proj"));
    LATENTKV_ASSIGN(const Linear key, loader.linear("k_proj"));
    LATENTKV_ASSIGN(const Linear value, loader.linear("v_proj"));
    LATENTKV_ASSIGN(const detail::OutputTensors output, detail::load_output(loader, options));
    LATENTKV_TRY(loader.check_all_used());
    // With more ranks than KV heads, neighbouring ranks hold the same KV head.
    const int kv_parts = std::min(options.ranks, config.dims().num_kv_heads());
    const int kv_part = options.rank / (options.ranks / kv_parts);
    return GqaWeights(shard,
                      {.query = detail::LinearShards::outputs(query, options.rank, options.ranks),
                       .key = detail::LinearShards::outputs(key, kv_part, kv_parts),
                       .value = detail::LinearShards::outputs(value, kv_part, kv_parts),
                       .output = output});
  }

  const AttentionConfig& config() const { return config_; }

 private:
  friend class GqaLayer;

  GqaWeights(AttentionConfig config, detail::GqaTensors tensors)
      : config_(std::move(config)),
        tensors_(
            std::make_shared<const detail::PlacedCopies<detail::GqaTensors>>(std::move(tensors))) {}

  AttentionConfig config_;
  std::shared_ptr<const detail::PlacedCopies<detail::GqaTensors>> tensors_;
};

}  // namespace latentkv
