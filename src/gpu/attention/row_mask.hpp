// Which keys one query row sees.
#pragma once

#include <cstdint>

#include "gpu/attention/call.hpp"
#include "latentkv/detail/attention/drafts.hpp"

namespace latentkv::detail::gpu {

/// A padding row of the tile gets the mask of the tile's first token.
struct alignas(kVecBytes) RowMask {
  KeyRange range;        ///< With draft bits, only keys before the drafts.
  std::uint64_t drafts;  ///< Bit j: whether the row also sees key `range.end + j`.

  template <class Gpu>
  static LATENTKV_DEVICE RowMask of(const Call& call, const RowTile& tile, int row) {
    const int token = row < tile.rows ? tile.row(row, 0, call.group_size).token : tile.token;
    return of_token<Gpu>(call, tile, token);
  }

  template <class Gpu>
  static LATENTKV_DEVICE RowMask of_token(const Call& call, const RowTile& tile, int token) {
    const bool has_drafts = call.tree != nullptr && tile.prefix != kMaxKvLength;
    if (call.mask != MaskKind::ranges) {
      if (has_drafts) return {{0, tile.prefix}, Gpu::load(call.tree + token)};
      if (call.mask == MaskKind::causal) return {{0, tile.causal_end + (token - tile.token)}, 0};
      return {tile.keys, 0};
    }
    const KeyRange loaded = load_range<Gpu>(call.ranges + token);
    const KeyRange range{max(loaded.begin, 0), min(max(loaded.end, 0), kMaxKvLength)};
    if (!has_drafts) return {range, 0};
    const std::uint64_t in_range = draft_bits_below(range.end - tile.prefix) &
                                   ~draft_bits_below(min(range.begin, kMaxKvLength) - tile.prefix);
    return {{range.begin, min(range.end, tile.prefix)}, Gpu::load(call.tree + token) & in_range};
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

  static constexpr std::uint32_t low_bits(int count) {
    return count >= kBits ? ~0U : (1U << max(count, 0)) - 1;
  }
};

}  // namespace latentkv::detail::gpu
