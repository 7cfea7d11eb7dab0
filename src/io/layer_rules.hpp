// Counts a model's layers, and reads what the config sets for single ones.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "compression_rules.hpp"
#include "latentkv/config/model_arch_config.hpp"
#include "layer_roles.hpp"
#include "layer_spec.hpp"

namespace latentkv::detail {

/// The sizes that one layer may have of its own, each with its limit.
inline constexpr std::pair<std::string_view, int> kLayerSizes[] = {
    {"num_attention_heads", kMaxHeads},  {"num_key_value_heads", kMaxHeads},
    {"head_dim", kMaxHeadWidth},         {"q_lora_rank", kMaxHeadWidth},
    {"kv_lora_rank", kMaxHeadWidth},     {"qk_nope_head_dim", kMaxHeadWidth},
    {"qk_rope_head_dim", kMaxHeadWidth}, {"qk_head_dim", kMaxHeadWidth},
    {"v_head_dim", kMaxHeadWidth},       {"sliding_window", kMaxTokenCount}};

class LayerRules : LayerLists {
 public:
  /// One spec for each layer.
  static std::vector<LayerSpec> specs_of(FieldReader& reader, int attentions_per_layer) {
    std::vector<LayerSpec> specs(count_layers(reader, attentions_per_layer));
    const std::string origin = LayerRoles::assign(reader, specs);
    reader.explain("num_attention_layers", attentions_per_layer == 1
                                               ? origin
                                               : concat(attentions_per_layer, " in ", origin));
    LayerRules rules(reader, specs);
    rules.read_sizes_by_layer();
    rules.read_per_layer_config();
    rules.read_block_configs();
    rules.mark_shared_selections();
    CompressionRules::apply(reader, specs);
    rules.mark_exceptions();
    rules.confine_rope_to_windows();
    rules.read_cache_sources(attentions_per_layer);
    return specs;
  }

 private:
  using LayerLists::LayerLists;

  static int count_layers(FieldReader& reader, int attentions_per_layer) {
    // Where a layer has two attention modules, transformers' num_hidden_layers counts the modules.
    const bool counts_whole_layers = attentions_per_layer > 1 && reader.has("num_layers") &&
                                     !reader.is_overridden("num_hidden_layers");
    if (counts_whole_layers) reader.ignore_keys("num_hidden_layers");
    const std::string_view key = counts_whole_layers ? "num_layers" : "num_hidden_layers";
    if (!reader.has(key) && reader.is_list("layer_types")) {
      reader.explain("num_layers", "length of " + reader.source("layer_types"));
      const auto count = std::ssize(reader.texts("layer_types"));
      reader.fail(check_range("length of " + reader.name("layer_types"), count, 1, kMaxLayers));
      return reader.status().ok() ? static_cast<int>(count) : 1;
    }
    const int divisor = counts_whole_layers ? 1 : attentions_per_layer;
    const int count = reader.size(key, divisor, kMaxLayers);
    if (count % divisor != 0) reader.reject(key, concat("a multiple of ", divisor));
    reader.explain("num_layers", reader.source(key) + (divisor > 1 ? concat(" / ", divisor) : ""));
    return count / divisor;
  }

  /// Head counts may be lists, in which 0 marks a layer without attention.
  void read_sizes_by_layer() {
    read_heads_by_layer("num_attention_heads", "num_attention_heads");
    read_heads_by_layer("num_attention_heads_per_layer", "num_attention_heads");
    read_heads_by_layer("num_key_value_heads", "num_key_value_heads");
  }

  void read_heads_by_layer(std::string_view key, const std::string& size) {
    if (!reader_.is_list(key)) return;
    const auto counts = by_layer(key, reader_.ints(key));
    for (int i = 0; i < count_; ++i) {
      specs_[i].sizes[size] = checked_entry(key, i, counts[i], kMaxHeads);
      if (counts[i] != 0) continue;
      specs_[i].role = LayerRole::no_cache;
      reader_.explain("num_attention_layers", "but not where " + reader_.source(key) + " is 0");
    }
  }

