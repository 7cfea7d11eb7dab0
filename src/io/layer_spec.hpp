// The ways in which a layer differs from the others, and the reading of lists by layer.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "field_reader.hpp"

namespace latentkv::detail {

/// Lists the layers that write compressed entries, in a model whose other layers reuse them.
inline constexpr std::string_view kEntrySourcesKey = "kv_source_layer_ids";

enum class LayerRole { no_cache, full, sliding, chunked, unknown };

/// What the config says of one layer's indexer.
enum class Sparsity { unstated, dense, sparse };

/// Layers with equal specs have the same attention.
struct LayerSpec {
  LayerRole role = LayerRole::full;
  std::string type;     ///< Its entry of `layer_types`, if that is a known one.
  std::string unknown;  ///< A setting of this layer that no rule understands, or empty.
  Sparsity sparsity = Sparsity::unstated;
  bool shares_selection = false;
  bool shares_cache = false;
  int cache_source_distance = 0;
  bool has_rope = true;
  bool has_double_input = false;
  int compress_ratio = 0;
  bool indexes_compressed_rows = false;
  bool overlaps_entries = false;
  int entry_source_distance = 0;
  bool selects_blocks = false;  ///< Whether its indexer picks the candidate blocks,
  bool scores_blocks = false;   ///< or scores only those.
  /// Sizes given for this layer alone, by their keys.
  std::map<std::string, int, std::less<>> sizes;

  bool operator==(const LayerSpec&) const = default;
};

/// The base of the rules that fill in the specs. Holds references to its constructor's arguments.
class LayerLists {
 protected:
  LayerLists(FieldReader& reader, std::vector<LayerSpec>& specs)
      : reader_(reader), count_(static_cast<int>(specs.size())), specs_(specs) {}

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

  FieldReader& reader_;
  int count_;
  std::vector<LayerSpec>& specs_;
};

}  // namespace latentkv::detail
