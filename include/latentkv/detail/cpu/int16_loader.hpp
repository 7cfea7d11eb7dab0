// Loads queries, keys and values as the packed int16 pairs (words) that the QK and PV GEMMs read.
//
// QK reduces over columns, so a word of a query or key pairs two columns: lane i of a chunk's two
// vectors. PV reduces over keys, so a word of values pairs the same column of two neighbouring
// keys. Nothing here needs compile-time widths, so all kernels share this code.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/cache_formats.hpp"
#include "latentkv/detail/cpu/int16_scales.hpp"
#include "latentkv/detail/cpu/kernel_traits.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Keys are quantised this many at a time. Their key and rope parts each take a lane of RowScales.
inline constexpr int kBatchKeys = kLanes == 16 ? 6 : 4;
static_assert(kGroupKeys % kBatchKeys == 0 && 2 * kBatchKeys <= kLanes);

/// The int16 buffers for one group of keys, and for the values of a whole key tile.
struct Int16KeyTile {
  static constexpr std::ptrdiff_t kKeyChunkStride = std::ptrdiff_t{kGroupKeys} * kLanes;
  static constexpr std::ptrdiff_t kValueChunkStride = std::ptrdiff_t{kTileKeys / 2 + 1} * kChunk;

  /// The scale of each part of each key.
  struct Scales {
    float key[kTileKeys];
    float rope[kTileKeys];
    float value[kTileKeys];
    KeyBits outlier_dominated;  ///< The keys with a part that is RowScales::is_outlier_dominated.
  };

  std::int32_t* keys;    ///< [key and rope chunks, kGroupKeys, kLanes]: the current group only.
  std::int32_t* values;  ///< [value chunks, kTileKeys / 2, kChunk]
  Scales* scales;
  float* buffer;  ///< The readers' scratch: room for kBatchKeys keys, or values, in f32.

  std::int32_t* key_words(std::ptrdiff_t key, std::ptrdiff_t chunk) const {
    return keys + chunk * kKeyChunkStride + key % kGroupKeys * kLanes;
  }
  std::int32_t* value_words(std::ptrdiff_t key) const { return values + key / 2 * kChunk; }
};

struct QueryPart {
  float scale;
  /// At least 1: how much more its rounding may move a logit than independent errors would.
  float noise_factor;
};

