// The cached row of a sparse-attention indexer.
#pragma once

#include "latentkv/cache/format.hpp"
#include "latentkv/config/attention_fields.hpp"

namespace latentkv {

/// One key that all the indexer's heads share, stored like a latent without a rope part. Where keys
/// are pooled, the key is followed by its pooling logits. Keys are pooled when they are read, so a
/// sequence can be forked or truncated inside a pool.
inline Result<RowLayout> index_layout(const IndexerConfig& indexer, CacheFormat format) {
  LATENTKV_TRY(detail::check_range("index_head_dim", indexer.head_dim, 1, kMaxHeadWidth));
  const int width = indexer.head_dim * (indexer.pool_size > 0 ? 2 : 1);
  const Result<AttentionShape> shape = AttentionShape::absorbed(1, width, 0, 1);
  Result<RowLayout> layout = shape.ok() ? RowLayout::create(*shape, format) : shape.status();
  if (!layout.ok()) return layout.status().with_context("indexer keys");
  return layout;
}

}  // namespace latentkv
