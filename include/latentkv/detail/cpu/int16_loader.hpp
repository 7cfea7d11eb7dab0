// Quantises keys and values to int16, into one of the layouts of int16_layout.hpp. Nothing
// here needs compile-time widths, so all kernels share this code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>

#include "latentkv/detail/cpu/cache_formats.hpp"
#include "latentkv/detail/cpu/int16_layout.hpp"
#include "latentkv/detail/cpu/int16_scales.hpp"
#include "latentkv/detail/cpu/kernel_traits.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// One part (key, rope or value) of kQuantBatchKeys keys.
template <class Layout, class Reader>
class QuantBatch {
 public:
  static constexpr int kQuantBatchKeys = Layout::kQuantBatchKeys;
  static_assert(Layout::kMicroTileKeys % kQuantBatchKeys == 0);

  /// Reads the rows for their scales, which go to `scales` from `first_key` on. Takes room for the
  /// readers from `buffer`.
  LATENTKV_INLINE QuantBatch(RowView row, const KeyTile& key_tile, int first_key,
                             const std::byte* KeyPointers::*part, float*& buffer,
                             PartScales& scales)
      : vec_pairs_(ceil_div(row.width, kVecPairLanes)),
        stored_(&key_tile.keys[first_key]),
        first_key_(first_key),
        scales_(part == &KeyPointers::key && uses_split_accumulator(vec_pairs_), scales,
                first_key) {
    if (vec_pairs_ == 0) return;
    for (int key = 0; key < kQuantBatchKeys; ++key, buffer += vec_pairs_ * kVecPairLanes) {
      if (key % 4 == 0) Layout::keep_awake();
      row.data = stored_[key].*part;
      row.scales = stored_[key].scales;
      // An assignment would copy the reader through the stack, with loads wider than its stores.
      new (&rows_[key]) Reader(Reader::open(row, buffer));
      scales_.add(key, rows_[key]);
    }
    if constexpr (!Reader::kPrequantised) scales_.compute();
  }

  std::ptrdiff_t vec_pairs() const { return vec_pairs_; }

  /// Has `write` prefetch the key parts of the next batch, which must exist in the key tile.
  void prefetch_next_keys(int key_bytes) { prefetch_step_ = key_bytes / vec_pairs_; }

  /// Writes the rows' words. `first_vec_pair` is where the part starts in a key.
  template <bool AsKeys, bool AsValues>
  LATENTKV_INLINE void write(const Layout& target, std::ptrdiff_t first_vec_pair) {
    if (vec_pairs_ == 0) return;
    std::int32_t* const keys = target.key_words(first_key_, first_vec_pair);
    const KeyPointers* const next = stored_ + (prefetch_step_ > 0 ? kQuantBatchKeys : 0);
    const std::int32_t* const windows = target.scales->dither.windows + first_key_;
    const float* const table = target.dither.of_keys() + first_vec_pair * kVecPairLanes;
    for (int row = 0; row < kQuantBatchKeys; row += Layout::kVnniKeys) {
      Layout::keep_awake();
      const float* dithers[Layout::kVnniKeys];
      LATENTKV_UNROLL
      for (int index = 0; index < Layout::kVnniKeys; ++index) {
        scales_.finish(row + index, rows_[row + index]);
        dithers[index] = table + windows[row + index];
      }
      Layout::template pack<AsKeys, AsValues>(
          rows_ + row, dithers, vec_pairs_, keys + std::ptrdiff_t{row} * kLanes,
          target.value_words(first_key_ + row), {next + row, prefetch_step_});
    }
  }

 private:
  Reader rows_[kQuantBatchKeys];
  std::ptrdiff_t vec_pairs_;
  const KeyPointers* stored_;
  int first_key_;
  std::ptrdiff_t prefetch_step_ = 0;  ///< Bytes for each vector pair.
  Int16RowScales<kQuantBatchKeys> scales_;
};

template <class Layout, class Reader, class RopeReader = Reader>
[[gnu::noinline]] void load_micro_tile_with(const CacheView& cache, const KeyTile& key_tile,
                                            int first_key, bool with_values, const Layout& target,
                                            Prefetcher& prefetcher) {
  const RowViews parts = RowViews::of_key(cache, {});
  const bool aliased = cache.layout.stored_value_dim() == 0;
  constexpr int kQuantBatchKeys = Layout::kQuantBatchKeys;
  KeyScales& scales = *target.scales;
  for (int key = first_key; key < first_key + Layout::kMicroTileKeys; key += kQuantBatchKeys) {
    // In this order, the CPU has other work while it waits for each part's scales.
    float* buffer = target.buffer;
    QuantBatch<Layout, Reader> keys(parts.key, key_tile, key, &KeyPointers::key, buffer,
                                    scales.key);
    prefetcher.advance();
    QuantBatch<Layout, RopeReader> ropes(parts.rope, key_tile, key, &KeyPointers::rope, buffer,
                                         scales.rope);
    if (aliased && with_values) {
      keys.template write<true, true>(target, 0);
    } else {
      // Without PV there is less arithmetic to hide the wait for memory.
      const int next_key = key + kQuantBatchKeys;
      if (!with_values && next_key < Layout::kKeys && has_key(key_tile.present, next_key)) {
        keys.prefetch_next_keys(cache.layout.key_bytes());
      }
      keys.template write<true, false>(target, 0);
    }
    prefetcher.advance();
    ropes.template write<true, false>(target, keys.vec_pairs());
    if (aliased) continue;

    buffer = target.buffer;
    QuantBatch<Layout, Reader> values(parts.value, key_tile, key, &KeyPointers::value, buffer,
                                      scales.value);
    values.template write<false, true>(target, 0);
  }
}

/// Loads one micro-tile of keys and their values. Without `with_values`, values that alias the keys
/// get only their scales.
template <class Layout>
void load_int16_micro_tile(const CacheView& cache, const KeyTile& key_tile, int first_key,
                           bool with_values, const Layout& target, Prefetcher& prefetcher) {
  auto* load_micro_tile = &load_micro_tile_with<Layout, GenericReader>;
  const RowLayout& layout = cache.layout;
  const bool whole_vec_pairs = layout.key_dim() % kVecPairLanes == 0 &&
                               layout.rope_dim() % kVecPairLanes == 0 &&
                               layout.stored_value_dim() % kVecPairLanes == 0;
  if (whole_vec_pairs) {
    with_int16_readers(layout.format(), [&]<class... Readers>(Int16Readers<Readers...>) {
      load_micro_tile = &load_micro_tile_with<Layout, Readers...>;
    });
  }
  load_micro_tile(cache, key_tile, first_key, with_values, target, prefetcher);
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
