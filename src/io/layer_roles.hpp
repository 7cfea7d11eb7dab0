// Which layers have full, sliding, sparse or no attention.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "layer_spec.hpp"

namespace latentkv::detail {

struct LayerTypes {
  std::string_view names;
  LayerRole role;
  Sparsity sparsity = Sparsity::unstated;
};

inline constexpr LayerTypes kLayerTypes[] = {
    {"full_attention attention global_attention global hybrid compressed_sparse_attention "
     "heavily_compressed_attention",
     LayerRole::full},
    {"indexed_attention deepseek_sparse_attention", LayerRole::full, Sparsity::sparse},
    {"sliding_attention local_attention local hybrid_sliding", LayerRole::sliding},
    {"chunked_attention", LayerRole::chunked},
    {"linear_attention mamba mamba2 conv recurrent kda mlp moe", LayerRole::no_cache},
};

/// The row of `kLayerTypes` that has `name`, or null.
inline const LayerTypes* find_layer_type(std::string_view name) {
  for (const LayerTypes& row : kLayerTypes) {
    const std::vector<std::string_view> list = words(row.names);
    if (std::find(list.begin(), list.end(), name) != list.end()) return &row;
  }
  return nullptr;
}

/// transformers derives `layer_types` from these, and saves both.
inline constexpr std::string_view kLayerPatternKeys =
    "full_attention_interval attn_layer_indices attn_layer_period attn_layer_offset "
    "hybrid_override_pattern hybrid_layer_pattern sliding_window_pattern use_sliding_window "
    "max_window_layers prefix_dense_sliding_window_pattern";

class LayerRoles : LayerLists {
 public:
  /// Sets each spec's role and sparsity, and returns the rule that gave the roles.
  static std::string assign(FieldReader& reader, std::vector<LayerSpec>& specs) {
    LayerRoles roles(reader, specs);
    std::string origin = roles.assign_roles();
    roles.mark_sparse_layers();
    return origin;
  }

 private:
  using LayerLists::LayerLists;

  /// Layers for which `is_full` holds get full attention; the rest get the role `others`.
  template <class Predicate>
  void split(LayerRole others, const Predicate& is_full) {
    for (int i = 0; i < count_; ++i) {
      specs_[i].role = is_full(i) ? LayerRole::full : others;
    }
  }

  void mark_unknown(int layer, std::string_view type) {
    specs_[layer].role = LayerRole::unknown;
    specs_[layer].unknown = concat("layer type '", printable(type), "'");
    reader_.cannot_derive("num_attention_layers", "a layer type is not known");
  }

  /// As `split`, for the list `key`, whose entries are `full` or the other of 0 and 1.
  void split_by_flags(LayerRole others, std::string_view key, int full) {
    const auto flags = by_layer(key, reader_.ints(key));
    split(others, [&](int i) { return flags[i] == full; });
    for (int i = 0; i < count_; ++i) {
      if (flags[i] != 0 && flags[i] != 1) mark_unknown(i, concat(flags[i], " of ", key));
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
      const LayerTypes* const row = find_layer_type(names[i]);
      if (row == nullptr) {
        mark_unknown(i, names[i]);
        continue;
      }
      specs_[i].role = row->role;
      specs_[i].sparsity = row->sparsity;
      specs_[i].type = names[i];
    }
    reader_.ignore_keys(kLayerPatternKeys);
    reader_.ignore_keys("sliding_window attention_chunk_size");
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
      // The others are Mamba, MLP and expert layers.
      if (const std::size_t at = pattern.find_first_not_of("*M-E"); at != std::string::npos) {
        mark_unknown(static_cast<int>(at), pattern.substr(at, 1));
      }
      return concat("'*' in ", key);
    }
    if (const std::vector<std::string> cycle = reader_.texts("block_types"); !cycle.empty()) {
      const bool slides = has_window();
      for (int i = 0; i < count_; ++i) {
        const LayerRole attends = slides ? LayerRole::sliding : LayerRole::full;
        const std::string& type = cycle[i % cycle.size()];
        specs_[i].role = type == "attention" ? attends : LayerRole::no_cache;
        if (type != "attention" && type != "recurrent") mark_unknown(i, type);
      }
      return "block_types, repeated";
    }
    if (const char* key = "attn_type_list"; reader_.has(key)) {
      split_by_flags(LayerRole::no_cache, key, 1);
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
      if (count_ % interval != 0 && reader_.has("layer_group_size")) {
        reader_.warn(concat(reader_.name(key), " does not divide the ", count_,
                            " layers: the last ", count_ % interval,
                            " get no attention, as in transformers; llama.cpp ",
                            "gives them attention"));
      }
      return concat("the last of every ", interval, " layers, by ", reader_.source(key));
    }
    return std::nullopt;
  }

