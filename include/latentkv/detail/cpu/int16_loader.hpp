// Loading queries, keys and values as the int16 words that the two products read.
//
// Scores sum over columns, so a query's or key's word pairs two columns: lane i of a chunk's two
// vectors. Outputs sum over keys, so a value's word pairs the same column of two neighbouring keys.
// None of this depends on the widths being constants, so all kernels share it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/int16_scales.hpp"
#include "latentkv/detail/cpu/kernel_traits.hpp"

#if LATENTKV_HAS_INT16_PRODUCTS

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Keys are quantised this many at a time. Their key and rope parts fill 8 lanes of RowScales.
inline constexpr int kBatchKeys = 4;

/// Where a group's keys and a block's values go.
struct Int16Block {
  static constexpr std::ptrdiff_t kKeyChunkStride = std::ptrdiff_t{kGroupKeys} * kLanes;
  static constexpr std::ptrdiff_t kValueChunkStride = std::ptrdiff_t{kBlockKeys / 2 + 1} * kChunk;

  /// What one code of each key's part is worth.
  struct Steps {
    float key[kBlockKeys];
    float rope[kBlockKeys];
    float value[kBlockKeys];
  };

  std::int32_t* keys;    ///< [key and rope chunks, kGroupKeys, kLanes]: the group at hand only.
  std::int32_t* values;  ///< [value chunks, kBlockKeys / 2, kChunk]
  Steps* steps;
  float* buffer;  ///< For the readers: kBatchKeys keys, or values, in f32.

  std::int32_t* key_words(std::ptrdiff_t key, std::ptrdiff_t chunk) const {
    return keys + chunk * kKeyChunkStride + key % kGroupKeys * kLanes;
  }
  std::int32_t* value_words(std::ptrdiff_t key) const { return values + key / 2 * kChunk; }
};

/// Quantises one part of a query into `words`, kLanes for each chunk, and returns its step.
inline float load_query_part(const EncodedRow& part, bool in_halves, float* buffer,
                             std::int32_t* words) {
  DecodingReader row = DecodingReader::open(part, buffer);
  RowScales scales;
  scales.add(row, in_halves);
  scales.find();
  const RowScale scale = scales.of(0, row);
  row.set_inverse(scale.inverse);
  for (std::ptrdiff_t chunk = 0; chunk < ceil_div(part.width, kChunk); ++chunk) {
    const Chunk codes = row.codes(chunk);
    store(words + chunk * kLanes, pair_low_halves(codes.low, codes.high));
  }
  return scale.step;
}

/// One part (key, rope or value) of kBatchKeys keys.
template <class Reader>
class PartBatch {
 public:
  /// Takes room for the readers from `buffer`, and adds the rows to `scales`.
  LATENTKV_INLINE PartBatch(EncodedRow encoding, const StoredKey* stored,
                            const std::byte* StoredKey::*part, float*& buffer, RowScales& scales)
      : chunks_(ceil_div(encoding.width, kChunk)) {
    for (int key = 0; key < kBatchKeys; ++key, buffer += chunks_ * kChunk) {
      encoding.data = stored[key].*part;
      rows_[key] = Reader::open(encoding, buffer);
      scales.add(rows_[key], part == &StoredKey::key && is_summed_in_halves(chunks_));
    }
  }

  std::ptrdiff_t chunks() const { return chunks_; }

  /// Writes the rows' words and steps. `first_scale` is the first row's number in `scales`.
  template <bool AsKeys, bool AsValues>
  LATENTKV_INLINE void write(const RowScales& scales, int first_scale, std::int32_t* keys,
                             std::int32_t* values, float* steps) {
    for (int row = 0; row < kBatchKeys; ++row) {
      const RowScale scale = scales.of(first_scale + row, rows_[row]);
      steps[row] = scale.step;
      rows_[row].set_inverse(scale.inverse);
    }
    for (std::ptrdiff_t row = 0; row < kBatchKeys; row += 2) {
      write_pair<AsKeys, AsValues>(row, keys + row * kLanes, values + row / 2 * kChunk);
    }
  }

