// Quantises queries, keys and values to int16, into one of the layouts of int16_layout.hpp. Nothing
// here needs compile-time widths, so all kernels share this code.
#pragma once

#include <algorithm>
#include <cmath>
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

struct QueryPart {
  float scale;
  /// At least 1: how much more its rounding may move a logit than independent errors would.
  float noise_factor;
};

/// Quantises one part of a query into `words`, kLanes for each Vec2.
///
/// Two components of the rounding error can line up with a key, and so grow with the width: the
/// elements that round to 0, and the mean. Their worst case counts as three sigma.
inline QueryPart load_query_part(const StoredRow& part, bool in_halves, float* buffer,
                                 std::int32_t* words) {
  GenericReader row = GenericReader::open(part, buffer);
  RowScales scales;
  scales.add(row, in_halves);
  scales.compute();
  const RowScale row_scale = scales.of(0, row);
  row.set_inv_scale(row_scale.inv_scale);
  F32 error_sum = splat(0.0F);
  F32 lost_squares = splat(0.0F);
  for (std::ptrdiff_t vec2 = 0; vec2 < ceil_div(part.width, kVec2Lanes); ++vec2) {
    const Vec2 quants = row.quants(vec2);
    store(words + vec2 * kLanes, pack_low16(quants.low, quants.high));
    const Vec2 values = row[vec2];
    LATENTKV_UNROLL
    for (int half = 0; half < 2; ++half) {
      const F32 minus_code = splat(kRoundingOffset) - (half == 0 ? quants.low : quants.high);
      const F32 error = multiply_add(half == 0 ? values.low : values.high,
                                     splat(row_scale.inv_scale), minus_code);
      error_sum += error;
      lost_squares += minus_code == splat(0.0F) ? error * error : splat(0.0F);
    }
  }
  const float sum = reduce_add(error_sum);
  const float aligned_squares =
      reduce_add(lost_squares) + sum * sum / static_cast<float>(std::max(part.width, 1));
  return {row_scale.scale, std::sqrt(1 + aligned_squares / (9 * kRoundingVariance))};
}

/// One part (key, rope or value) of kBatchKeys keys.
template <class Layout, class Reader>
class PartBatch {
 public:
  static constexpr int kBatchKeys = Layout::kBatchKeys;
  // A batch's key and rope parts each take a lane of RowScales.
  static_assert(Layout::kGroupKeys % kBatchKeys == 0 && 2 * kBatchKeys <= kLanes);

  /// Takes room for the readers from `buffer`, and adds the rows to `scales`.
  LATENTKV_INLINE PartBatch(StoredRow row, const StoredKey* stored,
                            const std::byte* StoredKey::*part, float*& buffer, RowScales& scales)
      : vec2s_(ceil_div(row.width, kVec2Lanes)), stored_(stored) {
    for (int key = 0; key < kBatchKeys; ++key, buffer += vec2s_ * kVec2Lanes) {
      if (key % 4 == 0) Layout::keep_awake();
      row.data = stored[key].*part;
      row.scales = stored[key].scales;
      rows_[key] = Reader::open(row, buffer);
      scales.add(rows_[key], part == &StoredKey::key && accumulates_in_halves(vec2s_));
    }
  }

  std::ptrdiff_t vec2s() const { return vec2s_; }

  /// A bit for each row that outliers dominate. Call it before `write`.
  LATENTKV_INLINE KeyBits outlier_dominated_rows(const RowScales& scales, int first_scale) const {
    KeyBits bits = 0;
    for (int row = 0; row < kBatchKeys; ++row) {
      bits |= KeyBits{scales.is_outlier_dominated(first_scale + row, rows_[row])} << row;
    }
    return bits;
  }

  /// Has `write` prefetch the key parts of the next batch, which must exist in the key tile.
  void prefetch_next_keys(int key_bytes) { prefetch_step_ = key_bytes / vec2s_; }

  /// Writes the rows' words and scales. `first_scale` is the first row's index in `scales`, and
  /// `first_vec2` is where the part starts in a key.
  template <bool AsKeys, bool AsValues>
  LATENTKV_INLINE void write(const RowScales& scales, int first_scale, const Layout& target,
                             int first_key, std::ptrdiff_t first_vec2, float* out_scales) {
    for (int row = 0; row < kBatchKeys; ++row) {
      const RowScale row_scale = scales.of(first_scale + row, rows_[row]);
      out_scales[first_key + row] = row_scale.scale;
      rows_[row].set_inv_scale(row_scale.inv_scale);
    }
    std::int32_t* const keys = target.key_words(first_key, first_vec2);
    const StoredKey* const next = stored_ + (prefetch_step_ > 0 ? kBatchKeys : 0);
    for (std::ptrdiff_t row = 0; row < kBatchKeys; row += Layout::kPackKeys) {
      Layout::keep_awake();
      Layout::template pack<AsKeys, AsValues>(rows_ + row, vec2s_, keys + row * kLanes,
                                              target.value_words(first_key + row),
                                              {next + row, prefetch_step_});
    }
  }

