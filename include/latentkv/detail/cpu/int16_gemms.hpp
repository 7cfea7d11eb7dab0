// The QK and PV GEMMs in int16, for `fast` precision. One instruction multiplies twice as many
// int16 as f32 values. mainloop.hpp describes the interface.
//
// Every scale belongs to one key or to one query row, so rows stay independent of each other. The
// key and rope parts have separate scales, since models give them very different magnitudes.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include "latentkv/detail/cpu/int16_error.hpp"
#include "latentkv/detail/cpu/int16_loader.hpp"
#include "latentkv/detail/cpu/kernel_traits.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class Widths>
class Int16Gemms {
 public:
  using Word = std::int32_t;
  static constexpr std::string_view kName = "int16";
  static constexpr bool kEstimatesError = true;
  static constexpr int kKeysPerTile = kTileKeys;
  static constexpr int kKeysPerWord = 2;
  static constexpr std::ptrdiff_t kChunkStride = Int16KeyTile::kValueChunkStride;

  Int16Gemms(const AttentionShape& shape, int max_rows, Arena& arena)
      : widths_(shape),
        logits_(arena.take<float>(kTileKeys * kRowsStride)),
        probs_(arena.take<Word>(kTileKeys / 2 * kRowsStride)),
        queries_(arena.take<Word>(max_rows * depth())),
        query_rows_(arena.take<Word>(kLanes * depth())),
        scales_(arena.take<QueryRowScales>(1)),
        key_tile_{
            arena.take<Word>(kGroupKeys * depth()), arena.take<Word>(widths_.value * kChunkStride),
            arena.take<Int16KeyTile::Scales>(1), arena.take<float>(kBatchKeys * buffer_width())} {}

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const Tile& tile) const {
    const AttentionArgs& args = call.args;
    scales_->noise = NoiseModel(shape, call.cache.layout);
    scales_->max_weight = 0.0F;
    scales_->max_key_scale = 0.0F;
    scales_->max_rope_scale = 0.0F;
    const float logit_scale = softmax_scale_log2(shape);
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int row = first_row; row < first_row + kLanes; ++row) {
        const RowParts parts = RowParts::of_query(shape, args, tile, row);
        Word* const words = query_rows_ + (row - first_row) * depth();
        Word* const rope_words = words + std::ptrdiff_t{widths_.key} * kLanes;
        scales_->query[row] =
            logit_scale * load_query_part(parts.key, in_halves(), key_tile_.buffer, words);
        scales_->query_rope[row] =
            logit_scale * load_query_part(parts.rope, false, key_tile_.buffer, rope_words);
        scales_->key_weight[row] = query_noise_weight(scales_->query[row]);
        scales_->rope_weight[row] =
            query_noise_weight(scales_->query_rope[row]) * scales_->noise.rope_weight;
        scales_->max_weight =
            std::max({scales_->max_weight, scales_->key_weight[row], scales_->rope_weight[row]});
      }
      transpose_to_lanes(query_rows_, depth(), queries_ + first_row * depth());
    }
  }

  void load_key_group(const CacheView& cache, const KeyTile& key_tile, int first_key) const {
    load_int16_group(cache, key_tile, first_key, key_tile_);
    float max_key_scale = scales_->max_key_scale;
    float max_rope_scale = scales_->max_rope_scale;
    for (int key = first_key; key < first_key + kGroupKeys; ++key) {
      max_key_scale = std::max(max_key_scale, key_tile_.scales->key[key]);
      max_rope_scale = std::max(max_rope_scale, key_tile_.scales->rope[key]);
    }
    scales_->max_key_scale = max_key_scale;
    scales_->max_rope_scale = max_rope_scale;
  }

  void qk(int first_key, int first_row, int rows) const {
    if (rows <= kLanes) return qk_tile<kGroupKeys, 1>(first_key, first_row);
    for (int key = first_key; key < first_key + kGroupKeys; key += kTileScalars) {
      qk_tile<kTileScalars, 2>(key, first_row);
    }
  }

  float* logits() const { return logits_; }

  /// Multiplies the probabilities of kLanes rows by the values' scales, and quantises the result.
  /// Quantised values are below 2^15, so a row's quantised probabilities may sum to nearly 2^16
  /// before PV can overflow int32. Also updates the rows' `errors`.
  void prepare_probs(int first_row, KeyRange keys, F32 rescale, const RowErrors& errors) const {
    constexpr float kMaxProbSum = 65000.0F;
    float* const f32_probs = logits_ + first_row;
    F32 prob_sum = splat(0.0F);
    F32 max_prob = splat(0.0F);
    const Int16KeyTile::Scales& key_scales = *key_tile_.scales;
    TileErrors tile_errors(scales_->key_weight + first_row, scales_->rope_weight + first_row);
    for (int key = keys.begin; key < keys.end; key += 2) {
      float* const pair = f32_probs + key * kRowsStride;
      const F32 even = load(pair) * splat(key_scales.value[key]);
      const F32 odd = load(pair + kRowsStride) * splat(key_scales.value[key + 1]);
      tile_errors.add_key(load(pair), even, key_scales.key[key], key_scales.rope[key]);
      tile_errors.add_key(load(pair + kRowsStride), odd, key_scales.key[key + 1],
                          key_scales.rope[key + 1]);
      store(pair, even);
      store(pair + kRowsStride, odd);
      prob_sum = prob_sum + (even + odd);
      max_prob = maximum(max_prob, maximum(even, odd));
    }
    const F32 scale =
        maximum(max_prob * splat(1.0F / kMaxInt16Code), prob_sum * splat(1.0F / kMaxProbSum));
    store(scales_->prob + first_row, scale);
    tile_errors.add_to(errors, first_row, rescale, scales_->noise, max_prob * prob_sum, scale);

    const F32 inv_scale = splat(1.0F) / maximum(scale, splat(std::numeric_limits<float>::min()));
    const F32 offset = splat(kRoundingOffset);
    for (int key = keys.begin; key < keys.end; key += 2) {
      const float* const pair = f32_probs + key * kRowsStride;
      const F32 even = multiply_add(load(pair), inv_scale, offset);
      const F32 odd = multiply_add(load(pair + kRowsStride), inv_scale, offset);
      store(probs_ + key / 2 * kRowsStride + first_row, pack_low16(even, odd));
    }
  }

  /// Gives an infinite error to each row that sees a key with more than kMaxKeyNoise.
  void flag_noisy_keys(const KeyTileMask& tile_mask, int rows, const RowErrors& errors) const {
    const float limit = kMaxKeyNoise / scales_->noise.logit_noise;
    const auto is_noisy = [&](int row, float key_scale, float rope_scale) {
      return scales_->key_weight[row] * key_scale + scales_->rope_weight[row] * rope_scale > limit;
    };
    if (scales_->max_weight * (scales_->max_key_scale + scales_->max_rope_scale) < limit / 2)
      return;
    for (int row = 0; row < rows; ++row) {
      if (!is_noisy(row, scales_->max_key_scale, scales_->max_rope_scale)) continue;
      for (KeyBits rest = tile_mask.any(row, 1); rest != 0; rest &= rest - 1) {
        const int key = std::countr_zero(rest);
        if (is_noisy(row, key_tile_.scales->key[key], key_tile_.scales->rope[key])) {
          errors.variance[row] = kInfinity;
          break;
        }
      }
    }
  }

  const Word* probs() const { return probs_; }
  const float* prob_scales() const { return scales_->prob; }
  const Word* values() const { return key_tile_.values; }

 private:
  /// The int16 scales of each query row, and what the error estimate needs.
  struct QueryRowScales {
    float query[kMaxTileRows];
    float query_rope[kMaxTileRows];
    float prob[kMaxTileRows];
    float key_weight[kMaxTileRows];
    float rope_weight[kMaxTileRows];
    NoiseModel noise;
    // Maxima over the rows and over the keys loaded so far, which spare most tiles a search.
    float max_weight;
    float max_key_scale;
    float max_rope_scale;
  };

  /// Words in a query or key. A chunk of values makes kLanes words.
  std::ptrdiff_t depth() const { return std::ptrdiff_t{widths_.key + widths_.rope} * kLanes; }
  bool in_halves() const { return accumulates_in_halves(widths_.key); }
  std::ptrdiff_t buffer_width() const {
    return std::ptrdiff_t{std::max(widths_.key + widths_.rope, widths_.value)} * kChunk;
  }

  template <int Keys, int Vectors>
  [[gnu::noinline]] void qk_tile(int first_key, int first_row) const {
    if (in_halves()) {
      qk_part<Keys, Vectors, false, 0, kLanes / 2>(first_key, first_row);
      qk_part<Keys, Vectors, false, kLanes / 2, kLanes>(first_key, first_row);
    } else {
      qk_part<Keys, Vectors, false, 0, kLanes>(first_key, first_row);
    }
    if (widths_.rope > 0) qk_part<Keys, Vectors, true, 0, kLanes>(first_key, first_row);
  }

  /// Accumulates words [FirstWord, EndWord) of each chunk of one part. The first call sets the
  /// logits, and the others add to them.
  template <int Keys, int Vectors, bool IsRope, int FirstWord, int EndWord>
  LATENTKV_INLINE void qk_part(std::ptrdiff_t first_key, std::ptrdiff_t first_row) const {
    constexpr bool kAccumulates = IsRope || FirstWord > 0;
    constexpr std::ptrdiff_t kQueryChunkStride = std::ptrdiff_t{kLanes} * kLanes;
    const std::ptrdiff_t first_chunk = IsRope ? widths_.key : 0;
    const Word* query = queries_ + first_row * depth() + first_chunk * kQueryChunkStride;
    const Word* keys = key_tile_.key_words(first_key, first_chunk);
    RegisterTile<Word, Keys, Vectors> tile;
    for (int chunk = 0; chunk < (IsRope ? widths_.rope : widths_.key); ++chunk) {
      LATENTKV_UNROLL_SOME
      for (std::ptrdiff_t word = FirstWord; word < EndWord; ++word) {
        tile.add(keys + word, kLanes, query + word * kLanes, depth() * kLanes);
      }
      keys += Int16KeyTile::kKeyChunkStride;
      query += kQueryChunkStride;
    }

    const float* const key_scales =
        (IsRope ? key_tile_.scales->rope : key_tile_.scales->key) + first_key;
    const float* const query_scales = (IsRope ? scales_->query_rope : scales_->query) + first_row;
    float* const logits = logits_ + first_key * kRowsStride + first_row;
    LATENTKV_UNROLL
    for (std::ptrdiff_t key = 0; key < Keys; ++key) {
      LATENTKV_UNROLL
      for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
        float* const logit = logits + key * kRowsStride + vector * kLanes;
        const F32 scale = splat(key_scales[key]) * load(query_scales + vector * kLanes);
        const F32 dot = to_f32(tile.acc[key][vector]);
        store(logit, kAccumulates ? multiply_add(dot, scale, load(logit)) : dot * scale);
      }
    }
  }

  Widths widths_;
  float* logits_;
  Word* probs_;       ///< [kTileKeys / 2, kRowsStride]
  Word* queries_;     ///< [max_rows / kLanes, depth, kLanes]
  Word* query_rows_;  ///< [kLanes, depth]
  QueryRowScales* scales_;
  Int16KeyTile key_tile_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
