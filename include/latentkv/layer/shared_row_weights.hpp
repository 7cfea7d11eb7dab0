// The weights of a DeepSeek-V4 attention module.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/detail/layer/placed_copies.hpp"
#include "latentkv/detail/layer/placement.hpp"
#include "latentkv/layer/weights.hpp"

namespace latentkv {
namespace detail {

struct CompressorTensors {
  Linear values;
  Linear gate;
  SharedArray<float> position_bias;  ///< [ratio, values.outputs()]
  SharedArray<float> norm;           ///< [the width of an entry]
};

struct EntryIndexerTensors {
  CompressorTensors compressor;
  Linear query;
  Linear head_weights;
};

struct SharedRowTensors {
  Linear q_a_proj;
  Linear q_b_proj;
  Linear kv_proj;
  Linear o_a_proj;  ///< [groups * o_lora_rank, a group's heads * head_dim]
  Linear o_b_proj;
  SharedArray<float> q_a_norm;
  SharedArray<float> kv_norm;
  SharedArray<float> head_norm;  ///< [head_dim] ones, as the norm on each head has no weight.
  SharedArray<float> sinks;
  std::optional<CompressorTensors> compressor;
  std::optional<EntryIndexerTensors> indexer;
};

inline Status place(const Backend& backend, CompressorTensors& tensors) {
  return place_all(backend, tensors.values, tensors.gate, tensors.position_bias, tensors.norm);
}

inline Status place(const Backend& backend, EntryIndexerTensors& tensors) {
  return place_all(backend, tensors.compressor, tensors.query, tensors.head_weights);
}

inline Status place(const Backend& backend, SharedRowTensors& tensors) {
  return place_all(backend, tensors.q_a_proj, tensors.q_b_proj, tensors.kv_proj, tensors.o_a_proj,
                   tensors.o_b_proj, tensors.q_a_norm, tensors.kv_norm, tensors.head_norm,
                   tensors.sinks, tensors.compressor, tensors.indexer);
}

inline Result<CompressorTensors> load_compressor(const ModuleLoader& loader,
                                                 const std::string& prefix) {
  LATENTKV_ASSIGN(const Linear values, loader.linear(prefix + "kv_proj"));
  LATENTKV_ASSIGN(const Linear gate, loader.linear(prefix + "gate_proj"));
  CompressorTensors tensors{values, gate};
  LATENTKV_ASSIGN(tensors.position_bias, loader.floats(prefix + "position_bias"));
  LATENTKV_ASSIGN(tensors.norm, loader.floats(prefix + "kv_norm.weight"));
  return tensors;
}

inline Result<EntryIndexerTensors> load_entry_indexer(const ModuleLoader& loader) {
  const std::string prefix = "compressor.indexer.";
  LATENTKV_ASSIGN(const CompressorTensors compressor, load_compressor(loader, prefix));
  LATENTKV_ASSIGN(const Linear query, loader.linear(prefix + "q_b_proj"));
  LATENTKV_ASSIGN(const Linear head_weights, loader.linear(prefix + "weights_proj"));
  return EntryIndexerTensors{compressor, query, head_weights};
}

}  // namespace detail

/// Has the same contract as MlaWeights. A tensor-parallel rank gets whole output groups or, with
/// more ranks than groups, a part of one. Every rank has the compressor and the indexer.
class SharedRowWeights {
 public:
  static Result<SharedRowWeights> create(const AttentionConfig& config, const TensorSource& source,
                                         std::string_view prefix,
                                         const WeightOptions& options = {}) {
    using detail::LinearShards;
    LATENTKV_ASSIGN(const AttentionConfig shard,
                    detail::runnable_shard(config, AttentionKind::shared_row, options));
    const detail::ModuleLoader loader(config, source, prefix, options);
    LATENTKV_ASSIGN(const Linear q_a_proj, loader.linear("q_a_proj"));
    LATENTKV_ASSIGN(const Linear q_b_proj, loader.linear("q_b_proj"));
    LATENTKV_ASSIGN(const Linear kv_proj, loader.linear("kv_proj"));
    LATENTKV_ASSIGN(const Linear o_a_proj, loader.linear("o_a_proj"));
    LATENTKV_ASSIGN(const Linear o_b_proj, loader.linear("o_b_proj"));
    const int group_parts = std::min(options.ranks, config.dims().o_groups);
    const int ranks_per_group = options.ranks / group_parts;
    const int group_part = options.rank / ranks_per_group;
    detail::SharedRowTensors tensors{
        .q_a_proj = q_a_proj,
        .q_b_proj = LinearShards::outputs(q_b_proj, options.rank, options.ranks),
        .kv_proj = kv_proj,
        .o_a_proj = LinearShards::inputs(LinearShards::outputs(o_a_proj, group_part, group_parts),
                                         options.rank % ranks_per_group, ranks_per_group),
        .o_b_proj = LinearShards::inputs(o_b_proj, group_part, group_parts)};
    LATENTKV_ASSIGN(tensors.q_a_norm, loader.floats("q_a_norm.weight"));
    LATENTKV_ASSIGN(tensors.kv_norm, loader.floats("kv_norm.weight"));
    tensors.head_norm = std::vector<float>(config.dims().head_size(), 1.0F);
    LATENTKV_ASSIGN(const detail::SharedArray<float> sinks, loader.floats("learnable_sink_param"));
    const std::size_t own_sinks = sinks.span().size() / options.ranks;
    tensors.sinks = sinks.part(options.rank * own_sinks, own_sinks);
    if (config.fields().compress_ratio > 0) {
      LATENTKV_ASSIGN(tensors.compressor, detail::load_compressor(loader, "compressor."));
    }
    if (config.fields().indexer) {
      LATENTKV_ASSIGN(tensors.indexer, detail::load_entry_indexer(loader));
    }
    LATENTKV_TRY(loader.check_all_used());
    return SharedRowWeights(shard, std::move(tensors));
  }

  const AttentionConfig& config() const { return config_; }

 private:
  friend class SharedRowLayer;

  SharedRowWeights(AttentionConfig config, detail::SharedRowTensors tensors)
      : config_(std::move(config)),
        tensors_(std::make_shared<const detail::PlacedCopies<detail::SharedRowTensors>>(
            std::move(tensors))) {}

  AttentionConfig config_;
  std::shared_ptr<const detail::PlacedCopies<detail::SharedRowTensors>> tensors_;
};

}  // namespace latentkv
