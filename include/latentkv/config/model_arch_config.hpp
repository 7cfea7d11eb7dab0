// The attention of a whole model, layer by layer. The one source of every dimension and scale.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "latentkv/config/attention_config.hpp"
#include "latentkv/core/status.hpp"

namespace latentkv {

inline constexpr int kMaxLayers = 4096;

/// Exists only when it is valid: it has at least one attention module, and all its modules have the
/// same hidden size.
class ModelArchConfig {
 public:
  /// The attention modules of one layer, in the order in which they run: usually one, two in
  /// LongCat, and none in a layer without a KV cache (linear attention, state space, MLP alone).
  using Layer = std::vector<AttentionConfig>;

  /// `num_layers` layers with the same attention.
  static Result<ModelArchConfig> create(AttentionFields fields, int num_layers) {
    LATENTKV_TRY(detail::check_range("num_hidden_layers", num_layers, 1, kMaxLayers));
    LATENTKV_ASSIGN(const AttentionConfig attention, AttentionConfig::create(std::move(fields)));
    return create(std::vector<Layer>(num_layers, Layer{attention}));
  }

  static Result<ModelArchConfig> create(std::vector<Layer> layers) {
    LATENTKV_TRY(detail::check_range("num_hidden_layers", std::ssize(layers), 1, kMaxLayers));
    ModelArchConfig model(std::move(layers));
    LATENTKV_TRY(model.check_modules());
    return model;
  }

  int num_layers() const { return static_cast<int>(layers_.size()); }
  std::span<const Layer> layers() const { return layers_; }

  int num_attentions() const { return static_cast<int>(attentions_.size()); }
  /// Every attention module of the model, in the order in which they run. Never empty.
  std::span<const AttentionConfig> attentions() const { return attentions_; }

  int hidden_size() const { return attentions_.front().dims().hidden_size; }

  /// Whether any module caches a latent or a shared row.
  bool is_mla() const {
    return std::any_of(attentions_.begin(), attentions_.end(), [](const AttentionConfig& module) {
      return module.kind() != AttentionKind::grouped;
    });
  }

  /// The width of the widest cached key.
  int head_size() const {
    int max_size = 0;
    for (const AttentionConfig& module : attentions_) {
      max_size = std::max(max_size, module.dims().head_size());
    }
    return max_size;
  }

  /// The model truncated to its first `count` layers.
  Result<ModelArchConfig> first_layers(int count) const {
    LATENTKV_TRY(detail::check_range("number of layers", count, 1, num_layers()));
    return create(std::vector<Layer>(layers_.begin(), layers_.begin() + count));
  }

  /// The model as one of `ranks` tensor-parallel ranks holds it. An error lists the possible
  /// splits.
  Result<ModelArchConfig> shard(int ranks) const {
    const auto is_possible = [&](int size) {
      return std::all_of(
          attentions_.begin(), attentions_.end(),
          [&](const AttentionConfig& module) { return detail::can_shard(module.dims(), size); });
    };
    if (!is_possible(ranks)) {
      return detail::shard_error(ranks, attentions_.front().dims().num_heads, is_possible);
    }
    // Equal modules are sharded once, so that they keep sharing their fields.
    Layer originals;
    Layer shards;
    std::vector<Layer> layers = layers_;
    for (Layer& layer : layers) {
      for (AttentionConfig& module : layer) {
        const auto index =
            std::find(originals.begin(), originals.end(), module) - originals.begin();
        if (index == std::ssize(originals)) {
          LATENTKV_ASSIGN(AttentionConfig part, module.shard(ranks));
          originals.push_back(module);
          shards.push_back(std::move(part));
        }
        module = shards[index];
      }
    }
    return create(std::move(layers));
  }

  bool operator==(const ModelArchConfig& other) const { return layers_ == other.layers_; }

 private:
  explicit ModelArchConfig(std::vector<Layer> layers) : layers_(std::move(layers)) {
    for (const Layer& layer : layers_) {
      attentions_.insert(attentions_.end(), layer.begin(), layer.end());
    }
  }

  Status check_modules() const {
    if (attentions_.empty()) {
      return detail::invalid("none of the ", num_layers(),
                             " layers has attention with a KV cache, expected at least one");
    }
    bool has_selection = false;
    for (const AttentionConfig& module : attentions_) {
      LATENTKV_TRY(detail::check_range("hidden_size", module.dims().hidden_size, hidden_size(),
                                       hidden_size()));
      const std::optional<IndexerConfig>& indexer = module.fields().indexer;
      if (indexer && indexer->shared && !has_selection) {
        return detail::invalid(
            "indexer_types starts with 'shared', expected 'full': no earlier "
            "layer makes a selection");
      }
      has_selection = has_selection || indexer.has_value();
    }
    for (int index = 0; index < num_attentions(); ++index) {
      LATENTKV_TRY(check_cache_source(index));
      LATENTKV_TRY(check_entry_source(index));
    }
    return {};
  }

  Status check_entry_source(int index) const {
    const AttentionFields& fields = attentions_[index].fields();
    const int source = index - fields.compressor.source_distance;
    if (source == index) return {};
    if (source >= 0 && attentions_[source].fields().compressor.source_distance == 0 &&
        attentions_[source].fields().compress_ratio == fields.compress_ratio) {
      return {};
    }
    return detail::invalid("attention module ", index, " reads the entries of module ", source,
                           ", expected one with a compressor of ratio ", fields.compress_ratio);
  }

  Status check_cache_source(int index) const {
    const AttentionConfig& module = attentions_[index];
    const int distance = module.fields().cache_source_distance;
    if (distance == 0) return {};
    const auto refuse = [&](const char* cause) {
      return detail::invalid("attention module ", index, " reads the cache of module ",
                             index - distance, ", which ", cause);
    };
    if (distance > index) return refuse("does not exist");
    const AttentionConfig& source = attentions_[index - distance];
    if (source.fields().shares_cache) return refuse("has none of its own");
    const auto row = [](const AttentionConfig& one) {
      const AttentionShape& shape = one.shape();
      return std::tuple(one.kind(), shape.num_kv_heads(), shape.key_dim(), shape.rope_dim(),
                        shape.value_dim(), one.rope().layout, one.fields().sliding_window);
    };
    return row(source) == row(module) ? Status() : refuse("has other widths, RoPE or window");
  }

  std::vector<Layer> layers_;
  std::vector<AttentionConfig> attentions_;
};

namespace detail {

/// Returns `read(module)` if it is the same for all modules, and nothing otherwise.
template <class Read>
auto common_value(const ModelArchConfig& model, const Read& read) {
  std::optional value = read(model.attentions().front());
  for (const AttentionConfig& module : model.attentions()) {
    if (read(module) != *value) return decltype(value)();
  }
  return value;
}

}  // namespace detail
}  // namespace latentkv
