// Reads which layers compress their KV, index it, or reuse an earlier layer's.
#pragma once

#include <string>
#include <vector>

#include "latentkv/config/model_arch_config.hpp"
#include "layer_spec.hpp"

namespace latentkv::detail {

class CompressionRules : LayerLists {
 public:
  static void apply(FieldReader& reader, std::vector<LayerSpec>& specs) {
    CompressionRules rules(reader, specs);
    if (!rules.read_ratios()) return;
    rules.read_index_sources();
    rules.read_entry_sources();
    rules.read_candidate_source();
  }

 private:
  using LayerLists::LayerLists;

  /// DeepSeek-V4's own files list a ratio for each layer, and the sparse ones are those of ratio 4.
  /// transformers gives a ratio for each type of layer. Returns false if there are neither.
  bool read_ratios() {
    constexpr int kSparseRatio = 4;
    if (const char* key = "compress_ratios"; reader_.has(key)) {
      const auto ratios = by_layer(key, reader_.ints(key));
      for (int i = 0; i < count_; ++i) {
        set_ratio(specs_[i], checked_entry(key, i, ratios[i], kMaxHeadWidth),
                  ratios[i] == kSparseRatio);
      }
      return true;
    }
    if (!reader_.has("compress_rates")) return false;
    const auto types = by_layer("layer_types", reader_.texts("layer_types"));
    for (int i = 0; i < count_; ++i) {
      const bool is_sparse = types[i] == "compressed_sparse_attention";
      const int min_ratio = is_sparse || types[i] == "heavily_compressed_attention" ? 1 : 0;
      const std::string key = "compress_rates." + types[i];
      set_ratio(specs_[i],
                min_ratio > 0 ? reader_.size(key, min_ratio, kMaxHeadWidth)
                              : reader_.size(key, 0, kMaxHeadWidth, 0),
                is_sparse);
    }
    return true;
  }

  static void set_ratio(LayerSpec& spec, int ratio, bool is_sparse) {
    spec.compress_ratio = ratio;
    spec.indexes_compressed_rows = spec.overlaps_entries = is_sparse && ratio > 0;
  }

  /// In V4.1 every compressed layer is sparse, and most reuse the last selection.
  void read_index_sources() {
    const char* key = "index_source_layer_ids";
    if (!reader_.has(key)) return;
    const std::vector<bool> selects = listed_layers(key);
    bool has_selection = false;
    for (int i = 0; i < count_; ++i) {
      has_selection = has_selection || (selects[i] && specs_[i].compress_ratio > 0);
      specs_[i].overlaps_entries = false;
      specs_[i].indexes_compressed_rows = has_selection && specs_[i].compress_ratio > 0;
      specs_[i].shares_selection = specs_[i].indexes_compressed_rows && !selects[i];
    }
  }

  void read_entry_sources() {
    if (!reader_.has(kEntrySourcesKey)) return;
    const std::vector<bool> writes = listed_layers(kEntrySourcesKey);
    int source = -1;
    for (int i = 0; i < count_; ++i) {
      if (specs_[i].compress_ratio == 0) continue;
      if (writes[i]) source = i;
      if (source < 0 || specs_[source].compress_ratio != specs_[i].compress_ratio) {
        return reader_.reject(kEntrySourcesKey,
                              concat("a layer of ratio ", specs_[i].compress_ratio,
                                     " as the last one up to layer ", i));
      }
      specs_[i].entry_source_distance = i - source;
    }
  }

  void read_candidate_source() {
    const int source = reader_.size("candidate_source_layer_id", -1, kMaxLayers, -1);
    if (source < 0) return reader_.ignore_keys("candidate_block_size candidate_topk_blocks");
    for (int i = source; i < count_; ++i) {
      (i == source ? specs_[i].selects_blocks : specs_[i].scores_blocks) =
          !specs_[i].shares_selection;
    }
  }
};

}  // namespace latentkv::detail
