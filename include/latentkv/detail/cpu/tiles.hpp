// Partitions a call into tiles of query rows, and says which keys each row sees. Independent of the
// instruction set.
//
// A *row* is one query head of one token. The rows of a sequence that read the same KV head are
// packed token by token and partitioned into *tiles*. A tile iterates over its keys in *key
// tiles*, and loads each key tile once. Where each KV head has few rows, a tile holds all the rows
// of several KV heads, one head after another.
#pragma once

#include <algorithm>
#include <cstdint>

#include "latentkv/attention/problem.hpp"
#include "latentkv/config/attention_shape.hpp"
#include "latentkv/detail/attention/check_indices.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv::detail {

inline constexpr int kMaxTileRows = 256;
/// Key tiles start at positions that are multiples of their size, whatever the page size. This is
/// the size that fits the vector registers, and KV splits start at its multiples.
inline constexpr int kTileKeys = 60;

/// Bit i stands for key i of a key tile.
using KeyBits = std::uint64_t;
inline constexpr int kKeyBitsWidth = 64;
static_assert(kTileKeys <= kKeyBitsWidth && kMaxDraftTokens <= kKeyBitsWidth);

constexpr bool has_key(KeyBits bits, int key) {
  return ((bits >> key) & 1) != 0;
}

constexpr KeyBits keys_between(std::int64_t begin, std::int64_t end) {
  return low_bits_mask(end) & ~low_bits_mask(begin);
}

struct QTile {
  int sequence;
  int kv_head;
  int group_size;
  int first_token;
  int first_head_in_group;  ///< The first row's index among the query heads of `kv_head`.
  int rows;
  /// Covers every key that any row sees. Under a sparse mask, these are positions in the token's
  /// list of slots, which the extra cache's list follows after some padding.
  KeyRange keys;
  int kv_heads = 1;             ///< The tile spans this many, from `kv_head`.
  bool in_extra_cache = false;  ///< Whether `keys` are positions in the extra cache's list alone.

  constexpr int rows_per_kv_head() const { return kv_heads == 1 ? rows : rows / kv_heads; }
  constexpr int token(int row) const {
    return first_token + (first_head_in_group + row % rows_per_kv_head()) / group_size;
  }
  constexpr int head(int row) const {
    const int own_kv_head = kv_head + row / rows_per_kv_head();
    return own_kv_head * group_size + (first_head_in_group + row) % group_size;
  }

  /// The tile of `count` of these rows, from row `first`. There must be one KV head.
  constexpr QTile slice(int first, int count) const {
    QTile part = *this;
    part.first_token = token(first);
    part.first_head_in_group = (first_head_in_group + first) % group_size;
    part.rows = count;
    return part;
  }
};

/// Orders the tiles of a call.
struct QTileId {
  int sequence = 0;
  std::int64_t index = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads the generated comparison with 0.
  constexpr auto operator<=>(const QTileId&) const = default;
};

struct TileLimits {
  int max_rows;
  int row_multiple;        ///< The kernel computes this many rows at once, needed or not.
  int few_rows_threshold;  ///< Up to this many rows for each KV head take the few-row GEMMs.
};

class QTiler {
 public:
  /// `first_extra_key` is the position of the extra cache's first key, at least the mask's width.
  QTiler(const AttentionShape& shape, MaskKind mask, TileLimits limits, const AttentionArgs& args,
         int first_extra_key)
      : shape_(shape),
        mask_(mask),
        limits_(limits),
        args_(args),
        first_extra_key_(first_extra_key) {}

  QTileId first() const { return skip_empty({0, 0}); }
  QTileId next(QTileId id) const { return skip_empty({id.sequence, id.index + 1}); }
  QTileId end() const { return {args_.batch.num_sequences(), 0}; }

  QTile tile(QTileId id) const {
    const RowGroups groups = row_groups(id.sequence);
    const std::int64_t row_group = id.index / groups.tiles;
    const std::int64_t first_row = id.index % groups.tiles * groups.tile_rows;
    const int group_size = shape_.group_size();
    const std::int64_t token = row_group / groups.kv_head_blocks + first_row / group_size;
    const int kv_head = static_cast<int>(row_group % groups.kv_head_blocks) * groups.kv_heads;
    const int kv_heads = std::min(groups.kv_heads, shape_.num_kv_heads() - kv_head);
    const auto head_rows = static_cast<int>(std::min(groups.tile_rows, groups.rows - first_row));
    QTile tile{.sequence = id.sequence,
               .kv_head = kv_head,
               .group_size = group_size,
               .first_token = args_.batch.query_offsets[id.sequence] + static_cast<int>(token),
               .first_head_in_group = static_cast<int>(first_row % group_size),
               .rows = head_rows * kv_heads,
               .keys = {},
               .kv_heads = kv_heads};
    tile.keys = keys_of(tile);
    return tile;
  }

 private:
  /// A row group is a list of rows that see the same slots. There is one for each set of KV heads,
  /// or under a sparse mask one for each token and set.
  struct RowGroups {
    std::int64_t count = 0;
    std::int64_t rows = 0;  ///< For each KV head, as is `tile_rows`.
    std::int64_t tile_rows = 0;
    std::int64_t tiles = 0;  ///< In each row group.
    int kv_heads = 1;        ///< In each set but the last.
    int kv_head_blocks = 1;
  };