  /// Returns false if `name` is not one of `kLayerSizes`.
  bool read_layer_size(const std::string& path, std::string_view name, LayerSpec& spec) {
    for (const auto& [key, limit] : kLayerSizes) {
      if (key != name) continue;
      const bool is_unlimited = key == "sliding_window" && reader_.is_unlimited(path);
      spec.sizes[std::string(key)] = is_unlimited ? 0 : reader_.size(path, 0, limit, 0);
      return true;
    }
    return false;
  }

  /// A layer's own window makes it slide, unless `layer_types` says otherwise.
  static void slide_if_given_window(LayerSpec& spec) {
    const auto window = spec.sizes.find("sliding_window");
    if (window == spec.sizes.end() || window->second == 0) return;
    if (spec.role == LayerRole::full && spec.type.empty()) spec.role = LayerRole::sliding;
  }

  /// Reads transformers' per-layer settings, such as {"05": {"head_dim": 512}}.
  void read_per_layer_config() {
    if (!reader_.has("per_layer_config")) return;
    for (const std::string_view number : reader_.members("per_layer_config")) {
      const int layer = parse_number<int>(number).value_or(-1);
      const std::string path = concat("per_layer_config.", number);
      if (layer < 0) reader_.warn(reader_.name(path) + " names no layer, and is not applied");
      if (layer < 0 || layer >= count_) continue;
      for (const std::string_view name : reader_.members(path)) {
        if (read_layer_size(concat(path, ".", name), name, specs_[layer])) continue;
        if (name.ends_with("intermediate_size")) continue;
        specs_[layer].unknown = concat("key '", printable(name), "' of per_layer_config");
      }
      slide_if_given_window(specs_[layer]);
    }
  }

  /// Nemotron's searched architectures describe the attention of each layer in a list.
  void read_block_configs() {
    if (!reader_.is_object("block_configs.0.attention")) return;
    reader_.ignore_keys("block_configs");
    reader_.explain("num_attention_layers", "but not where block_configs has none");
    for (int i = 0; i < count_ && reader_.status().ok(); ++i) {
      read_block_config(concat("block_configs.", i, ".attention"), specs_[i]);
      if (specs_[i].role == LayerRole::no_cache) continue;
      for (const std::string_view name : reader_.members(concat("block_configs.", i))) {
        if (name == "attention" || name == "ffn") continue;
        if (!reader_.has(concat("block_configs.", i, ".", name))) continue;
        specs_[i].unknown = concat("key '", printable(name), "' of block_configs");
      }
    }
  }

  void read_block_config(const std::string& block, LayerSpec& spec) {
    if (reader_.flag(block + ".no_op") || reader_.flag(block + ".replace_with_linear")) {
      spec.role = LayerRole::no_cache;
      return;
    }
    for (const std::string_view name : reader_.members(block)) {
      const std::string path = concat(block, ".", name);
      if (!reader_.is_on(path) || read_layer_size(path, name, spec)) continue;
      if (name == "n_heads_in_group") {
        const int heads = reader_.size("num_attention_heads", 1, kMaxHeads);
        const int group = reader_.size(path, 1, heads);
        if (heads % group != 0) reader_.reject(path, concat("a divisor of ", heads, " heads"));
        spec.sizes["num_key_value_heads"] = heads / group;
      } else if (name == "window_length") {
        read_layer_size(path, "sliding_window", spec);
      } else {
        spec.unknown = concat("key '", printable(name), "' of block_configs");
      }
    }
    if (spec.sizes.contains("sliding_window")) spec.role = LayerRole::sliding;
  }

