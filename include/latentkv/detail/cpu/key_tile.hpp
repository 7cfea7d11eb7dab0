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
struct KeyPointers {
  const std::byte* key = nullptr;
  const std::byte* rope = nullptr;
  const std::byte* value = nullptr;
  const std::byte* scales = nullptr;

  /// The same token's parts, `heads` KV heads further on. All heads share the rope part.
  KeyPointers of_head(const CacheView& cache, int heads) const {
    return {key == nullptr ? nullptr : key + heads * cache.key.head_stride, rope,
            value == nullptr ? nullptr : value + heads * cache.value.head_stride, scales};
  }
};

struct KeyTile {
  int start = 0;  ///< The position of keys[0].
  KeyBits present = 0;
  std::array<KeyPointers, kKeyBitsWidth> keys;

  /// Locates the keys at positions [first, first + size) that also lie in `range`.
  void locate(const AttentionCall& call, MaskKind mask, const QTile& tile, int first, int size,
              KeyRange range) {
    start = first;
    present = 0;
    const int end = std::min(first + size, range.end);
    if (mask == MaskKind::sparse || first < range.begin || end < first + size) {
      std::fill_n(keys.begin(), size, KeyPointers{});
    }
    const int page_size = call.cache.page_size;
    for (int position = std::max(first, range.begin); position < end;) {
      if (mask == MaskKind::sparse) {
        const int slot = SparseIndices::first(call.args).of(tile.first_token)[position];
        if (slot >= 0)
          add(call.cache, tile.kv_head, position, 1, slot / page_size, slot % page_size);
        ++position;
        continue;
      }
      const std::int64_t slot = call.args.batch.page_table.slot(tile.sequence, position, page_size);
      const auto token = static_cast<int>(slot % page_size);
      const int count = std::min(page_size - token, end - position);
      add(call.cache, tile.kv_head, position, count, slot / page_size, token);
      position += count;
    }
  }

 private:
  /// Adds `count` keys that follow one another in a page.
  void add(const CacheView& cache, int kv_head, int position, int count, std::int64_t page,
           int token) {
    const bool has_rope = cache.layout.rope_dim() > 0;
    const bool has_value = cache.layout.stored_value_dim() > 0;
    const bool has_scales = cache.layout.scale_bytes() > 0;
    const KeyPointers first{cache.key.at(page, token, kv_head),
                            has_rope ? cache.rope.at(page, token) : nullptr,
                            has_value ? cache.value.at(page, token, kv_head) : nullptr,
                            has_scales ? cache.scales.at(page, token) : nullptr};
    const std::int64_t key_stride = cache.key.token_stride;
    const std::int64_t rope_stride = has_rope ? cache.rope.token_stride : 0;
    const std::int64_t value_stride = has_value ? cache.value.token_stride : 0;
    const std::int64_t scale_stride = has_scales ? cache.scales.token_stride : 0;
    const int offset = position - start;
    for (int index = 0; index < count; ++index) {
      keys[offset + index] = {first.key + index * key_stride, first.rope + index * rope_stride,
                              first.value + index * value_stride,
                              first.scales + index * scale_stride};
    }
    present |= keys_between(offset, offset + count);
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
  Prefetcher(const CacheView& cache, int kv_heads)
      : key_bytes_(cache.layout.key_bytes()),
        rope_bytes_(cache.layout.rope_bytes()),
        value_bytes_(cache.layout.value_bytes()),
        key_head_stride_(cache.key.head_stride),
        value_head_stride_(cache.value.head_stride),
        kv_heads_(kv_heads) {}

  /// Moves on to `key_tile`, and spreads its rows over as many calls of `advance` as the last one
  /// had.
  void start(const KeyTile& key_tile) {
    key_tile_ = &key_tile;
    remaining_ = key_tile.present;
    head_ = 0;
    rows_ = std::popcount(key_tile.present) * kv_heads_;
    expected_calls_ = calls_ > 0 ? calls_ : rows_;
    calls_ = 0;
    budget_ = 0;
  }

  /// Leaves this key tile to GEMMs that prefetch it themselves.
  void cancel() { rows_ = 0; }

  void advance() {
    ++calls_;
    budget_ += rows_;
    if (budget_ > 0) prefetch_rows();
  }

 private:
  [[gnu::noinline]] void prefetch_rows() {
    // Local copies, as the compiler would otherwise store the members after each prefetch.
    int budget = budget_;
    int head = head_;
    KeyBits remaining = remaining_;
    for (; budget > 0 && remaining != 0; budget -= expected_calls_) {
      const KeyPointers& stored = key_tile_->keys[std::countr_zero(remaining)];
      prefetch_bytes(stored.key + head * key_head_stride_, key_bytes_);
      if (head == 0) prefetch_bytes(stored.rope, rope_bytes_);
      if (stored.scales != nullptr) prefetch_line(stored.scales);
      if (value_bytes_ > 0) prefetch_bytes(stored.value + head * value_head_stride_, value_bytes_);
      if (++head < kv_heads_) continue;
      head = 0;
      remaining &= remaining - 1;
    }
    budget_ = budget;
    head_ = head;
    remaining_ = remaining;
  }

  int key_bytes_;
  int rope_bytes_;
  int value_bytes_;
  std::int64_t key_head_stride_;
  std::int64_t value_head_stride_;
  int kv_heads_;

  const KeyTile* key_tile_ = nullptr;
  KeyBits remaining_ = 0;
  int head_ = 0;  ///< Of the first remaining key.
  int rows_ = 0;  ///< Keys times KV heads.
  int calls_ = 0;
  int expected_calls_ = 0;
  int budget_ = 0;  ///< The rows that are due, times `expected_calls_`.
};

}  // namespace latentkv::detail
