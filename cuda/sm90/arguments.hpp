// The arguments of Hopper's attention kernels.
#pragma once

#include <cstdint>

#include "gpu/attention/key_lookup.hpp"
#include "gpu/attention/schedule.hpp"

namespace latentkv::detail::gpu::sm90 {

struct KernelArgs {
  AttentionParams params;
  Schedule schedule;
  FastDivmod group;  ///< Query heads for each KV head.

  /// QTile::row without a division, which would take many registers. A padding row gets the
  /// tile's first row.
  constexpr QueryRow query_of(const QTile& tile, int row, int kv_head) const {
    const unsigned index = tile.first_head + (row < tile.rows ? row : 0);
    return {tile.token + static_cast<int>(group.quotient(index)),
            static_cast<int>(kv_head * group.value() + group.remainder(index))};
  }

  /// The keys of a KV split. Those past its end do not exist.
  constexpr KeyLookup lookup_of(const KvSplit& split) const {
    KeyLookup lookup = KeyLookup::of(params, split.tile);
    lookup.keys.end = min(lookup.keys.end, split.end_key);
    return lookup;
  }
};

/// The address of a query row of 16-bit values.
LATENTKV_DEVICE const std::uint16_t* query_address(const InputView& view, QueryRow query) {
  return static_cast<const std::uint16_t*>(view.data) + query.token * view.token_stride +
         query.head * view.head_stride;
}

}  // namespace latentkv::detail::gpu::sm90
