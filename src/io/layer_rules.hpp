// Which layers have attention, and the ways in which each differs from the others.
#pragma once

#include <algorithm>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "field_reader.hpp"
#include "latentkv/config/model_arch_config.hpp"

namespace latentkv::detail {

enum class LayerRole { no_cache, full, sliding, chunked, unknown };

/// Layers with equal plans have the same attention.
struct LayerPlan {
  LayerRole role = LayerRole::full;
  std::string unknown;  ///< A setting of this layer that no rule understands, or empty.
  bool shares_selection = false;
  bool shares_cache = false;
  bool has_rope = true;
  int compress_ratio = 0;
  bool indexes_compressed_rows = false;
  // Sizes given for this layer alone.
  std::optional<int> num_heads;
  std::optional<int> num_kv_heads;
  std::optional<int> head_dim;
  std::optional<int> sliding_window;

  bool operator==(const LayerPlan&) const = default;
};

inline constexpr std::pair<LayerRole, std::string_view> kLayerTypes[] = {
    {LayerRole::full,
     "full_attention attention global_attention global hybrid deepseek_sparse_attention "
     "compressed_sparse_attention heavily_compressed_attention"},
    {LayerRole::sliding, "sliding_attention local_attention local hybrid_sliding"},
    {LayerRole::chunked, "chunked_attention"},
    {LayerRole::no_cache, "linear_attention mamba mamba2 conv recurrent kda mlp moe"},
};

class LayerRules {
 public:
  /// One plan for each layer.
  static std::vector<LayerPlan> plan(FieldReader& reader, int attentions_per_layer) {
    LayerRules rules(reader, count_layers(reader, attentions_per_layer));
    const std::string origin = rules.assign_roles();
    reader.explain("num_attention_layers", attentions_per_layer == 1
                                               ? origin
                                               : concat(attentions_per_layer, " in ", origin));
    rules.read_sizes_by_layer();
    rules.read_per_layer_config();
    rules.mark_shared_selections();
    rules.read_compression();
    rules.mark_exceptions();
    return std::move(rules.plans_);
  }

 private:
  LayerRules(FieldReader& reader, int count) : reader_(reader), count_(count), plans_(count) {}