  RowGroups row_groups(int sequence) const {
    const auto offsets = args_.batch.query_offsets;
    const std::int64_t tokens = offsets[sequence + 1] - offsets[sequence];
    if (tokens == 0) return {};
    const bool sparse = mask_ == MaskKind::sparse;
    const std::int64_t rows = shape_.group_size() * (sparse ? 1 : tokens);
    // Tiles are balanced, since a tiny last tile would still pay the full cost of loading the keys.
    const std::int64_t balanced_rows = ceil_div(rows, ceil_div(rows, limits_.max_rows));
    const std::int64_t tile_rows = round_up(balanced_rows, limits_.row_multiple);
    const int max_kv_heads =
        rows <= limits_.few_rows_threshold ? limits_.max_rows / static_cast<int>(rows) : 1;
    const int kv_head_blocks = ceil_div(shape_.num_kv_heads(), max_kv_heads);
    return {.count = kv_head_blocks * (sparse ? tokens : 1),
            .rows = rows,
            .tile_rows = tile_rows,
            .tiles = ceil_div(rows, tile_rows),
            .kv_heads = ceil_div(shape_.num_kv_heads(), kv_head_blocks),
            .kv_head_blocks = kv_head_blocks};
  }

  QTileId skip_empty(QTileId id) const {
    while (id < end()) {
      const RowGroups groups = row_groups(id.sequence);
      if (id.index < groups.count * groups.tiles) break;
      id = {id.sequence + 1, 0};
    }
    return id;
  }

  KeyRange keys_of(const QTile& tile) const {
    if (mask_ == MaskKind::sparse) {
      const int extra_keys = SparseIndices::extra(args_).length(tile.first_token);
      if (extra_keys > 0) return {0, first_extra_key_ + extra_keys};
      return {0, SparseIndices::first(args_).length(tile.first_token)};
    }
    const int length = args_.batch.kv_lengths[tile.sequence];
    const int end_token = tile.token(tile.rows - 1) + 1;
    if (mask_ == MaskKind::ranges) {
      return covering_range(
          args_.mask.ranges.subspan(tile.first_token, end_token - tile.first_token), length);
    }
    if (mask_ != MaskKind::causal || has_drafts(mask_, args_.mask, args_.batch, tile.sequence)) {
      return {0, length};
    }
    return {0, std::max(causal_end(args_.batch, tile.sequence, end_token - 1), 0)};
  }

  const AttentionShape& shape_;
  MaskKind mask_;
  TileLimits limits_;
  const AttentionArgs& args_;
  int first_extra_key_;
};

/// The keys before the sequence's queries, and those of the queries' own that `bits` names.
inline KeyBits keys_with_drafts(const Batch& batch, int sequence, KeyBits bits,
                                std::int64_t tile_start) {
  const std::int64_t first_draft =
      std::int64_t{batch.kv_lengths[sequence]} - count_queries(batch, sequence) - tile_start;
  if (first_draft >= kKeyBitsWidth) return ~KeyBits{0};
  return first_draft < 0 ? bits >> -first_draft : low_bits_mask(first_draft) | bits << first_draft;
}

/// The keys that the mask lets `token` see in the key tile that starts at position `tile_start`.
/// The caller must leave out keys that do not exist.
inline KeyBits visible_keys(MaskKind mask, const AttentionArgs& args, int sequence, int token,
                            std::int64_t tile_start) {
  const Batch& batch = args.batch;
  KeyBits keys = ~KeyBits{0};
  if (mask == MaskKind::tree) {
    keys = keys_with_drafts(batch, sequence, args.mask.tree[token], tile_start);
  } else if (has_drafts(mask, args.mask, batch, sequence)) {
    keys = keys_with_drafts(batch, sequence, args.mask.drafts[token], tile_start);
  } else if (mask == MaskKind::causal) {
    keys = low_bits_mask(causal_end(batch, sequence, token) - tile_start);
  }
  if (mask != MaskKind::ranges) return keys;
  const KeyRange range = args.mask.ranges[token];
  return keys & keys_between(range.begin - tile_start, range.end - tile_start);
}

/// A range within `keys` that every row of the tile sees in full; a sparse one stops at the first
/// gap. It is empty if its end is not after its beginning.
inline KeyRange unmasked_keys(MaskKind mask, const AttentionArgs& args, const QTile& tile,
                              KeyRange keys) {
  if (keys.begin >= keys.end) return keys;
  const Batch& batch = args.batch;
  if (mask == MaskKind::sparse) {
    const auto slots = SparseIndices::first(args).of(tile.first_token).begin();
    const auto is_gap = [](std::int32_t slot) { return slot < 0; };
    keys.end = static_cast<int>(std::find_if(slots + keys.begin, slots + keys.end, is_gap) - slots);
  } else if (mask == MaskKind::tree || has_drafts(mask, args.mask, batch, tile.sequence)) {
    const int first_draft = batch.kv_lengths[tile.sequence] - count_queries(batch, tile.sequence);
    keys.end = std::min(keys.end, first_draft);
  } else if (mask == MaskKind::causal) {
    keys.end = std::min(keys.end, causal_end(batch, tile.sequence, tile.first_token));
  }
  if (mask != MaskKind::ranges) return keys;
  for (int token = tile.first_token; token <= tile.token(tile.rows - 1); ++token) {
    const KeyRange range = args.mask.ranges[token];
    keys = {std::max(keys.begin, range.begin), std::min(keys.end, range.end)};
  }
  return keys;
}

}  // namespace latentkv::detail
