// The two products of attention in int16: `fast` precision. One instruction multiplies twice as
// many int16 as f32 values. tile_algorithm.hpp says what a class of products provides.
//
// Every scale belongs to one key or to one query row, so rows stay independent of each other. The
// key and rope parts are scaled apart, since models give them very different magnitudes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include "latentkv/kernels/cpu/geometry.hpp"
#include "latentkv/kernels/cpu/int16_rows.hpp"

#if LATENTKV_HAS_INT16_PRODUCTS

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class Widths>
class Int16Products {
 public:
  using Word = std::int32_t;
  static constexpr std::string_view kName = "int16";
  static constexpr int kKeysPerBlock = kBlockKeys;
  static constexpr int kKeysPerWord = 2;
  static constexpr std::ptrdiff_t kChunkStride = std::ptrdiff_t{kBlockKeys / 2 + 1} * kChunk;

  Int16Products(const AttentionShape& shape, int max_rows, Arena& arena)
      : widths_(shape),
        logits_(arena.take<float>(kBlockKeys * kRowsStride)),
        weights_(arena.take<Word>(kBlockKeys / 2 * kRowsStride)),
        queries_(arena.take<Word>(max_rows * depth())),
        query_rows_(arena.take<Word>(kLanes * depth())),
        keys_(arena.take<Word>(kGroupKeys * depth())),
        values_(arena.take<Word>(widths_.value * kChunkStride)),
        decoded_(arena.take<float>(kBatchRows * decoded_width())),
        steps_(arena.take<Steps>(1)),
        values_alias_keys_(shape.values_alias_keys()) {}