  void assign_sliding_roles() {
    if (!reader_.ints("swa_layers").empty()) {
      assign_listed_windows();
      return;
    }
    // Qwen's configs give a window that only use_sliding_window switches on.
    const bool has_first_window_layer = reader_.has("max_window_layers");
    if (!has_window() || !reader_.flag("use_sliding_window", !has_first_window_layer)) {
      if (reader_.is_on("use_sliding_window") && !reader_.has("sliding_window") &&
          !reader_.is_null("sliding_window")) {
        reader_.warn(reader_.name("sliding_window") + " is missing, so no layer slides");
      }
      reader_.ignore_keys("sliding_window_pattern");
      return;
    }
    const char* key =
        reader_.has("hybrid_layer_pattern") ? "hybrid_layer_pattern" : "sliding_window_pattern";
    if (reader_.is_list(key)) {
      split_by_flags(LayerRole::sliding, key, 0);
    } else if (reader_.is_word(key)) {
      const std::string cycle = reader_.text(key);  // Such as "LLLG": local and global.
      split(LayerRole::sliding,
            [&](int i) { return !cycle.empty() && cycle[i % cycle.size()] == 'G'; });
      if (const std::size_t at = cycle.find_first_not_of("LG"); at < specs_.size()) {
        mark_unknown(static_cast<int>(at), cycle.substr(at, 1));
      }
    } else if (const int period = reader_.size(key, 0, kMaxLayers, 0); period > 0) {
      split(LayerRole::sliding, [&](int i) { return (i + 1) % period == 0; });
    } else {
      const int first = reader_.size("max_window_layers", 0, kMaxLayers, 0);
      split(LayerRole::sliding, [&](int i) { return i < first; });
    }
  }

  /// openPangu lists its sliding layers, and their windows in the same order.
  void assign_listed_windows() {
    const std::vector<bool> slides = listed_layers("swa_layers");
    split(LayerRole::sliding, [&](int i) { return !slides[i]; });
    const std::vector<std::int64_t> layers = reader_.ints("swa_layers");
    const char* key = "sliding_window_list";
    const std::vector<std::int64_t> windows = reader_.ints(key);
    if (windows.empty()) {
      if (!has_window()) reader_.reject("sliding_window", "the window of swa_layers");
      return;
    }
    reader_.ignore_keys("sliding_window");
    if (windows.size() != layers.size()) {
      reader_.reject(key, concat("a window for each of the ", layers.size(), " swa_layers"));
      return;
    }
    for (int i = 0; i < std::ssize(layers); ++i) {
      if (layers[i] < 0 || layers[i] >= count_) continue;
      specs_[layers[i]].sizes["sliding_window"] = checked_entry(key, i, windows[i], kMaxTokenCount);
    }
  }

  /// Where a config singles out its sparse layers, the others have no indexer.
  void mark_sparse_layers() {
    const std::pair<const char*, int> lists[] = {{"dsa_layers", 0}, {"dsa_config.dsa_layers", 1}};
    for (const auto& [key, base] : lists) {
      if (!reader_.has(key)) continue;
      const std::vector<bool> listed = listed_layers(key, base);
      for (int i = 0; i < count_; ++i) {
        if (specs_[i].sparsity == Sparsity::sparse && !listed[i]) {
          reader_.warn(reader_.name(key) + " leaves out a layer that layer_types calls sparse");
        }
        specs_[i].sparsity = listed[i] ? Sparsity::sparse : Sparsity::dense;
      }
    }
    const auto is_sparse = [](const LayerSpec& spec) { return spec.sparsity == Sparsity::sparse; };
    const bool names_sparse_layers =
        std::any_of(specs_.begin(), specs_.end(), is_sparse) ||
        (reader_.has("layer_types") && reader_.flag("layer_types_name_sparse_layers"));
    for (LayerSpec& spec : specs_) {
      if (names_sparse_layers && !is_sparse(spec)) spec.sparsity = Sparsity::dense;
      if (is_sparse(spec) && spec.role == LayerRole::sliding) {
        spec.unknown = "a layer that is both sliding and sparse";
      }
    }
  }
};

}  // namespace latentkv::detail
