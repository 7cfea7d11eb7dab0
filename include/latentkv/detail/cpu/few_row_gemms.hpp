// The QK and PV GEMMs in f32 for tiles with few rows for each KV head, which could not repay the
// packing of their keys. A tile may span several KV heads, so that it reads whole cache rows and
// its softmax fills the lanes. mainloop.hpp describes the interface.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "latentkv/detail/cpu/dot_tiles.hpp"
#include "latentkv/detail/cpu/mainloop.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

class FewRowGemms {
 public:
  static constexpr bool kApproximate = false;

  /// Whether keys of this shape and format are read in place. Others are dequantised into a buffer.
  static bool reads_in_place(const AttentionShape& shape, CacheFormat format) {
    const bool is_float =
        format == CacheFormat::f32 || format == CacheFormat::f16 || format == CacheFormat::bf16;
    const bool whole_chunks = shape.key_dim() % kChunk == 0 && shape.rope_dim() % kChunk == 0 &&
                              shape.value_dim() % kChunk == 0;
    return kConvertsCheaply && is_float && whole_chunks;
  }

  FewRowGemms(const AttentionShape& shape, CacheFormat format, int max_rows, const Tile& tile,
              Arena& arena)
      : widths_(shape),
        aliased_(shape.values_alias_keys()),
        in_place_(reads_in_place(shape, format)),
        kv_heads_(tile.kv_heads),
        head_rows_(tile.rows_per_kv_head()),
        logits_(arena.take<float>(kTileKeys * kRowsStride)),
        queries_(arena.take<float>(max_rows * depth())),
        buffer_(arena.take<float>(kGroupKeys * buffer_stride())),
        rows_(arena.take<Rows>(1)) {}

  /// With few rows, memory sets the pace, and a small key tile is still in L1 after its prefetch.
  /// With more, a larger one saves passes over the queries and the accumulators.
  int keys_per_tile() const {
    if (!in_place_) return kGroupKeys;
    constexpr std::ptrdiff_t kElementsPerRow = 8 << 10;
    const std::ptrdiff_t key_elements = depth() + (aliased_ ? 0 : widths_.value * kChunk);
    const std::ptrdiff_t keys = kElementsPerRow * head_rows_ / (key_elements * kv_heads_);
    return std::clamp(static_cast<int>(keys) / kGroupKeys * kGroupKeys, kGroupKeys, kTileKeys);
  }

