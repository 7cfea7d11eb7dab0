// The two products of attention in int16: `fast` precision. One instruction multiplies twice as
// many int16 as f32 values. tile_algorithm.hpp says what a class of products provides.
//
// Every scale belongs to one key or to one query row, so rows stay independent of each other. The
// key and rope parts are scaled apart, since models give them very different magnitudes.
#pragma once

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
        decoded_(arena.take<float>(2 * decoded_width())),
        steps_(arena.take<Steps>(1)),
        values_alias_keys_(shape.values_alias_keys()) {}

  void load_queries(const AttentionShape& shape, const AttentionArgs& args,
                    const Tile& tile) const {
    const float factor = logit_factor(shape);
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int row = first_row; row < first_row + kLanes; ++row) {
        const EncodedParts parts = EncodedParts::of_query(shape, args, tile, row);
        Word* const words = query_rows_ + (row - first_row) * depth();
        Word* const rope_words = words + std::ptrdiff_t{widths_.key} * kLanes;
        steps_->query[row] = factor * load_query_part(parts.key, words);
        steps_->query_rope[row] = factor * load_query_part(parts.rope, rope_words);
      }
      rows_to_lanes(query_rows_, depth(), queries_ + first_row * depth());
    }
  }

  void load_key_group(const CacheView& cache, const KeyBlock& block, int first_key) const {
    for (int key = first_key; key < first_key + kGroupKeys; key += 2) {
      load_key_pair(EncodedParts::of_key(cache, block.keys[key]),
                    EncodedParts::of_key(cache, block.keys[key + 1]), key);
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

  /// One part of two neighbouring keys, decoded and measured.
  struct DecodedPair {
    const float* even;
    const float* odd;
    RowScale even_scale;
    RowScale odd_scale;
  };

  static constexpr std::ptrdiff_t kKeyChunkStride = std::ptrdiff_t{kGroupKeys} * kLanes;

  /// Words in a query or key. A chunk of values makes kLanes words: its two vectors, paired.
  std::ptrdiff_t depth() const { return std::ptrdiff_t{widths_.key + widths_.rope} * kLanes; }
  std::ptrdiff_t decoded_width() const {
    return std::ptrdiff_t{widths_.key + widths_.rope + widths_.value} * kChunk;
  }

  float load_query_part(const EncodedRow& part, Word* words) const {
    const RowScale scale = decode_and_measure(part, decoded_);
    for (int column = 0; column < part.width; column += kChunk, words += kLanes) {
      const Chunk codes = quantise(decoded_ + column, splat(scale.inverse));
      store(words, pair_low_halves(codes.low, codes.high));
    }
    return scale.step;
  }

  LATENTKV_INLINE DecodedPair decode_pair(const EncodedRow& even, const EncodedRow& odd,
                                          std::ptrdiff_t first_chunk, float* steps) const {
    float* const even_values = decoded_ + 2 * first_chunk * kChunk;
    float* const odd_values = even_values + round_up(even.width, kChunk);
    const DecodedPair pair{even_values, odd_values, decode_and_measure(even, even_values),
                           decode_and_measure(odd, odd_values)};
    steps[0] = pair.even_scale.step;
    steps[1] = pair.odd_scale.step;
    return pair;
  }

  /// Scores sum over columns, so a key's word pairs two columns. Outputs sum over keys, so a
  /// value's word pairs the same column of two keys.
  template <bool AsKeys, bool AsValues>
  LATENTKV_INLINE static void store_pair(const DecodedPair& pair, std::ptrdiff_t chunks, Word* keys,
                                         Word* values) {
    const F32 even_inverse = splat(pair.even_scale.inverse);
    const F32 odd_inverse = splat(pair.odd_scale.inverse);
    for (std::ptrdiff_t chunk = 0; chunk < chunks; ++chunk) {
      const Chunk even = quantise(pair.even + chunk * kChunk, even_inverse);
      const Chunk odd = quantise(pair.odd + chunk * kChunk, odd_inverse);
      if constexpr (AsKeys) {
        store(keys + chunk * kKeyChunkStride, pair_low_halves(even.low, even.high));
        store(keys + chunk * kKeyChunkStride + kLanes, pair_low_halves(odd.low, odd.high));
      }
      if constexpr (AsValues) {
        store(values + chunk * kChunkStride, pair_low_halves(even.low, odd.low));
        store(values + chunk * kChunkStride + kLanes, pair_low_halves(even.high, odd.high));
      }
    }
  }

  void load_key_pair(const EncodedParts& even, const EncodedParts& odd, std::ptrdiff_t key) const {
    Word* const keys = keys_ + key % kGroupKeys * kLanes;
    Word* const values = values_ + key / 2 * kChunk;
    // All parts are decoded before any is stored, so that their square roots overlap.
    const DecodedPair first = decode_pair(even.key, odd.key, 0, steps_->key + key);
    DecodedPair rope{};
    if (widths_.rope > 0)
      rope = decode_pair(even.rope, odd.rope, widths_.key, steps_->key_rope + key);
    if (values_alias_keys_) {
      steps_->value[key] = first.even_scale.step;
      steps_->value[key + 1] = first.odd_scale.step;
      store_pair<true, true>(first, widths_.key, keys, values);
    } else {
      const DecodedPair value =
          decode_pair(even.value, odd.value, widths_.key + widths_.rope, steps_->value + key);
      store_pair<true, false>(first, widths_.key, keys, nullptr);
      store_pair<false, true>(value, widths_.value, nullptr, values);
    }
    store_pair<true, false>(rope, widths_.rope, keys + widths_.key * kKeyChunkStride, nullptr);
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
      const Word* const keys = keys_ + chunk * kKeyChunkStride + first_key % kGroupKeys * kLanes;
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
  float* decoded_;    ///< Two keys in f32.
  Steps* steps_;
  bool values_alias_keys_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
