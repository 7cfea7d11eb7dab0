// The two products of attention in int16: `fast` precision. One instruction multiplies twice as
// many int16 as f32 values. mainloop.hpp says what a class of products provides.
//
// Every scale belongs to one key or to one query row, so rows stay independent of each other. The
// key and rope parts are scaled apart, since models give them very different magnitudes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include "latentkv/detail/cpu/int16_loader.hpp"
#include "latentkv/detail/cpu/kernel_traits.hpp"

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
  static constexpr std::ptrdiff_t kChunkStride = Int16Block::kValueChunkStride;

  Int16Products(const AttentionShape& shape, int max_rows, Arena& arena)
      : widths_(shape),
        logits_(arena.take<float>(kBlockKeys * kRowsStride)),
        weights_(arena.take<Word>(kBlockKeys / 2 * kRowsStride)),
        queries_(arena.take<Word>(max_rows * depth())),
        query_rows_(arena.take<Word>(kLanes * depth())),
        steps_(arena.take<RowSteps>(1)),
        block_{arena.take<Word>(kGroupKeys * depth()),
               arena.take<Word>(widths_.value * kChunkStride), arena.take<Int16Block::Steps>(1),
               arena.take<float>(kBatchKeys * decoded_width())} {}

  void load_queries(const AttentionShape& shape, const AttentionArgs& args,
                    const Tile& tile) const {
    const float factor = logit_factor(shape);
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int row = first_row; row < first_row + kLanes; ++row) {
        const EncodedParts parts = EncodedParts::of_query(shape, args, tile, row);
        Word* const words = query_rows_ + (row - first_row) * depth();
        Word* const rope_words = words + std::ptrdiff_t{widths_.key} * kLanes;
        steps_->query[row] = factor * load_query_part(parts.key, in_halves(), block_.buffer, words);
        steps_->query_rope[row] =
            factor * load_query_part(parts.rope, false, block_.buffer, rope_words);
      }
      rows_to_lanes(query_rows_, depth(), queries_ + first_row * depth());
    }
  }

  void load_key_group(const CacheView& cache, const KeyBlock& block, int first_key) const {
    load_int16_group(cache, block, first_key, block_);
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
      const F32 even = load(pair) * splat(block_.steps->value[key]);
      const F32 odd = load(pair + kRowsStride) * splat(block_.steps->value[key + 1]);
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
  const Word* values() const { return block_.values; }

 private:
  /// What one code of each row is worth.
  struct RowSteps {
    float query[kMaxTileRows];
    float query_rope[kMaxTileRows];
    float weight[kMaxTileRows];
  };

  /// Words in a query or key. A chunk of values makes kLanes words.
  std::ptrdiff_t depth() const { return std::ptrdiff_t{widths_.key + widths_.rope} * kLanes; }
  bool in_halves() const { return is_summed_in_halves(widths_.key); }
  std::ptrdiff_t decoded_width() const {
    return std::ptrdiff_t{std::max(widths_.key + widths_.rope, widths_.value)} * kChunk;
  }

  template <int Keys, int Vectors>
  [[gnu::noinline]] void score_tile(int first_key, int first_row) const {
    if (in_halves()) {
      score_part<Keys, Vectors, false, 0, kLanes / 2>(first_key, first_row);
      score_part<Keys, Vectors, false, kLanes / 2, kLanes>(first_key, first_row);
    } else {
      score_part<Keys, Vectors, false, 0, kLanes>(first_key, first_row);
    }
    if (widths_.rope > 0) score_part<Keys, Vectors, true, 0, kLanes>(first_key, first_row);
  }

  /// Sums words [FirstWord, EndWord) of a part's chunks. The first call sets the logits, and the
  /// others add to them.
  template <int Keys, int Vectors, bool IsRope, int FirstWord, int EndWord>
  LATENTKV_INLINE void score_part(std::ptrdiff_t first_key, std::ptrdiff_t first_row) const {
    constexpr bool kAdds = IsRope || FirstWord > 0;
    constexpr std::ptrdiff_t kQueryChunkStride = std::ptrdiff_t{kLanes} * kLanes;
    const std::ptrdiff_t first_chunk = IsRope ? widths_.key : 0;
    const Word* query = queries_ + first_row * depth() + first_chunk * kQueryChunkStride;
    const Word* keys = block_.key_words(first_key, first_chunk);
    RegisterTile<Word, Keys, Vectors> tile;
    for (int chunk = 0; chunk < (IsRope ? widths_.rope : widths_.key); ++chunk) {
      LATENTKV_UNROLL_SOME
      for (std::ptrdiff_t word = FirstWord; word < EndWord; ++word) {
        tile.add(keys + word, kLanes, query + word * kLanes, depth() * kLanes);
      }
      keys += Int16Block::kKeyChunkStride;
      query += kQueryChunkStride;
    }

    const float* const key_steps = (IsRope ? block_.steps->rope : block_.steps->key) + first_key;
    const float* const query_steps = (IsRope ? steps_->query_rope : steps_->query) + first_row;
    float* const logits = logits_ + first_key * kRowsStride + first_row;
    LATENTKV_UNROLL
    for (std::ptrdiff_t key = 0; key < Keys; ++key) {
      LATENTKV_UNROLL
      for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
        float* const logit = logits + key * kRowsStride + vector * kLanes;
        const F32 step = splat(key_steps[key]) * load(query_steps + vector * kLanes);
        const F32 product = to_f32(tile.sums[key][vector]);
        store(logit, kAdds ? multiply_add(product, step, load(logit)) : product * step);
      }
    }
  }

  Widths widths_;
  float* logits_;
  Word* weights_;     ///< [kBlockKeys / 2, kRowsStride]
  Word* queries_;     ///< [max_rows / kLanes, depth, kLanes]
  Word* query_rows_;  ///< [kLanes, depth]
  RowSteps* steps_;
  Int16Block block_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
