// The QK and PV GEMMs in f32 for tiles with few rows for each KV head, which could not amortise the
// packing of their keys. A tile may span several KV heads, so that it reads whole cache rows and
// its softmax fills the lanes. mainloop.hpp describes the interface.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <string_view>

#include "latentkv/detail/cpu/dot_microkernels.hpp"
#include "latentkv/detail/cpu/gqa_mainloop.hpp"
#include "latentkv/detail/cpu/mainloop.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

class FewRowGemms {
 public:
  static constexpr std::string_view kName = LATENTKV_STRING(LATENTKV_ISA) "-f32dot";
  static constexpr bool kApproximate = false;
  static constexpr bool kComputesInF32 = true;
  static constexpr bool kQuantises = false;

  /// Whether keys of this shape and format are read in place. Others are dequantised into a buffer.
  static bool reads_in_place(const AttentionShape& shape, CacheFormat format) {
    const bool is_float =
        format == CacheFormat::f32 || format == CacheFormat::f16 || format == CacheFormat::bf16;
    const bool whole_vec_pairs = shape.key_dim() % kVecPairLanes == 0 &&
                                 shape.rope_dim() % kVecPairLanes == 0 &&
                                 shape.value_dim() % kVecPairLanes == 0;
    return kConvertsCheaply && is_float && whole_vec_pairs;
  }

  FewRowGemms(const AttentionShape& shape, CacheFormat format, int max_rows, const QTile& tile,
              Arena& arena)
      : widths_(shape),
        aliased_(shape.values_alias_keys()),
        in_place_(reads_in_place(shape, format)),
        kv_heads_(tile.kv_heads),
        rows_per_kv_head_(tile.rows_per_kv_head()),
        tile_keys_(choose_tile_keys()),
        logits_(arena.take<float>(kTileKeys * kLogitsStride)),
        queries_(arena.take<float>(max_rows * depth())),
        buffer_(arena.take<float>(kMicroTileKeys * buffer_stride())),
        rows_(arena.take<Rows>(1)) {}

