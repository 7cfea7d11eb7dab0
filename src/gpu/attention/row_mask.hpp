// Which keys one query row sees.
#pragma once

#include <cstdint>

#include "gpu/attention/params.hpp"
#include "latentkv/detail/attention/drafts.hpp"

namespace latentkv::detail::gpu {

/// A padding row of the tile gets the mask of the tile's first token.
struct alignas(kVecBytes) RowMask {
  KeyRange range;        ///< With draft bits, only keys before the drafts.
  std::uint64_t drafts;  ///< Bit j: whether the row also sees key `range.end + j`.

  template <class Gpu>
  static LATENTKV_DEVICE RowMask of(const AttentionParams& params, const QTile& tile, int row) {
    const int token = row < tile.rows ? tile.row(row, 0, params.group_size).token : tile.token;
    const RowMask mask = of_token<Gpu>(params, tile, token);
    if (params.mask != MaskKind::ranges || !has_drafts(params, tile)) return mask;
    const KeyRange range{min(mask.range.begin, kMaxKvLength), min(mask.range.end, kMaxKvLength)};
    const std::uint64_t in_range =
        low_bits_mask(range.end - tile.prefix) & ~low_bits_mask(range.begin - tile.prefix);
    return {{range.begin, min(range.end, tile.prefix)}, Gpu::load(params.tree + token) & in_range};
  }

  /// Leaves out the draft bits of a ranges mask, for which Hopper's kernels have no registers.
  template <class Gpu>
  static LATENTKV_DEVICE RowMask of_token(const AttentionParams& params, const QTile& tile,
                                          int token) {
    if (params.mask == MaskKind::ranges) {
      const KeyRange range = load_range<Gpu>(params.ranges + token);
      return {{max(range.begin, 0), max(range.end, 0)}, 0};
    }
    if (has_drafts(params, tile)) return {{0, tile.prefix}, Gpu::load(params.tree + token)};
    if (params.mask == MaskKind::causal) return {{0, tile.causal_end + (token - tile.token)}, 0};
    return {tile.keys, 0};
  }

  /// Bit k says whether the row may see key `first_key + k`. The caller checks that the key exists.
  constexpr std::uint32_t visible_keys(int first_key) const {
    const int before_end = range.end - first_key;
    const std::uint32_t in_range = low_bits(before_end) & ~low_bits(range.begin - first_key);
    if (before_end >= kBits || before_end <= -kMaxDraftTokens) return in_range;
    const std::uint64_t moved = before_end >= 0 ? drafts << before_end : drafts >> -before_end;
    return in_range | static_cast<std::uint32_t>(moved);
  }

 private:
  static constexpr int kBits = 32;

  static constexpr bool has_drafts(const AttentionParams& params, const QTile& tile) {
    return params.tree != nullptr && tile.prefix != kMaxKvLength;
  }

  static constexpr std::uint32_t low_bits(int count) {
    return count >= kBits ? ~0U : (1U << max(count, 0)) - 1;
  }
};

}  // namespace latentkv::detail::gpu
