// Quantises keys and values to int16, into one of the layouts of int16_layout.hpp. Nothing
// here needs compile-time widths, so all kernels share this code.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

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
  // A batch's key and rope parts each take a lane of Int16RowScales.
  static_assert(Layout::kMicroTileKeys % kQuantBatchKeys == 0 && 2 * kQuantBatchKeys <= kLanes);

  /// Takes room for the readers from `buffer`, and adds the rows to `scales`.
  LATENTKV_INLINE QuantBatch(RowView row, const KeyPointers* stored,
                             const std::byte* KeyPointers::*part, float*& buffer,
                             Int16RowScales& scales)
      : vec_pairs_(ceil_div(row.width, kVecPairLanes)), stored_(stored) {
    for (int key = 0; key < kQuantBatchKeys; ++key, buffer += vec_pairs_ * kVecPairLanes) {
      if (key % 4 == 0) Layout::keep_awake();
      row.data = stored[key].*part;
      row.scales = stored[key].scales;
      rows_[key] = Reader::open(row, buffer);
      scales.add(rows_[key], part == &KeyPointers::key && uses_split_accumulator(vec_pairs_));
    }
  }

  std::ptrdiff_t vec_pairs() const { return vec_pairs_; }

  /// A bit for each row that outliers dominate. Call it before `write`.
  LATENTKV_INLINE KeyBits outlier_dominated_rows(const Int16RowScales& scales,
                                                 int first_scale) const {
    KeyBits bits = 0;
    for (int row = 0; row < kQuantBatchKeys; ++row) {
      bits |= KeyBits{scales.is_outlier_dominated(first_scale + row, rows_[row])} << row;
    }
    return bits;
  }

  /// Has `write` prefetch the key parts of the next batch, which must exist in the key tile.
  void prefetch_next_keys(int key_bytes) { prefetch_step_ = key_bytes / vec_pairs_; }

  /// Writes the rows' words and scales. `first_scale` is the first row's index in `scales`, and
  /// `first_vec_pair` is where the part starts in a key.
  template <bool AsKeys, bool AsValues>
  LATENTKV_INLINE void write(const Int16RowScales& scales, int first_scale, const Layout& target,
                             int first_key, std::ptrdiff_t first_vec_pair, float* out_scales) {
    for (int row = 0; row < kQuantBatchKeys; ++row) {
      const RowScale row_scale = scales.of(first_scale + row, rows_[row]);
      out_scales[first_key + row] = row_scale.scale;
      rows_[row].set_inv_scale(row_scale.inv_scale);
    }
    std::int32_t* const keys = target.key_words(first_key, first_vec_pair);
    const KeyPointers* const next = stored_ + (prefetch_step_ > 0 ? kQuantBatchKeys : 0);
    for (std::ptrdiff_t row = 0; row < kQuantBatchKeys; row += Layout::kVnniKeys) {
      Layout::keep_awake();
      Layout::template pack<AsKeys, AsValues>(rows_ + row, vec_pairs_, keys + row * kLanes,
                                              target.value_words(first_key + row),
                                              {next + row, prefetch_step_});
    }
  }

 private:
  Reader rows_[kQuantBatchKeys];
  std::ptrdiff_t vec_pairs_;
  const KeyPointers* stored_;
  std::ptrdiff_t prefetch_step_ = 0;  ///< Bytes for each vector pair.
};

template <class Layout, class Reader, class RopeReader = Reader>
[[gnu::noinline]] void load_micro_tile_with(const CacheView& cache, const KeyTile& key_tile,
                                            int first_key, bool with_values, const Layout& target,
                                            Prefetcher& prefetcher) {
  const RowViews parts = RowViews::of_key(cache, {});
  const bool aliased = cache.layout.stored_value_dim() == 0;
  constexpr int kQuantBatchKeys = Layout::kQuantBatchKeys;
  KeyScales& tile_scales = *target.scales;
  for (int key = first_key; key < first_key + Layout::kMicroTileKeys; key += kQuantBatchKeys) {
    float* buffer = target.buffer;
    Int16RowScales scales;
    QuantBatch<Layout, Reader> keys(parts.key, &key_tile.keys[key], &KeyPointers::key, buffer,
                                    scales);
    QuantBatch<Layout, RopeReader> ropes(parts.rope, &key_tile.keys[key], &KeyPointers::rope,
                                         buffer, scales);
    const F32 dither_factors = load(tile_scales.dither.scale_factors + key);
    scales.compute(dither_factors);
    prefetcher.advance();
    tile_scales.outlier_dominated &= ~keys_between(key, key + kQuantBatchKeys);
    tile_scales.outlier_dominated |= (keys.outlier_dominated_rows(scales, 0) |
                                      ropes.outlier_dominated_rows(scales, kQuantBatchKeys))
                                     << key;
    ropes.template write<true, false>(scales, kQuantBatchKeys, target, key, keys.vec_pairs(),
                                      tile_scales.rope);
    if (aliased && with_values) {
      keys.template write<true, true>(scales, 0, target, key, 0, tile_scales.key);
    } else {
      // Without PV there is less arithmetic to hide the wait for memory.
      const int next_key = key + kQuantBatchKeys;
      if (!with_values && next_key < Layout::kKeys && has_key(key_tile.present, next_key)) {
        keys.prefetch_next_keys(cache.layout.key_bytes());
      }
      keys.template write<true, false>(scales, 0, target, key, 0, tile_scales.key);
    }
    if (aliased) {
      std::copy_n(tile_scales.key + key, kQuantBatchKeys, tile_scales.value + key);
      continue;
    }

    buffer = target.buffer;
    Int16RowScales value_scales;
    QuantBatch<Layout, Reader> value_rows(parts.value, &key_tile.keys[key], &KeyPointers::value,
                                          buffer, value_scales);
    value_scales.compute(dither_factors);
    tile_scales.outlier_dominated |= value_rows.outlier_dominated_rows(value_scales, 0) << key;
    value_rows.template write<false, true>(value_scales, 0, target, key, 0, tile_scales.value);
  }
}

/// Calls visit(Int16Readers<...>{}) with the readers for rows of this layout.
template <class Visit>
LATENTKV_INLINE void with_readers_of(const RowLayout& layout, const Visit& visit) {
  const bool whole_vec_pairs = layout.key_dim() % kVecPairLanes == 0 &&
                               layout.rope_dim() % kVecPairLanes == 0 &&
                               layout.stored_value_dim() % kVecPairLanes == 0;
  if (whole_vec_pairs) return with_int16_readers(layout.format(), visit);
  visit(Int16Readers<GenericReader>{});
}

/// Whether a wide key's scale limits the norm of each half, rather than that of the whole key.
inline bool has_half_row_norms(const RowLayout& layout) {
  bool halves = false;
  with_readers_of(layout, [&]<class Reader, class RopeReader>(Int16Readers<Reader, RopeReader>) {
    if constexpr (!Reader::kPrequantised) halves = Reader::kSquaresPerLane;
  });
  return halves;
}

/// Loads one micro-tile of keys and their values. Without `with_values`, values that alias the keys
/// get only their scales.
template <class Layout>
void load_int16_micro_tile(const CacheView& cache, const KeyTile& key_tile, int first_key,
                           bool with_values, const Layout& target, Prefetcher& prefetcher) {
  auto* load_micro_tile = &load_micro_tile_with<Layout, GenericReader>;
  with_readers_of(cache.layout, [&]<class... Readers>(Int16Readers<Readers...>) {
    load_micro_tile = &load_micro_tile_with<Layout, Readers...>;
  });
  load_micro_tile(cache, key_tile, first_key, with_values, target, prefetcher);
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