  int keys_per_tile() const { return tile_keys_; }
  float* logits() const { return logits_; }

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const QTile& tile) const {
    for (int head = 0; head < kv_heads_; ++head) {
      for_row_blocks(
          head * rows_per_kv_head_, (head + 1) * rows_per_kv_head_, [&](auto count, int first_row) {
            constexpr int kRows = decltype(count)::kValue;
            float* query = queries_ + first_row * depth();
            for (int row = first_row; row < first_row + kRows; ++row, query += kVecPairLanes) {
              load_f32_query(shape, call.args, tile, row, query,
                             std::ptrdiff_t{kRows} * kVecPairLanes);
            }
          });
    }
    if (!in_place_) point_at_buffer();
    // The softmax works on whole vectors, so the idle lanes must hold numbers.
    const int last_vector = round_up(tile.rows, kLanes) - kLanes;
    for (int key = 0; key < tile_keys_; ++key) {
      store(logits_ + key * kLogitsStride + last_vector, splat(0.0F));
    }
  }

  void qk(const KeyTileArgs& step) const {
    const KeyRange keys = bounding_range(step.mask.any(), kMicroTileKeys);
    if (in_place_) point_at_cache(step, keys);
    for (int head = 0; head < kv_heads_; ++head) {
      if (!in_place_) dequantise_keys(step, head);
      const auto args_from = [&](int row) {
        return DotQkArgs{key_part(step.cache, head), rope_part(), keys, queries_ + row * depth(),
                         logits_ + row};
      };
      with_loader(step.cache, [&]<class Loader>(Loader /*loader*/) {
        int row = head * rows_per_kv_head_;
        for (int block = 0; block < row_prefetch_blocks(); ++block, row += kMaxDotRows) {
          const int first_next = first_prefetch_key(keys, block % kDotTileKeys);
          dot_qk<Loader, kMaxDotRows, 1>(args_from(row), {first_next, 1, 0});
        }
        for_row_blocks(row, (head + 1) * rows_per_kv_head_, [&](auto count, int first_row) {
          constexpr int kRows = decltype(count)::kValue;
          dot_qk<Loader, kRows>(args_from(first_row), prefetch_pattern(keys, dot_tile_keys(kRows)));
        });
      });
    }
  }

  void pv(const KeyTileArgs& step, const SoftmaxState& state) const {
    const KeyRange keys = bounding_range(step.mask.any(), 1);
    const int latent_blocks = aliased_ ? rows_per_kv_head_ / kMaxDotRows : 0;
    for (int head = 0; head < kv_heads_; ++head) {
      // Values that alias keys have one KV head, which the buffer still holds.
      if (!in_place_ && !aliased_) dequantise_values(step, head);
      const auto args_from = [&](int row) {
        return DotPvArgs{value_part(step.cache, head), keys, logits_ + row,
                         state.acc + row * state.stride, state.stride};
      };
      with_loader(step.cache, [&]<class Loader>(Loader /*loader*/) {
        if (latent_blocks > 0) {
          dot_pv_latents<Loader>(args_from(0), latent_blocks, rope_part(), pv_prefetch_keys(step));
        }
        const int row = head * rows_per_kv_head_ + latent_blocks * kMaxDotRows;
        for_row_blocks(row, (head + 1) * rows_per_kv_head_, [&](auto count, int first_row) {
          dot_pv<Loader, decltype(count)::kValue>(args_from(first_row));
        });
      });
    }
  }

  /// Adds to `state` the part of `keys` that GqaMainloop can take, and returns that part. If there
  /// is none, returns the empty range at the end of `keys`.
  KeyRange attend_unmasked(const AttentionCall& call, MaskKind mask, const QTile& tile,
                           KeyRange keys, const SoftmaxState& state) const {
    const KeyRange none{keys.end, keys.end};
    if constexpr (kHasGqaMainloop) {
      if (!fits_gqa_mainloop(call.cache)) return none;
      KeyRange taken = unmasked_keys(mask, call.args, tile, keys);
      if (std::int64_t{taken.end} - taken.begin < kStreams) return none;
      taken.end -= (taken.end - taken.begin) % kStreams;
      KeyStreams streams(call, mask, tile, taken);
      with_loader(call.cache, [&]<class Loader>(Loader /*loader*/) {
        for_row_blocks(0, rows_per_kv_head_, [&](auto count, int /*first_row*/) {
          using Loop = GqaMainloop<Loader, decltype(count)::kValue>;
          Loop(kv_heads_, call.cache.key.head_stride, queries_, logits_, state).attend(streams);
        });
      });
      return taken;
    }
    return none;
  }

 private:
  /// Narrower vectors would spend more on converting a key for each block of rows than on a buffer.
  static constexpr bool kConvertsCheaply = kLanes >= 8;

  /// The keys that the microkernels read, and those that they prefetch: a key tile's own lists, or
  /// the copies.
  struct Rows {
    const KeyPointers* current;
    const KeyPointers* next;
    KeyPointers current_copy[kTileKeys];
    KeyPointers next_copy[kTileKeys];
  };

  std::ptrdiff_t key_width() const { return std::ptrdiff_t{widths_.key} * kVecPairLanes; }
  std::ptrdiff_t depth() const {
    return key_width() + std::ptrdiff_t{widths_.rope} * kVecPairLanes;
  }
  std::ptrdiff_t buffer_stride() const {
    return std::max(depth(), std::ptrdiff_t{widths_.value} * kVecPairLanes) + kLineFloats;
  }

  /// Few rows are memory-bound, and a small key tile is still in L1 after its prefetch.
  /// With more, a larger one saves passes over the queries and the accumulators.
  int choose_tile_keys() const {
    if (!in_place_) return kMicroTileKeys;
    if (kHasFewFillBuffers && aliased_) return kTileKeys;
    const int min_keys =
        kHasFewFillBuffers && rows_per_kv_head_ >= 4 ? 2 * kMicroTileKeys : kMicroTileKeys;
    constexpr std::ptrdiff_t kElementsPerRow = 8 << 10;
    const std::ptrdiff_t key_elements = depth() + (aliased_ ? 0 : widths_.value * kVecPairLanes);
    const std::ptrdiff_t keys = kElementsPerRow * rows_per_kv_head_ / (key_elements * kv_heads_);
    return std::clamp(static_cast<int>(keys) / kMicroTileKeys * kMicroTileKeys, min_keys,
                      kTileKeys);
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

  /// With one KV head, dot_qk and dot_pv are faster unless the keys come from memory.
  bool fits_gqa_mainloop(const CacheView& cache) const {
    const bool is_one_row_block = rows_per_kv_head_ <= kMaxDotRows &&
                                  std::has_single_bit(static_cast<unsigned>(rows_per_kv_head_));
    return in_place_ && prefetches_kv_alternately(cache) && is_one_row_block && kv_heads_ > 1 &&
           widths_.key == kGqaVecPairs && widths_.rope == 0;
  }

  /// The blocks of rows whose register tiles each prefetch one row: all, if several read the same
  /// latents in place.
  int row_prefetch_blocks() const {
    const int blocks = rows_per_kv_head_ / kMaxDotRows;
    return in_place_ && aliased_ && blocks > 1 ? blocks : 0;
  }

  /// Each register tile prefetches `tile_keys` rows. On Skylake, latents are taken at a stride, so
  /// that each stream lies in its own 4 KiB of memory.
  PrefetchPattern prefetch_pattern(KeyRange keys, int tile_keys) const {
    if (kHasFewFillBuffers && aliased_) return {keys.begin, 1, (keys.end - keys.begin) / tile_keys};
    return {keys.begin, tile_keys, 1};
  }

  /// The first of the next rows that the QK of this block prefetches.
  static int first_prefetch_key(KeyRange keys, int block) {
    return keys.begin + block * (keys.end - keys.begin) / kDotTileKeys;
  }

  /// The next rows that QK has not prefetched.
  KeyRange pv_prefetch_keys(const KeyTileArgs& step) const {
    if (row_prefetch_blocks() == 0) return {0, 0};
    const KeyRange keys = bounding_range(step.mask.any(), kMicroTileKeys);
    return {first_prefetch_key(keys, row_prefetch_blocks()), keys.end};
  }

  /// QK prefetches this key tile's values and PV the next one's keys, if they are laid out alike.
  /// That halves the distance, so more of what was prefetched is still in L1.
  bool prefetches_kv_alternately(const CacheView& cache) const {
    return !aliased_ && widths_.key == widths_.value &&
           cache.key.head_stride == cache.value.head_stride;
  }

  DotOperand key_part(const CacheView& cache, int head) const {
    const RowPointers next = prefetches_kv_alternately(cache)
                                 ? RowPointers{rows_->current, &KeyPointers::value}
                                 : RowPointers{rows_->next, &KeyPointers::key};
    const std::ptrdiff_t offset = in_place_ ? head * cache.key.head_stride : 0;
    return {{rows_->current, &KeyPointers::key}, next, offset, widths_.key};
  }

  DotOperand rope_part() const {
    return {
        {rows_->current, &KeyPointers::rope}, {rows_->next, &KeyPointers::rope}, 0, widths_.rope};
  }

  DotOperand value_part(const CacheView& cache, int head) const {
    const auto part = aliased_ ? &KeyPointers::key : &KeyPointers::value;
    const RowPointers next{rows_->next,
                           prefetches_kv_alternately(cache) ? &KeyPointers::key : part};
    const std::ptrdiff_t offset = in_place_ && !aliased_ ? head * cache.value.head_stride : 0;
    return {{rows_->current, part}, next, offset, widths_.value};
  }

  /// A masked key may have no memory, so it is redirected to a visible key's row. Its logits are
  /// masked later.
  void point_at_cache(const KeyTileArgs& step, KeyRange keys) const {
    const KeyBits visible = step.mask.any();
    if ((keys_between(keys.begin, keys.end) & ~(visible & step.next.present)) == 0) {
      rows_->current = step.key_tile.keys.data();
      rows_->next = step.next.keys.data();
      return;
    }
    for (int key = keys.begin; key < keys.end; ++key) {
      const int source = has_key(visible, key) ? key : std::countr_zero(visible);
      const KeyPointers& current = step.key_tile.keys[source];
      rows_->current_copy[key] = current;
      rows_->next_copy[key] = has_key(step.next.present, key) ? step.next.keys[key] : current;
    }
    rows_->current = rows_->current_copy;
    rows_->next = rows_->next_copy;
  }

  void point_at_buffer() const {
    for (int key = 0; key < kMicroTileKeys; ++key) {
      const float* const row = buffer_ + key * buffer_stride();
      rows_->current_copy[key] = {reinterpret_cast<const std::byte*>(row),
                                  reinterpret_cast<const std::byte*>(row + key_width()),
                                  reinterpret_cast<const std::byte*>(row)};
    }
    rows_->current = rows_->current_copy;
    rows_->next = rows_->current_copy;
  }

  void dequantise_keys(const KeyTileArgs& step, int head) const {
    for (int key = 0; key < kMicroTileKeys; ++key) {
      step.prefetcher.advance();
      const RowViews parts =
          RowViews::of_key(step.cache, step.key_tile.keys[key].of_head(step.cache, head));
      float* const row = buffer_ + key * buffer_stride();
      dequantise_vec_pairs(parts.key, row, kVecPairLanes);
      if (widths_.rope > 0) dequantise_vec_pairs(parts.rope, row + key_width(), kVecPairLanes);
    }
  }

  void dequantise_values(const KeyTileArgs& step, int head) const {
    for (int key = 0; key < kMicroTileKeys; ++key) {
      step.prefetcher.advance();
      const RowViews parts =
          RowViews::of_key(step.cache, step.key_tile.keys[key].of_head(step.cache, head));
      dequantise_vec_pairs(parts.value, buffer_ + key * buffer_stride(), kVecPairLanes);
    }
  }

  RuntimeWidths widths_;
  bool aliased_;
  bool in_place_;
  int kv_heads_;
  int rows_per_kv_head_;  ///< Query rows for each KV head.
  int tile_keys_;
  float* logits_;
  float* queries_;  ///< For each block of rows, [key and rope vec_pairs, rows, kVecPairLanes].
  float* buffer_;   ///< [kMicroTileKeys, buffer_stride]: one KV head's keys, or its values.
  Rows* rows_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