/// Quantises one part of a query into `words`, kLanes for each chunk.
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
  for (std::ptrdiff_t chunk = 0; chunk < ceil_div(part.width, kChunk); ++chunk) {
    const Chunk quants = row.quants(chunk);
    store(words + chunk * kLanes, pack_low16(quants.low, quants.high));
    const Chunk values = row[chunk];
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
template <class Reader>
class PartBatch {
 public:
  /// Takes room for the readers from `buffer`, and adds the rows to `scales`.
  LATENTKV_INLINE PartBatch(StoredRow row, const StoredKey* stored,
                            const std::byte* StoredKey::*part, float*& buffer, RowScales& scales)
      : chunks_(ceil_div(row.width, kChunk)), stored_(stored) {
    for (int key = 0; key < kBatchKeys; ++key, buffer += chunks_ * kChunk) {
      row.data = stored[key].*part;
      rows_[key] = Reader::open(row, buffer);
      scales.add(rows_[key], part == &StoredKey::key && accumulates_in_halves(chunks_));
    }
  }

  std::ptrdiff_t chunks() const { return chunks_; }

  /// A bit for each row that outliers dominate. Call it before `write`.
  LATENTKV_INLINE KeyBits outlier_dominated_rows(const RowScales& scales, int first_scale) const {
    KeyBits bits = 0;
    for (int row = 0; row < kBatchKeys; ++row) {
      bits |= KeyBits{scales.is_outlier_dominated(first_scale + row, rows_[row])} << row;
    }
    return bits;
  }

  /// Has `write` prefetch the key parts of the next batch, which must exist in the key tile.
  void prefetch_next_keys(int key_bytes) { prefetch_step_ = key_bytes / chunks_; }

  /// Writes the rows' words and scales. `first_scale` is the first row's index in `scales`.
  template <bool AsKeys, bool AsValues>
  LATENTKV_INLINE void write(const RowScales& scales, int first_scale, std::int32_t* keys,
                             std::int32_t* values, float* out_scales) {
    for (int row = 0; row < kBatchKeys; ++row) {
      const RowScale row_scale = scales.of(first_scale + row, rows_[row]);
      out_scales[row] = row_scale.scale;
      rows_[row].set_inv_scale(row_scale.inv_scale);
    }
    for (std::ptrdiff_t row = 0; row < kBatchKeys; row += 2) {
      write_pair<AsKeys, AsValues>(row, keys + row * kLanes, values + row / 2 * kChunk);
    }
  }

 private:
  template <bool AsKeys, bool AsValues>
  LATENTKV_INLINE void write_pair(std::ptrdiff_t row, std::int32_t* keys,
                                  std::int32_t* values) const {
    // Local copies, since the compiler must assume that the stores below could alias the members.
    const Reader even_row = rows_[row];
    const Reader odd_row = rows_[row + 1];
    const std::ptrdiff_t chunks = chunks_;
    const std::ptrdiff_t prefetch_step = prefetch_step_;
    const StoredKey* const next = stored_ + row + (prefetch_step > 0 ? kBatchKeys : 0);
    const std::byte* const next_rows[] = {next[0].key, next[1].key};
    for (std::ptrdiff_t chunk = 0; chunk < chunks; ++chunk) {
      if (!AsValues && prefetch_step > 0) {
        prefetch_ahead(next_rows[0], chunk * prefetch_step);
        prefetch_ahead(next_rows[1], chunk * prefetch_step);
      }
      const Chunk even = even_row.quants(chunk);
      const Chunk odd = odd_row.quants(chunk);
      if constexpr (AsKeys) {
        std::int32_t* const words = keys + chunk * Int16KeyTile::kKeyChunkStride;
        store(words, pack_low16(even.low, even.high));
        store(words + kLanes, pack_low16(odd.low, odd.high));
      }
      if constexpr (AsValues) {
        std::int32_t* const words = values + chunk * Int16KeyTile::kValueChunkStride;
        __builtin_prefetch(words + kChunk);  // The hardware would not prefetch the next pair.
        store(words, pack_low16(even.low, odd.low));
        store(words + kLanes, pack_low16(even.high, odd.high));
      }
    }
  }

  Reader rows_[kBatchKeys];
  std::ptrdiff_t chunks_;
  const StoredKey* stored_;
  std::ptrdiff_t prefetch_step_ = 0;  ///< Bytes for each chunk.
};

template <class Reader, class RopeReader = Reader>
[[gnu::noinline]] void load_group_with(const CacheView& cache, const KeyTile& key_tile,
                                       int first_key, bool with_values, const Int16KeyTile& target,
                                       Prefetcher& prefetcher) {
  const RowParts parts = RowParts::of_key(cache, {});
  const bool aliased = cache.layout.stored_value_dim() == 0;
  Int16KeyTile::Scales& tile_scales = *target.scales;
  for (int key = first_key; key < first_key + kGroupKeys; key += kBatchKeys) {
    std::int32_t* const values = target.value_words(key);
    float* buffer = target.buffer;
    RowScales scales;
    PartBatch<Reader> keys(parts.key, &key_tile.keys[key], &StoredKey::key, buffer, scales);
    PartBatch<RopeReader> ropes(parts.rope, &key_tile.keys[key], &StoredKey::rope, buffer, scales);
    scales.compute();
    prefetcher.tick();
    tile_scales.outlier_dominated &= ~keys_between(key, key + kBatchKeys);
    tile_scales.outlier_dominated |=
        (keys.outlier_dominated_rows(scales, 0) | ropes.outlier_dominated_rows(scales, kBatchKeys))
        << key;
    ropes.template write<true, false>(scales, kBatchKeys, target.key_words(key, keys.chunks()),
                                      values, tile_scales.rope + key);
    if (aliased && with_values) {
      keys.template write<true, true>(scales, 0, target.key_words(key, 0), values,
                                      tile_scales.key + key);
    } else {
      // Without PV there is less arithmetic to hide the wait for memory.
      if (!with_values && has_key(key_tile.present, key + kBatchKeys)) {
        keys.prefetch_next_keys(cache.layout.key_bytes());
      }
      keys.template write<true, false>(scales, 0, target.key_words(key, 0), values,
                                       tile_scales.key + key);
    }
    if (aliased) {
      std::copy_n(tile_scales.key + key, kBatchKeys, tile_scales.value + key);
      continue;
    }

    buffer = target.buffer;
    RowScales value_scales;
    PartBatch<Reader> value_rows(parts.value, &key_tile.keys[key], &StoredKey::value, buffer,
                                 value_scales);
    value_scales.compute();
    tile_scales.outlier_dominated |= value_rows.outlier_dominated_rows(value_scales, 0) << key;
    value_rows.template write<false, true>(value_scales, 0, target.keys, values,
                                           tile_scales.value + key);
  }
}

/// Calls visit(Int16Readers<...>{}) with the readers for rows of this layout.
template <class Visit>
LATENTKV_INLINE void with_readers_of(const RowLayout& layout, const Visit& visit) {
  const bool whole_chunks = layout.key_dim() % kChunk == 0 && layout.rope_dim() % kChunk == 0 &&
                            layout.stored_value_dim() % kChunk == 0;
  if (whole_chunks) return with_int16_readers(layout.format(), visit);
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

/// Loads kGroupKeys keys and their values. Without `with_values`, values that alias the keys get
/// only their scales.
inline void load_int16_group(const CacheView& cache, const KeyTile& key_tile, int first_key,
                             bool with_values, const Int16KeyTile& target, Prefetcher& prefetcher) {
  auto* load_group = &load_group_with<GenericReader>;
  with_readers_of(cache.layout, [&]<class... Readers>(Int16Readers<Readers...>) {
    load_group = &load_group_with<Readers...>;
  });
  load_group(cache, key_tile, first_key, with_values, target, prefetcher);
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