 private:
  Reader rows_[kBatchKeys];
  std::ptrdiff_t vec2s_;
  const StoredKey* stored_;
  std::ptrdiff_t prefetch_step_ = 0;  ///< Bytes for each Vec2.
};

template <class Layout, class Reader, class RopeReader = Reader>
[[gnu::noinline]] void load_group_with(const CacheView& cache, const KeyTile& key_tile,
                                       int first_key, bool with_values, const Layout& target,
                                       Prefetcher& prefetcher) {
  const RowParts parts = RowParts::of_key(cache, {});
  const bool aliased = cache.layout.stored_value_dim() == 0;
  constexpr int kBatchKeys = Layout::kBatchKeys;
  KeyScales& tile_scales = *target.scales;
  for (int key = first_key; key < first_key + Layout::kGroupKeys; key += kBatchKeys) {
    float* buffer = target.buffer;
    RowScales scales;
    PartBatch<Layout, Reader> keys(parts.key, &key_tile.keys[key], &StoredKey::key, buffer, scales);
    PartBatch<Layout, RopeReader> ropes(parts.rope, &key_tile.keys[key], &StoredKey::rope, buffer,
                                        scales);
    scales.compute();
    prefetcher.tick();
    tile_scales.outlier_dominated &= ~keys_between(key, key + kBatchKeys);
    tile_scales.outlier_dominated |=
        (keys.outlier_dominated_rows(scales, 0) | ropes.outlier_dominated_rows(scales, kBatchKeys))
        << key;
    ropes.template write<true, false>(scales, kBatchKeys, target, key, keys.vec2s(),
                                      tile_scales.rope);
    if (aliased && with_values) {
      keys.template write<true, true>(scales, 0, target, key, 0, tile_scales.key);
    } else {
      // Without PV there is less arithmetic to hide the wait for memory.
      const int next_key = key + kBatchKeys;
      if (!with_values && next_key < Layout::kKeys && has_key(key_tile.present, next_key)) {
        keys.prefetch_next_keys(cache.layout.key_bytes());
      }
      keys.template write<true, false>(scales, 0, target, key, 0, tile_scales.key);
    }
    if (aliased) {
      std::copy_n(tile_scales.key + key, kBatchKeys, tile_scales.value + key);
      continue;
    }

    buffer = target.buffer;
    RowScales value_scales;
    PartBatch<Layout, Reader> value_rows(parts.value, &key_tile.keys[key], &StoredKey::value,
                                         buffer, value_scales);
    value_scales.compute();
    tile_scales.outlier_dominated |= value_rows.outlier_dominated_rows(value_scales, 0) << key;
    value_rows.template write<false, true>(value_scales, 0, target, key, 0, tile_scales.value);
  }
}

/// Calls visit(Int16Readers<...>{}) with the readers for rows of this layout.
template <class Visit>
LATENTKV_INLINE void with_readers_of(const RowLayout& layout, const Visit& visit) {
  const bool whole_vec2s = layout.key_dim() % kVec2Lanes == 0 &&
                           layout.rope_dim() % kVec2Lanes == 0 &&
                           layout.stored_value_dim() % kVec2Lanes == 0;
  if (whole_vec2s) return with_int16_readers(layout.format(), visit);
  visit(Int16Readers<GenericReader>{});
}

/// Whether a wide key's scale limits the norm of each half, rather than that of the whole key.
inline bool scales_halves(const RowLayout& layout) {
  bool halves = false;
  with_readers_of(layout, [&]<class Reader, class RopeReader>(Int16Readers<Reader, RopeReader>) {
    if constexpr (!Reader::kPrequantised) halves = Reader::kSquaresPerLane;
  });
  return halves;
}

/// Loads one group of keys and their values. Without `with_values`, values that alias the keys get
/// only their scales.
template <class Layout>
void load_int16_group(const CacheView& cache, const KeyTile& key_tile, int first_key,
                      bool with_values, const Layout& target, Prefetcher& prefetcher) {
  auto* load_group = &load_group_with<Layout, GenericReader>;
  with_readers_of(cache.layout, [&]<class... Readers>(Int16Readers<Readers...>) {
    load_group = &load_group_with<Layout, Readers...>;
  });
  load_group(cache, key_tile, first_key, with_values, target, prefetcher);
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