  static int count_layers(FieldReader& reader, int attentions_per_layer) {
    // Where a layer has two attention modules, transformers' num_hidden_layers counts the modules.
    const bool counts_whole_layers = attentions_per_layer > 1 && reader.has("num_layers") &&
                                     !reader.is_overridden("num_hidden_layers");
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

  /// A list with an entry for each layer. Extra entries belong to speculative-decoding layers, or
  /// to layers that an override has cut.
  template <class List>
  List by_layer(std::string_view key, List list) {
    if (std::ssize(list) < count_) {
      reader_.fail(invalid(reader_.name(key), " has ", list.size(),
                           " entries, expected one for each of ", count_, " layers"));
    }
    list.resize(count_);
    return list;
  }

  int checked_entry(std::string_view key, int layer, std::int64_t value, int high) {
    const Status status = check_range(concat("[", layer, "]"), value, 0, high);
    if (status.ok()) return static_cast<int>(value);
    reader_.fail(invalid(reader_.name(key), status.message()));
    return 0;
  }

  /// Whether each layer is in the list of indices `key`, in which the first layer is `base`.
  std::vector<bool> listed_layers(std::string_view key, int base = 0) {
    std::vector<bool> listed(count_);
    for (const std::int64_t index : reader_.ints(key)) {
      if (index < base) reader_.reject(key, concat("layer numbers from ", base));
      if (index >= base && index - base < count_) listed[index - base] = true;
    }
    return listed;
  }

  /// Layers for which `is_full` holds get full attention; the rest get the role `others`.
  template <class Predicate>
  void split(LayerRole others, const Predicate& is_full) {
    for (int i = 0; i < count_; ++i) {
      plans_[i].role = is_full(i) ? LayerRole::full : others;
    }
  }

  bool has_window() {
    return reader_.is_on("sliding_window") && !reader_.is_unlimited("sliding_window");
  }

  /// Returns the rule that applied, as do `assign_named_roles` and `assign_hybrid_roles`.
  std::string assign_roles() {
    if (!reader_.flag("use_attention", true)) {
      split(LayerRole::no_cache, [](int /*layer*/) { return false; });
      return reader_.source("use_attention");
    }
    if (reader_.has("layer_types")) return assign_named_roles();
    if (std::optional<std::string> origin = assign_hybrid_roles()) return *origin;
    assign_sliding_roles();
    return "every layer";
  }

  std::string assign_named_roles() {
    const auto names = by_layer("layer_types", reader_.texts("layer_types"));
    for (int i = 0; i < count_; ++i) {
      plans_[i].role = LayerRole::unknown;
      for (const auto& [role, known] : kLayerTypes) {
        const std::vector<std::string_view> list = words(known);
        if (std::find(list.begin(), list.end(), names[i]) != list.end()) plans_[i].role = role;
      }
      if (plans_[i].role != LayerRole::unknown) continue;
      plans_[i].unknown = concat("layer type '", printable(names[i]), "'");
      reader_.cannot_derive("num_attention_layers", "a layer type is not known");
    }
    return reader_.source("layer_types");
  }

  std::optional<std::string> assign_hybrid_roles() {
    constexpr std::string_view kFullLayers = "linear_attn_config.full_attn_layers";
    if (reader_.has(kFullLayers)) {
      // Kimi counts from 1 and GLM from 0. Together the two lists name every layer, so they show
      // which base is used.
      const bool has_layer_0 =
          listed_layers(kFullLayers)[0] || listed_layers("linear_attn_config.kda_layers")[0];
      const int base = has_layer_0 ? 0 : 1;
      const std::vector<bool> listed = listed_layers(kFullLayers, base);
      split(LayerRole::no_cache, [&](int i) { return listed[i]; });
      return concat(kFullLayers, ", counted from ", base);
    }
    if (const char* key = "attn_layer_indices"; reader_.has(key)) {
      const std::vector<bool> listed = listed_layers(key);
      split(LayerRole::no_cache, [&](int i) { return listed[i]; });
      return reader_.source(key);
    }
    if (const char* key = "hybrid_override_pattern"; reader_.has(key)) {
      const std::string pattern = by_layer(key, reader_.text(key));
      split(LayerRole::no_cache, [&](int i) { return pattern[i] == '*'; });
      return concat("'*' in ", key);
    }
    if (const std::vector<std::string> cycle = reader_.texts("block_types"); !cycle.empty()) {
      const bool slides = has_window();
      for (int i = 0; i < count_; ++i) {
        const LayerRole attends = slides ? LayerRole::sliding : LayerRole::full;
        plans_[i].role = cycle[i % cycle.size()] == "attention" ? attends : LayerRole::no_cache;
      }
      return "block_types, repeated";
    }
    if (const char* key = "attn_type_list"; reader_.has(key)) {
      const auto types = by_layer(key, reader_.ints(key));
      split(LayerRole::no_cache, [&](int i) { return types[i] != 0; });
      return key;
    }
    if (const char* key = "attn_layer_period"; reader_.has(key)) {
      const int period = reader_.size(key, 1, kMaxLayers);
      const int offset = reader_.size("attn_layer_offset", 0, period - 1, 0);
      split(LayerRole::no_cache, [&](int i) { return i % period == offset; });
      return concat(key, " and attn_layer_offset");
    }
    if (const char* key = "full_attention_interval"; reader_.has(key)) {
      const int interval = reader_.size(key, 1, kMaxLayers);
      split(LayerRole::no_cache, [&](int i) { return (i + 1) % interval == 0; });
      return concat("the last of every ", interval, " layers, by ", reader_.source(key));
    }
    return std::nullopt;
  }

  void assign_sliding_roles() {
    // Qwen's configs give a window that only use_sliding_window switches on.
    const bool has_first_window_layer = reader_.has("max_window_layers");
    if (!has_window() || !reader_.flag("use_sliding_window", !has_first_window_layer)) {
      return;
    }
    const char* key =
        reader_.has("hybrid_layer_pattern") ? "hybrid_layer_pattern" : "sliding_window_pattern";
    if (reader_.is_list(key)) {
      const auto slides = by_layer(key, reader_.ints(key));
      split(LayerRole::sliding, [&](int i) { return slides[i] == 0; });
    } else if (reader_.is_word(key)) {
      const std::string cycle = reader_.text(key);  // Such as "LLLG": local and global.
      split(LayerRole::sliding,
            [&](int i) { return !cycle.empty() && cycle[i % cycle.size()] == 'G'; });
    } else if (const int period = reader_.size(key, 0, kMaxLayers, 0); period > 0) {
      split(LayerRole::sliding, [&](int i) { return (i + 1) % period == 0; });
    } else {
      const int first = reader_.size("max_window_layers", 0, kMaxLayers, 0);
      split(LayerRole::sliding, [&](int i) { return i < first; });
    }
  }

  /// Head counts may be lists, in which 0 marks a layer without attention.
  void read_sizes_by_layer() {
    read_heads_by_layer("num_attention_heads", &LayerPlan::num_heads);
    read_heads_by_layer("num_attention_heads_per_layer", &LayerPlan::num_heads);
    read_heads_by_layer("num_key_value_heads", &LayerPlan::num_kv_heads);
  }

  void read_heads_by_layer(std::string_view key, std::optional<int> LayerPlan::*field) {
    if (!reader_.is_list(key)) return;
    const auto counts = by_layer(key, reader_.ints(key));
    for (int i = 0; i < count_; ++i) {
      plans_[i].*field = checked_entry(key, i, counts[i], kMaxHeads);
      if (counts[i] != 0) continue;
      plans_[i].role = LayerRole::no_cache;
      reader_.explain("num_attention_layers", "but not where " + reader_.source(key) + " is 0");
    }
  }

  /// Reads transformers' per-layer settings, such as {"05": {"head_dim": 512}}.
  void read_per_layer_config() {
    if (!reader_.is_object("per_layer_config")) return;
    for (const std::string_view number : reader_.members("per_layer_config")) {
      const int layer = parse_number<int>(number).value_or(count_);
      if (layer < 0 || layer >= count_) continue;
      const std::string path = concat("per_layer_config.", number);
      LayerPlan& plan = plans_[layer];
      for (const std::string_view name : reader_.members(path)) {
        const auto size = [&](int high) {
          return reader_.size(concat(path, ".", name), 0, high, 0);
        };
        if (name == "num_attention_heads") {
          plan.num_heads = size(kMaxHeads);
        } else if (name == "num_key_value_heads") {
          plan.num_kv_heads = size(kMaxHeads);
        } else if (name == "head_dim") {
          plan.head_dim = size(kMaxHeadWidth);
        } else if (name == "sliding_window") {
          plan.sliding_window =
              reader_.is_unlimited(concat(path, ".", name)) ? 0 : size(kMaxTokenCount);
        } else if (!name.ends_with("intermediate_size")) {
          plan.unknown = concat("key '", printable(name), "' of per_layer_config");
        }
      }
    }
  }

  void mark_shared_selections() {
    const char* key = reader_.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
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
        plans_[i].shares_selection = std::max(i - offset + 1, 0) % period != 0;
      } else if (types[i] == "shared" || types[i] == "S") {
        plans_[i].shares_selection = true;
      } else if (types[i] != "full" && types[i] != "F" && plans_[i].role == LayerRole::full) {
        reader_.fail(invalid(reader_.name(key), "[", i, "] is '", printable(types[i]),
                             "', expected 'full' or 'shared'"));
      }
    }
  }