  float* logits() const { return logits_; }

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const Tile& tile) const {
    for (int row = 0; row < tile.rows; ++row) {
      load_f32_query(shape, call.args, tile, row, queries_ + row * depth());
    }
    if (!in_place_) point_at_buffer();
    // The softmax works on whole vectors, so the idle lanes must hold numbers.
    const int last_vector = round_up(tile.rows, kLanes) - kLanes;
    for (int key = 0; key < keys_per_tile(); ++key) {
      store(logits_ + key * kRowsStride + last_vector, splat(0.0F));
    }
  }

  void qk(const KeyTileStep& step) const {
    const KeyRange keys = bounding_range(step.mask.any(), kGroupKeys);
    if (in_place_) point_at_cache(step, keys);
    for (int head = 0; head < kv_heads_; ++head) {
      if (!in_place_) dequantise_keys(step, head);
      const DotPart key_part{&rows_->key, in_place_ ? head * step.cache.key.head_stride : 0,
                             widths_.key};
      const DotPart rope_part{&rows_->rope, 0, widths_.rope};
      with_loader(step.cache, [&]<class Loader>(Loader /*loader*/) {
        for_row_blocks(head * head_rows_, (head + 1) * head_rows_, [&](auto count, int row) {
          dot_qk<Loader, decltype(count)::kValue>(key_part, rope_part, keys,
                                                  queries_ + row * depth(), logits_ + row);
        });
      });
    }
  }

  void pv(const KeyTileStep& step, const SoftmaxState& state) const {
    const KeyRange keys = bounding_range(step.mask.any(), 1);
    for (int head = 0; head < kv_heads_; ++head) {
      // Values that alias keys have one KV head, which the buffer still holds.
      if (!in_place_ && !aliased_) dequantise_values(step, head);
      const DotPart values{aliased_ ? &rows_->key : &rows_->value,
                           in_place_ && !aliased_ ? head * step.cache.value.head_stride : 0,
                           widths_.value};
      with_loader(step.cache, [&]<class Loader>(Loader /*loader*/) {
        for_row_blocks(head * head_rows_, (head + 1) * head_rows_, [&](auto count, int row) {
          dot_pv<Loader, decltype(count)::kValue>(values, keys, logits_ + row,
                                                  state.acc + row * state.stride, state.stride);
        });
      });
    }
  }

 private:
  /// Narrower vectors would spend more on converting a key for each block of rows than on a buffer.
  static constexpr bool kConvertsCheaply = kLanes >= 8;

  struct Rows {
    PartRows key;
    PartRows rope;
    PartRows value;
  };

  std::ptrdiff_t key_width() const { return std::ptrdiff_t{widths_.key} * kChunk; }
  std::ptrdiff_t depth() const { return key_width() + std::ptrdiff_t{widths_.rope} * kChunk; }
  std::ptrdiff_t buffer_stride() const {
    return std::max(depth(), std::ptrdiff_t{widths_.value} * kChunk) + kLineFloats;
  }

  template <class Visit>
  LATENTKV_INLINE void with_loader(const CacheView& cache, const Visit& visit) const {
    if constexpr (kConvertsCheaply) {
      const CacheFormat format = cache.layout.format();
      if (in_place_ && format == CacheFormat::f16) return visit(ElementLoader<DType::f16>{});
      if (in_place_ && format == CacheFormat::bf16) return visit(ElementLoader<DType::bf16>{});
    }
    visit(ElementLoader<DType::f32>{});
  }

  /// In place, a key that no row sees may not exist. It reads a visible key's rows instead, and its
  /// logits are masked.
  void point_at_cache(const KeyTileStep& step, KeyRange keys) const {
    // QK prefetches this key tile's values and PV the next one's keys, if they are laid out alike.
    // That halves the distance, so more of what was prefetched is still in L1.
    const bool alternates = !aliased_ && widths_.key == widths_.value &&
                            step.cache.key.head_stride == step.cache.value.head_stride;
    const KeyBits visible = step.mask.any();
    for (int key = keys.begin; key < keys.end; ++key) {
      const int source = has_key(visible, key) ? key : std::countr_zero(visible);
      const StoredKey& current = step.key_tile.keys[source];
      const StoredKey& next = has_key(step.next.present, key) ? step.next.keys[key] : current;
      point_at(key, current, alternates ? StoredKey{current.value, next.rope, next.key} : next);
    }
  }

  void point_at_buffer() const {
    for (int key = 0; key < kGroupKeys; ++key) {
      const float* const row = buffer_ + key * buffer_stride();
      const StoredKey parts{reinterpret_cast<const std::byte*>(row),
                            reinterpret_cast<const std::byte*>(row + key_width()),
                            reinterpret_cast<const std::byte*>(row)};
      point_at(key, parts, parts);
    }
  }

  void point_at(int key, const StoredKey current, const StoredKey next) const {
    rows_->key.current[key] = current.key;
    rows_->rope.current[key] = current.rope;
    rows_->value.current[key] = current.value;
    rows_->key.next[key] = next.key;
    rows_->rope.next[key] = next.rope;
    rows_->value.next[key] = next.value;
  }

  void dequantise_keys(const KeyTileStep& step, int head) const {
    for (int key = 0; key < kGroupKeys; ++key) {
      step.prefetcher.tick();
      const RowParts parts =
          RowParts::of_key(step.cache, step.key_tile.keys[key].of_head(step.cache, head));
      float* const row = buffer_ + key * buffer_stride();
      dequantise_chunks(parts.key, row, kChunk);
      if (widths_.rope > 0) dequantise_chunks(parts.rope, row + key_width(), kChunk);
    }
  }

  void dequantise_values(const KeyTileStep& step, int head) const {
    for (int key = 0; key < kGroupKeys; ++key) {
      step.prefetcher.tick();
      const RowParts parts =
          RowParts::of_key(step.cache, step.key_tile.keys[key].of_head(step.cache, head));
      dequantise_chunks(parts.value, buffer_ + key * buffer_stride(), kChunk);
    }
  }

  RuntimeWidths widths_;
  bool aliased_;
  bool in_place_;
  int kv_heads_;
  int head_rows_;  ///< Query rows for each KV head.
  float* logits_;
  float* queries_;  ///< [max_rows, depth]
  float* buffer_;   ///< [kGroupKeys, buffer_stride]: one KV head's keys, or its values.
  Rows* rows_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