  void mark_shared_selections() {
    const char* key = reader_.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
    reader_.ignore_keys("index_topk_pattern");
    std::vector<std::string> types;
    if (reader_.is_word(key)) {
      for (const char letter : by_layer(key, reader_.text(key))) {
        types.emplace_back(1, letter);
      }
    } else if (reader_.has(key)) {
      types = by_layer(key, reader_.texts(key));
    }
    const int period = std::max(reader_.size("index_topk_freq", 0, kMaxLayers, 1), 1);
    const int offset = reader_.size("index_skip_topk_offset", 0, kMaxLayers, 2);
    for (int i = 0; i < count_; ++i) {
      if (types.empty()) {
        specs_[i].shares_selection = std::max(i - offset + 1, 0) % period != 0;
      } else if (types[i] == "shared" || types[i] == "S") {
        specs_[i].shares_selection = true;
      } else if (types[i] != "full" && types[i] != "F" && specs_[i].role == LayerRole::full) {
        reader_.fail(invalid(reader_.name(key), "[", i, "] is '", printable(types[i]),
                             "', expected 'full' or 'shared'"));
      }
    }
  }

  /// Layers that attend to another modality, read an earlier layer's cache, skip RoPE, or read a
  /// wider input.
  void mark_exceptions() {
    const std::vector<bool> attends_elsewhere = listed_layers("cross_attention_layers");
    const int first_sharing = count_ - reader_.size("num_kv_shared_layers", 0, kMaxLayers, 0);
    // Despite the key's name, 1 marks a layer with RoPE.
    std::vector<std::int64_t> has_rope = reader_.ints("no_rope_layers");
    if (!has_rope.empty()) has_rope = by_layer("no_rope_layers", std::move(has_rope));
    const int no_rope_period = reader_.size("no_rope_layer_interval", 0, kMaxLayers, 0);
    // An EAGLE-3 draft's first layer reads a token's embedding beside the hidden state.
    specs_[0].has_double_input = reader_.flag("eagle3_input");
    for (int i = 0; i < count_; ++i) {
      if (attends_elsewhere[i]) specs_[i].role = LayerRole::no_cache;
      specs_[i].shares_cache = first_sharing > 0 && i >= first_sharing;
      const bool ends_period = no_rope_period > 0 && (i + 1) % no_rope_period == 0;
      specs_[i].has_rope = has_rope.empty() ? !ends_period : has_rope[i] != 0;
    }
  }

  /// Some families that have sliding layers leave RoPE out of the others.
  void confine_rope_to_windows() {
    const auto slides = [](const LayerSpec& spec) { return spec.role == LayerRole::sliding; };
    if (!reader_.flag("full_layers_lack_rope") ||
        std::none_of(specs_.begin(), specs_.end(), slides)) {
      return;
    }
    // Cohere's layers without experts keep it, if none of them slides.
    std::vector<std::string> blocks;
    if (reader_.size("prefix_dense_sliding_window_pattern", 0, kMaxLayers, 0) == 1) {
      blocks = reader_.texts("mlp_layer_types");
    }
    blocks.resize(count_);
    for (int i = 0; i < count_; ++i) {
      if (!slides(specs_[i]) && blocks[i] != "dense") specs_[i].has_rope = false;
    }
  }

  /// Each layer names the one whose cached rows it reads.
  void read_cache_sources(int attentions_per_layer) {
    const char* key = "kv_source_layers";
    if (attentions_per_layer > 1 || !reader_.has(key)) return;
    const auto sources = by_layer(key, reader_.ints(key));
    std::vector<int> module_of(count_);
    int modules = 0;
    for (int i = 0; i < count_; ++i) {
      if (specs_[i].role == LayerRole::no_cache) continue;
      module_of[i] = modules++;
      const int source = checked_entry(key, i, sources[i], i);
      if (source == i) continue;
      if (specs_[source].role == LayerRole::no_cache || specs_[source].shares_cache) {
        reader_.fail(invalid(reader_.name(key), "[", i, "] is ", source,
                             ", expected a layer with a cache of its own"));
      }
      specs_[i].shares_cache = true;
      specs_[i].cache_source_distance = module_of[i] - module_of[source];
    }
  }
};

}  // namespace latentkv::detail
