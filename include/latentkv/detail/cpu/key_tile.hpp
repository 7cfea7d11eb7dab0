// Locates a key tile's keys in the paged cache, and prefetches the next key tile. Independent of
// the instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "latentkv/attention/backend.hpp"
#include "latentkv/detail/cpu/prefetch.hpp"
#include "latentkv/detail/cpu/tiles.hpp"

namespace latentkv::detail {

/// The stored parts of one key. All null for a key that must not be read.
struct StoredKey {
  const std::byte* key = nullptr;
  const std::byte* rope = nullptr;
  const std::byte* value = nullptr;
};

struct KeyTile {
  int start = 0;  ///< The position of keys[0].
  KeyBits present = 0;
  std::array<StoredKey, kTileKeys> keys;

  /// Locates the keys at positions [first, first + size) that also lie in `range`.
  void locate(const AttentionCall& call, MaskKind mask, const Tile& tile, int first, int size,
              KeyRange range) {
    start = first;
    present = 0;
    std::fill_n(keys.begin(), size, StoredKey{});
    const int end = std::min(first + size, range.end);
    const int page_size = call.cache.page_size;
    const MaskData& mask_data = call.args.mask;
    for (int position = std::max(first, range.begin); position < end;) {
      if (mask == MaskKind::sparse) {
        const int slot =
            mask_data
                .sparse_slots[std::int64_t{tile.first_token} * mask_data.sparse_width + position];
        if (slot >= 0) add(call.cache, tile.kv_head, position, slot / page_size, slot % page_size);
        ++position;
        continue;
      }
      const std::int64_t slot = call.args.batch.page_table.slot(tile.sequence, position, page_size);
      const std::int64_t page = slot / page_size;
      for (std::int64_t token = slot % page_size; token < page_size && position < end; ++token) {
        add(call.cache, tile.kv_head, position++, page, token);
      }
    }
  }

 private:
  void add(const CacheView& cache, int kv_head, int position, std::int64_t page,
           std::int64_t token) {
    StoredKey& stored = keys[position - start];
    stored.key = cache.key.at(page, token, kv_head);
    if (cache.layout.rope_dim() > 0) stored.rope = cache.rope.at(page, token);
    if (cache.layout.stored_value_dim() > 0) stored.value = cache.value.at(page, token, kv_head);
    present |= KeyBits{1} << (position - start);
  }
};

/// The indices [first, last + 1) of the set bits, rounded outwards to `multiple`. `bits` is not 0.
constexpr KeyRange bounding_range(KeyBits bits, int multiple) {
  return {std::countr_zero(bits) / multiple * multiple,
          round_up(kKeyBitsWidth - std::countl_zero(bits), multiple)};
}

/// Prefetches a key tile's rows a few at a time while the previous key tile is computed. A burst
/// would stall on the CPU's limit of outstanding misses, and the hardware prefetcher cannot follow
/// the page table.
class Prefetcher {
 public:
  /// `ticks` estimates how many times `tick` will be called.
  Prefetcher(const KeyTile& key_tile, const RowLayout& layout, int ticks)
      : key_tile_(key_tile),
        remaining_(key_tile.present),
        key_bytes_(layout.key_bytes()),
        rope_bytes_(layout.rope_bytes()),
        value_bytes_(layout.value_bytes()),
        keys_(std::popcount(key_tile.present)),
        ticks_(ticks) {}

  void tick() {
    for (credit_ += keys_; credit_ > 0 && remaining_ != 0; credit_ -= ticks_) {
      const StoredKey& stored = key_tile_.keys[std::countr_zero(remaining_)];
      remaining_ &= remaining_ - 1;
      prefetch_bytes(stored.key, key_bytes_);
      prefetch_bytes(stored.rope, rope_bytes_);
      prefetch_bytes(stored.value, value_bytes_);
    }
  }

 private:
  const KeyTile& key_tile_;
  KeyBits remaining_;
  int key_bytes_;
  int rope_bytes_;
  int value_bytes_;
  int keys_;
  int ticks_;
  int credit_ = 0;
};

}  // namespace latentkv::detail
