// The QK and PV GEMMs in int16, for `fast` precision. One instruction multiplies twice as many
// int16 as f32 values. mainloop.hpp describes the interface.
//
// Every scale belongs to one key or to one query row, so rows stay independent of each other. The
// key and rope parts have separate scales, since models give them very different magnitudes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "latentkv/detail/cpu/int16_loader.hpp"
#include "latentkv/detail/cpu/int16_probs.hpp"
#include "latentkv/detail/cpu/mainloop.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class Widths>
class Int16Gemms {
 public:
  static constexpr std::string_view kName = "int16";
  static constexpr bool kApproximate = true;
  static constexpr int kElementBytes = sizeof(std::int16_t);

  Int16Gemms(const AttentionShape& shape, int max_rows, Arena& arena)
      : widths_(shape),
        logits_(arena.take<float>(kTileKeys * kRowsStride)),
        probs_(arena.take<Int16Probs>(1)),
        queries_(arena.take<Word>(max_rows * depth())),
        query_rows_(arena.take<Word>(kLanes * depth())),
        scales_(arena.take<QueryScales>(1)),
        key_tile_{arena.take<Word>(kGroupKeys * depth()),
                  arena.take<Word>(widths_.value * Int16KeyTile::kValueChunkStride),
                  arena.take<Int16KeyTile::Scales>(1),
                  arena.take<float>(kBatchKeys * buffer_width())} {}

  static int keys_per_tile() { return kTileKeys; }
  float* logits() const { return logits_; }

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const Tile& tile) const {
    key_tile_.scales->outlier_dominated = 0;
    probs_->reset(shape, call.cache.layout);
    const float logit_scale = softmax_scale_log2(shape);
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int row = first_row; row < first_row + kLanes; ++row) {
        const RowParts parts = RowParts::of_query(shape, call.args, tile, row);
        Word* const words = query_rows_ + (row - first_row) * depth();
        Word* const rope_words = words + std::ptrdiff_t{widths_.key} * kLanes;
        const QueryPart key = load_query_part(parts.key, in_halves(), key_tile_.buffer, words);
        const QueryPart rope = load_query_part(parts.rope, false, key_tile_.buffer, rope_words);
        scales_->query[row] = logit_scale * key.scale;
        scales_->query_rope[row] = logit_scale * rope.scale;
        probs_->add_query(row, scales_->query[row] * key.noise_factor,
                          scales_->query_rope[row] * rope.noise_factor);
      }
      transpose_to_lanes(query_rows_, depth(), depth(), queries_ + first_row * depth());
    }
  }

  void allow_skips(float share, int rows) const { probs_->allow_skips(share, rows); }

  /// Packs each group of keys, and multiplies it by up to kChunk rows at a time while it is in L1.
  void qk(const KeyTileStep& step) const {
    const KeyRange keys = bounding_range(step.mask.any(), kGroupKeys);
    for (int key = keys.begin; key < keys.end; key += kGroupKeys) {
      pack_group(step, key);
      const KeyBits group = keys_between(key, key + kGroupKeys);
      for (int row = 0; row < step.tile.rows; row += kChunk) {
        if ((step.mask.any(row, kChunk) & group) == 0) continue;
        if (step.tile.rows - row <= kLanes) {
          qk_tile<kGroupKeys, 1>(key, row, step.prefetcher);
          continue;
        }
        for (int first = key; first < key + kGroupKeys; first += kTileScalars) {
          qk_tile<kTileScalars, 2>(first, row, step.prefetcher);
        }
      }
    }
  }

  void prepare_probs(int first_row, KeyRange keys, F32 rescale, const RowErrors& errors) const {
    probs_->quantise_rows(logits_, *key_tile_.scales, first_row, keys, rescale, errors);
  }

  void flag_noisy_keys(const KeyTileMask& tile_mask, int rows, const RowErrors& errors) const {
    probs_->flag_noisy_keys(*key_tile_.scales, tile_mask, rows, errors);
  }

  bool many_rows_will_fail(const SoftmaxState& state, int rows) const {
    return probs_->many_rows_will_fail(state, rows, widths_.value * kChunk);
  }

  static bool is_accurate(const AttentionShape& shape, const SoftmaxState& state, int row) {
    return is_within_bound(shape, state, row);
  }

  void pv(const KeyTileStep& step, const SoftmaxState& state) const {
    probs_->pv(key_tile_, widths_.value, step, state);
  }

 private:
  using Word = std::int32_t;

  /// The int16 scales of each query row.
  struct QueryScales {
    float query[kMaxTileRows];
    float query_rope[kMaxTileRows];
  };

  /// Words in a query or key. A chunk of values makes kLanes words.
  std::ptrdiff_t depth() const { return std::ptrdiff_t{widths_.key + widths_.rope} * kLanes; }
  bool in_halves() const { return accumulates_in_halves(widths_.key); }
  std::ptrdiff_t buffer_width() const {
    return std::ptrdiff_t{std::max(widths_.key + widths_.rope, widths_.value)} * kChunk;
  }

  void pack_group(const KeyTileStep& step, int first_key) const {
    load_int16_group(step.cache, step.key_tile, first_key, probs_->expects_pv(), key_tile_,
                     step.prefetcher);
    probs_->add_key_group(*key_tile_.scales, first_key);
  }

  template <int Keys, int Vectors>
  [[gnu::noinline]] void qk_tile(int first_key, int first_row, Prefetcher& prefetcher) const {
    prefetcher.tick();
    if (in_halves()) {
      qk_part<Keys, Vectors, false, 0, kLanes / 2>(first_key, first_row);
      prefetcher.tick();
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
  Int16Probs* probs_;
  Word* queries_;     ///< [max_rows / kLanes, depth, kLanes]
  Word* query_rows_;  ///< [kLanes, depth]
  QueryScales* scales_;
  Int16KeyTile key_tile_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