  /// DeepSeek-V4's own files list a ratio for each layer; transformers gives one for each type.
  void read_compression() {
    if (const char* key = "compress_ratios"; reader_.has(key)) {
      const auto ratios = by_layer(key, reader_.ints(key));
      for (int i = 0; i < count_; ++i) {
        plans_[i].compress_ratio = checked_entry(key, i, ratios[i], kMaxHeadWidth);
      }
    } else if (reader_.has("compress_rates")) {
      const auto types = by_layer("layer_types", reader_.texts("layer_types"));
      for (int i = 0; i < count_; ++i) {
        plans_[i].compress_ratio = reader_.size("compress_rates." + types[i], 0, kMaxHeadWidth, 0);
      }
    }
    constexpr int kIndexedRatio = 4;
    const bool is_listed = reader_.has("index_source_layer_ids");
    const std::vector<bool> listed = listed_layers("index_source_layer_ids");
    for (int i = 0; i < count_; ++i) {
      const int ratio = plans_[i].compress_ratio;
      plans_[i].indexes_compressed_rows =
          is_listed ? listed[i] && ratio > 0 : ratio == kIndexedRatio;
    }
  }

  /// Layers that attend to another modality, read an earlier layer's cache, or skip RoPE.
  void mark_exceptions() {
    const std::vector<bool> attends_elsewhere = listed_layers("cross_attention_layers");
    const int first_sharing = count_ - reader_.size("num_kv_shared_layers", 0, kMaxLayers, 0);
    // Despite the key's name, 1 marks a layer with RoPE.
    std::vector<std::int64_t> has_rope = reader_.ints("no_rope_layers");
    if (!has_rope.empty()) has_rope = by_layer("no_rope_layers", std::move(has_rope));
    for (int i = 0; i < count_; ++i) {
      if (attends_elsewhere[i]) plans_[i].role = LayerRole::no_cache;
      plans_[i].shares_cache = first_sharing > 0 && i >= first_sharing;
      plans_[i].has_rope = has_rope.empty() || has_rope[i] != 0;
    }
  }

  FieldReader& reader_;
  int count_;
  std::vector<LayerPlan> plans_;
};

}  // namespace latentkv::detail
