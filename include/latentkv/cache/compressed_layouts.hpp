// The rows that a DeepSeek-V4 module caches beside its window.
#pragma once

#include <optional>

#include "latentkv/cache/index_layout.hpp"
#include "latentkv/config/attention_config.hpp"

namespace latentkv {

/// The formats of a model's rows.
struct CacheFormats {
  CacheFormat rows = CacheFormat::bf16;
  std::optional<CacheFormat> entries;  ///< Compressed entries. By default, as `rows`.
  /// Indexer keys. By default as `rows`, but fp8_row beside fp8_v4, mxfp8 and nvfp4, as in vLLM.
  std::optional<CacheFormat> index_keys;

  constexpr CacheFormat of_entries() const { return entries.value_or(rows); }
  constexpr CacheFormat of_index_keys() const {
    return index_keys.value_or(detail::has_scale_plane(rows) ? CacheFormat::fp8_row : rows);
  }
};

/// A layout is absent if the module caches no such rows of its own.
struct CompressedLayouts {
  std::optional<RowLayout> entries;     ///< One row for every `compress_ratio` tokens,
  std::optional<RowLayout> index_keys;  ///< as is this.
  /// One f32 row for each token that an entry has yet to pool: the compressor's values and gate
  /// logits, and then those of the indexer's compressor.
  std::optional<RowLayout> state;

  static Result<CompressedLayouts> create(const AttentionConfig& config,
                                          const CacheFormats& formats) {
    const AttentionFields& fields = config.fields();
    CompressedLayouts layouts;
    if (fields.compress_ratio == 0 || fields.compressor.source_distance > 0) return layouts;
    LATENTKV_ASSIGN(layouts.entries, RowLayout::create(config.shape(), formats.of_entries()));
    int pooled_width = config.dims().head_size();
    if (fields.indexer && !fields.indexer->shared) {
      IndexerConfig single_keys = *fields.indexer;
      single_keys.pool_size = 0;
      LATENTKV_ASSIGN(layouts.index_keys, index_layout(single_keys, formats.of_index_keys()));
      if (!single_keys.keys_from_entries) pooled_width += single_keys.head_dim;
    }
    if (!fields.compressor.has_gate) return layouts;
    const int width = pooled_width * (fields.compressor.overlaps ? 4 : 2);
    const Result<AttentionShape> state = AttentionShape::absorbed(1, width, 0, 1);
    if (!state.ok()) {
      return detail::unsupported("the compressor's state has ", width, " values, expected at most ",
                                 kMaxHeadWidth);
    }
    LATENTKV_ASSIGN(layouts.state, RowLayout::create(*state, CacheFormat::f32));
    return layouts;
  }
};

}  // namespace latentkv