 private:
  template <bool AsKeys, bool AsValues>
  LATENTKV_INLINE void write_pair(std::ptrdiff_t row, std::int32_t* keys,
                                  std::int32_t* values) const {
    // Copies, since for all the compiler knows the stores below could change the members.
    const Reader even_row = rows_[row];
    const Reader odd_row = rows_[row + 1];
    const std::ptrdiff_t chunks = chunks_;
    for (std::ptrdiff_t chunk = 0; chunk < chunks; ++chunk) {
      const Chunk even = even_row.codes(chunk);
      const Chunk odd = odd_row.codes(chunk);
      if constexpr (AsKeys) {
        std::int32_t* const words = keys + chunk * Int16Block::kKeyChunkStride;
        store(words, pair_low_halves(even.low, even.high));
        store(words + kLanes, pair_low_halves(odd.low, odd.high));
      }
      if constexpr (AsValues) {
        std::int32_t* const words = values + chunk * Int16Block::kValueChunkStride;
        __builtin_prefetch(words + kChunk);  // The next pair's place, which no CPU would guess.
        store(words, pair_low_halves(even.low, odd.low));
        store(words + kLanes, pair_low_halves(even.high, odd.high));
      }
    }
  }

  Reader rows_[kBatchKeys];
  std::ptrdiff_t chunks_;
};

template <class Reader, class RopeReader = Reader>
[[gnu::noinline]] void load_group_with(const CacheView& cache, const KeyBlock& block, int first_key,
                                       const Int16Block& target) {
  const EncodedParts encodings = EncodedParts::of_key(cache, {});
  Int16Block::Steps& steps = *target.steps;
  for (int key = first_key; key < first_key + kGroupKeys; key += kBatchKeys) {
    std::int32_t* const values = target.value_words(key);
    float* buffer = target.buffer;
    RowScales scales;
    PartBatch<Reader> keys(encodings.key, &block.keys[key], &StoredKey::key, buffer, scales);
    PartBatch<RopeReader> ropes(encodings.rope, &block.keys[key], &StoredKey::rope, buffer, scales);
    scales.find();
    ropes.template write<true, false>(scales, kBatchKeys, target.key_words(key, keys.chunks()),
                                      values, steps.rope + key);
    if (cache.layout.stored_value_dim() == 0) {
      keys.template write<true, true>(scales, 0, target.key_words(key, 0), values, steps.key + key);
      std::copy_n(steps.key + key, kBatchKeys, steps.value + key);
      continue;
    }
    keys.template write<true, false>(scales, 0, target.key_words(key, 0), values, steps.key + key);

    buffer = target.buffer;
    RowScales value_scales;
    PartBatch<Reader> separate(encodings.value, &block.keys[key], &StoredKey::value, buffer,
                               value_scales);
    value_scales.find();
    separate.template write<false, true>(value_scales, 0, target.keys, values, steps.value + key);
  }
}

/// Loads kGroupKeys keys and their values.
inline void load_int16_group(const CacheView& cache, const KeyBlock& block, int first_key,
                             const Int16Block& target) {
  const RowLayout& layout = cache.layout;
  const bool whole_chunks = layout.key_dim() % kChunk == 0 && layout.rope_dim() % kChunk == 0 &&
                            layout.stored_value_dim() % kChunk == 0;
  auto* load_group = &load_group_with<DecodingReader>;
  switch (whole_chunks ? layout.format() : CacheFormat::f32) {
    case CacheFormat::f32: break;
    case CacheFormat::f16: load_group = &load_group_with<FloatReader<DType::f16>>; break;
    case CacheFormat::bf16: load_group = &load_group_with<FloatReader<DType::bf16>>; break;
    case CacheFormat::fp8: load_group = &load_group_with<Fp8Reader<DType::fp8_e4m3>>; break;
    case CacheFormat::fp8_fnuz:
      load_group = &load_group_with<Fp8Reader<DType::fp8_e4m3fnuz>>;
      break;
    case CacheFormat::fp8_block:
      load_group = &load_group_with<Fp8Reader<DType::fp8_e4m3>, FloatReader<DType::bf16>>;
      break;
    case CacheFormat::q8_0: load_group = &load_group_with<Q8Reader>; break;
    case CacheFormat::q16: load_group = &load_group_with<Q16Reader>; break;
  }
  load_group(cache, block, first_key, target);
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