  void load_queries(const AttentionShape& shape, const AttentionArgs& args,
                    const Tile& tile) const {
    const float factor = logit_factor(shape);
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int lane = 0; lane < kLanes; lane += kBatchRows) {
        DecodedRows decoded(decoded_);
        for (int index = 0; index < kBatchRows; ++index) {
          const EncodedParts parts =
              EncodedParts::of_query(shape, args, tile, first_row + lane + index);
          decoded.add(parts.key);
          decoded.add(parts.rope);
        }
        decoded.find_scales();
        for (int index = 0; index < kBatchRows; ++index) {
          Word* const words = query_rows_ + (lane + index) * depth();
          store_query_part(decoded, 2 * index, widths_.key, words);
          store_query_part(decoded, 2 * index + 1, widths_.rope,
                           words + std::ptrdiff_t{widths_.key} * kLanes);
          steps_->query[first_row + lane + index] = factor * decoded.step(2 * index);
          steps_->query_rope[first_row + lane + index] = factor * decoded.step(2 * index + 1);
        }
      }
      rows_to_lanes(query_rows_, depth(), queries_ + first_row * depth());
    }
  }

  void load_key_group(const CacheView& cache, const KeyBlock& block, int first_key) const {
    for (int key = first_key; key < first_key + kGroupKeys; key += kBatchRows) {
      load_keys(cache, block, key);
      if (!values_alias_keys_) load_values(cache, block, key);
    }
  }

  void score(int first_key, int first_row, int rows) const {
    if (rows <= kLanes) return score_tile<kGroupKeys, 1>(first_key, first_row);
    for (int key = first_key; key < first_key + kGroupKeys; key += kTileScalars) {
      score_tile<kTileScalars, 2>(key, first_row);
    }
  }

  float* logits() const { return logits_; }

  /// Folds the values' steps into a vector of rows' probabilities and quantises those. Value codes
  /// are below 2^15, so a row's weights may sum to nearly 2^16 before its products can overflow.
  void prepare_weights(int first_row, KeyRange keys) const {
    constexpr float kLargestTotal = 65000.0F;
    float* const probabilities = logits_ + first_row;
    F32 total = splat(0.0F);
    F32 largest = splat(0.0F);
    for (int key = keys.begin; key < keys.end; key += 2) {
      float* const pair = probabilities + key * kRowsStride;
      const F32 even = load(pair) * splat(steps_->value[key]);
      const F32 odd = load(pair + kRowsStride) * splat(steps_->value[key + 1]);
      store(pair, even);
      store(pair + kRowsStride, odd);
      total = total + (even + odd);
      largest = maximum(largest, maximum(even, odd));
    }
    const F32 step =
        maximum(largest * splat(1.0F / kLargestCode), total * splat(1.0F / kLargestTotal));
    store(steps_->weight + first_row, step);

    const F32 inverse = splat(1.0F) / maximum(step, splat(std::numeric_limits<float>::min()));
    const F32 offset = splat(kRoundingOffset);
    for (int key = keys.begin; key < keys.end; key += 2) {
      const float* const pair = probabilities + key * kRowsStride;
      const F32 even = multiply_add(load(pair), inverse, offset);
      const F32 odd = multiply_add(load(pair + kRowsStride), inverse, offset);
      store(weights_ + key / 2 * kRowsStride + first_row, pair_low_halves(even, odd));
    }
  }

  const Word* weights() const { return weights_; }
  const float* weight_steps() const { return steps_->weight; }
  const Word* values() const { return values_; }

 private:
  /// What one code is worth.
  struct Steps {
    float query[kMaxTileRows];
    float query_rope[kMaxTileRows];
    float weight[kMaxTileRows];
    float key[kBlockKeys];
    float key_rope[kBlockKeys];
    float value[kBlockKeys];
  };

  /// Queries and keys are quantised this many at a time. Their two parts fill 8 lanes.
  static constexpr int kBatchRows = 4;
  static constexpr std::ptrdiff_t kKeyChunkStride = std::ptrdiff_t{kGroupKeys} * kLanes;

  /// Words in a query or key. A chunk of values makes kLanes words: its two vectors, paired.
  std::ptrdiff_t depth() const { return std::ptrdiff_t{widths_.key + widths_.rope} * kLanes; }
  std::ptrdiff_t decoded_width() const {
    return std::ptrdiff_t{std::max(widths_.key + widths_.rope, widths_.value)} * kChunk;
  }

  static void store_query_part(const DecodedRows& decoded, int row, std::ptrdiff_t chunks,
                               Word* words) {
    for (std::ptrdiff_t chunk = 0; chunk < chunks; ++chunk) {
      const Chunk codes =
          quantise(decoded.values(row) + chunk * kChunk, splat(decoded.inverse(row)));
      store(words + chunk * kLanes, pair_low_halves(codes.low, codes.high));
    }
  }

  /// Quantises `row` and the next, one part of two neighbouring keys. Scores sum over columns, so a
  /// key's word pairs two columns. Outputs sum over keys, so a value's word pairs two keys.
  template <bool AsKeys, bool AsValues>
  LATENTKV_INLINE static void store_pair(const DecodedRows& decoded, int row, std::ptrdiff_t chunks,
                                         Word* keys, Word* values) {
    const float* const even_values = decoded.values(row);
    const float* const odd_values = decoded.values(row + 1);
    const F32 even_inverse = splat(decoded.inverse(row));
    const F32 odd_inverse = splat(decoded.inverse(row + 1));
    for (std::ptrdiff_t chunk = 0; chunk < chunks; ++chunk) {
      const Chunk even = quantise(even_values + chunk * kChunk, even_inverse);
      const Chunk odd = quantise(odd_values + chunk * kChunk, odd_inverse);
      if constexpr (AsKeys) {
        store(keys + chunk * kKeyChunkStride, pair_low_halves(even.low, even.high));
        store(keys + chunk * kKeyChunkStride + kLanes, pair_low_halves(odd.low, odd.high));
      }
      if constexpr (AsValues) {
        Word* const pair = values + chunk * kChunkStride;
        __builtin_prefetch(pair + kChunk);  // The next pair's place, which no CPU would guess.
        store(pair, pair_low_halves(even.low, odd.low));
        store(pair + kLanes, pair_low_halves(even.high, odd.high));
      }
    }
  }

  Word* key_words(std::ptrdiff_t key) const { return keys_ + key % kGroupKeys * kLanes; }
  Word* value_words(std::ptrdiff_t key) const { return values_ + key / 2 * kChunk; }

  void load_keys(const CacheView& cache, const KeyBlock& block, int first_key) const {
    DecodedRows decoded(decoded_);
    for (int key = first_key; key < first_key + kBatchRows; ++key) {
      decoded.add(EncodedParts::of_key(cache, block.keys[key]).key);
    }
    for (int key = first_key; key < first_key + kBatchRows && widths_.rope > 0; ++key) {
      decoded.add(EncodedParts::of_key(cache, block.keys[key]).rope);
    }
    decoded.find_scales();
    for (int row = 0; row < kBatchRows; ++row) {
      steps_->key[first_key + row] = steps_->value[first_key + row] = decoded.step(row);
      steps_->key_rope[first_key + row] = decoded.step(kBatchRows + row);
    }
    for (int row = 0; row < kBatchRows; row += 2) {
      Word* const keys = key_words(first_key + row);
      if (values_alias_keys_) {
        store_pair<true, true>(decoded, row, widths_.key, keys, value_words(first_key + row));
      } else {
        store_pair<true, false>(decoded, row, widths_.key, keys, nullptr);
      }
      if (widths_.rope == 0) continue;
      store_pair<true, false>(decoded, kBatchRows + row, widths_.rope,
                              keys + widths_.key * kKeyChunkStride, nullptr);
    }
  }

  void load_values(const CacheView& cache, const KeyBlock& block, int first_key) const {
    DecodedRows decoded(decoded_);
    for (int key = first_key; key < first_key + kBatchRows; ++key) {
      decoded.add(EncodedParts::of_key(cache, block.keys[key]).value);
    }
    decoded.find_scales();
    for (int row = 0; row < kBatchRows; row += 2) {
      steps_->value[first_key + row] = decoded.step(row);
      steps_->value[first_key + row + 1] = decoded.step(row + 1);
      store_pair<false, true>(decoded, row, widths_.value, nullptr, value_words(first_key + row));
    }
  }

  template <int Keys, int Vectors>
  [[gnu::noinline]] void score_tile(int first_key, int first_row) const {
    score_part<Keys, Vectors, false>(first_key, first_row);
    if (widths_.rope > 0) score_part<Keys, Vectors, true>(first_key, first_row);
  }

  /// The key part sets the logits, and the rope part adds to them.
  template <int Keys, int Vectors, bool IsRope>
  LATENTKV_INLINE void score_part(std::ptrdiff_t first_key, std::ptrdiff_t first_row) const {
    const std::ptrdiff_t first_chunk = IsRope ? widths_.key : 0;
    const std::ptrdiff_t end_chunk = IsRope ? widths_.key + widths_.rope : widths_.key;
    const Word* query = queries_ + first_row * depth() + first_chunk * kLanes * kLanes;
    RegisterTile<Word, Keys, Vectors> tile;
    for (std::ptrdiff_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
      const Word* const keys = key_words(first_key) + chunk * kKeyChunkStride;
      LATENTKV_UNROLL_SOME
      for (int word = 0; word < kLanes; ++word, query += kLanes) {
        tile.add(keys + word, kLanes, query, depth() * kLanes);
      }
    }

    const float* const key_steps = (IsRope ? steps_->key_rope : steps_->key) + first_key;
    const float* const query_steps = (IsRope ? steps_->query_rope : steps_->query) + first_row;
    float* const logits = logits_ + first_key * kRowsStride + first_row;
    LATENTKV_UNROLL
    for (std::ptrdiff_t key = 0; key < Keys; ++key) {
      LATENTKV_UNROLL
      for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
        float* const logit = logits + key * kRowsStride + vector * kLanes;
        const F32 step = splat(key_steps[key]) * load(query_steps + vector * kLanes);
        const F32 product = to_f32(tile.sums[key][vector]);
        store(logit, IsRope ? multiply_add(product, step, load(logit)) : product * step);
      }
    }
  }

  Widths widths_;
  float* logits_;
  Word* weights_;     ///< [kBlockKeys / 2, kRowsStride]
  Word* queries_;     ///< [max_rows / kLanes, depth, kLanes]
  Word* query_rows_;  ///< [kLanes, depth]
  Word* keys_;        ///< [chunks, kGroupKeys, kLanes]: the group at hand only.
  Word* values_;      ///< [chunks, kBlockKeys / 2, kChunk]
  float* decoded_;    ///< kBatchRows queries, keys or values in f32.
  Steps* steps_;
  bool values_alias_keys_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
