// All that the int16 GEMMs do apart from multiplying: quantising the operands, and accounting for
// the error. mainloop.hpp describes the interface.
//
// Every scale belongs to one key or to one query row, so rows stay independent of each other. The
// key and rope parts have separate scales, since models give them very different magnitudes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/int16_loader.hpp"
#include "latentkv/detail/cpu/int16_probs.hpp"
#include "latentkv/detail/cpu/int16_queries.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

// Below these measured sizes, quantising costs more than int16 saves. Separate K and V need larger
// tiles: they are narrower, and each is quantised for one GEMM where a latent serves both.
inline constexpr int kMinInt16LatentKeys = 32;
inline constexpr int kMinInt16SeparateKeys = 200;
inline constexpr int kMinInt16SeparateRows = 3 * kLanes;

template <class Widths, class Layout>
class Int16GemmsBase {
 public:
  using Word = std::int32_t;
  static constexpr bool kApproximate = true;
  static constexpr bool kComputesInF32 = false;
  static constexpr bool kQuantises = true;
  static constexpr int kElementBytes = sizeof(std::int16_t);

  Int16GemmsBase(const AttentionShape& shape, int max_rows, Arena& arena)
      : widths_(shape),
        logits_(arena.take<float>(Layout::kKeys * kLogitsStride)),
        probs_(arena.take<Int16Probs<Layout>>(1)),
        queries_(arena.take<Word>(max_rows * depth())),
        query_rows_(arena.take<Word>(kLanes * depth())),
        scales_(arena.take<QueryScales>(1)),
        key_tile_{
            {arena.take<Word>(depth() / kLanes * Layout::kKeyVecPairStride),
             arena.take<Word>(widths_.value * Layout::kValueVecPairStride),
             arena.take<KeyScales>(1),
             arena.take<float>(std::max(Layout::kQuantBatchKeys, kQueryBatchRows) * buffer_width()),
             DitherTable(buffer_width(), arena)}} {}

  static int few_rows_threshold(const AttentionShape& shape, bool in_place) {
    if (!shape.values_alias_keys()) return in_place ? 2 * kLanes : kLanes;
    if (!in_place) return kLanes / 2;
    if (shape.key_dim() >= 512) return kLanes * 3 / 4;
    return kLanes == 16 ? 20 : kLanes;
  }

  static bool is_too_small(const AttentionShape& shape, const QTile& tile) {
    const int keys = tile.keys.end - tile.keys.begin;
    if (shape.values_alias_keys()) return keys < kMinInt16LatentKeys;
    return keys < kMinInt16SeparateKeys || tile.rows < kMinInt16SeparateRows;
  }

  static int keys_per_tile() { return Layout::kKeys; }
  float* logits() const { return logits_; }

  /// Different seeds give independent rounding errors, here and in the keys that are loaded next.
  void quantise_queries(const AttentionShape& shape, const AttentionCall& call, const QTile& tile,
                        int seed) const {
    key_tile_.dither.fill(static_cast<std::uint32_t>(seed));
    probs_->reset(shape);
    // The loader skips a part without columns.
    if (widths_.rope == 0) key_tile_.scales->rope = {};
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int row = 0; row < kLanes; row += kQueryBatchRows) {
        quantise_query_batch(shape, call.args, tile, first_row + row, query_rows_ + row * depth());
      }
      transpose_to_lanes(query_rows_, depth(), depth(), queries_ + first_row * depth());
    }
  }

  void set_skip_budget(float share, int rows) const { probs_->set_skip_budget(share, rows); }

  /// Comes before a key tile's first `pack_micro_tile`.
  void start_key_tile(const KeyTileArgs& step) const {
    key_tile_.scales->dither.fill(step.key_tile.start);
  }

  void pack_micro_tile(const KeyTileArgs& step, int first_key) const {
    load_int16_micro_tile(step.cache, step.key_tile, first_key, probs_->expects_pv(), key_tile_,
                          step.prefetcher);
    probs_->add_micro_tile(*key_tile_.scales, first_key);
  }

  void prepare_probs(int first_row, KeyRange keys, const SoftmaxUpdate& update,
                     const RowErrors& errors) const {
    probs_->quantise_rows(logits_, *key_tile_.scales, first_row, keys, update.rescale, errors);
  }

  void flag_noisy_keys(const KeyTileMask& tile_mask, int rows, const RowErrors& errors) const {
    probs_->flag_noisy_keys(*key_tile_.scales, tile_mask, rows, errors);
  }

  bool should_fall_back(const SoftmaxState& state, int rows) const {
    return probs_->should_fall_back(state, rows, widths_.value * kVecPairLanes);
  }

  bool should_requantise(const SoftmaxState& state, int rows) const {
    return probs_->should_requantise(state, rows, widths_.value * kVecPairLanes);
  }

  void flush_query_errors(const RowErrors& errors, int rows) const {
    probs_->flush_query_errors(errors, rows);
  }

  static bool is_accurate(const AttentionShape& shape, const SoftmaxState& state, int row) {
    return is_within_bound(shape, state, row);
  }

 protected:
  /// The int16 scales of each query row.
  struct QueryScales {
    float query[kMaxTileRows];
    float query_rope[kMaxTileRows];
  };

  /// Writes kQueryBatchRows rows of depth() words, and records their scales.
  void quantise_query_batch(const AttentionShape& shape, const AttentionArgs& args,
                            const QTile& tile, int first_row, Word* words) const {
    const float* const dither = key_tile_.dither.of_queries();
    QueryPart key{{}, split_acc(), dither, words, depth()};
    QueryPart rope{{}, false, dither + widths_.key * kVecPairLanes, words + key_depth(), depth()};
    for (int index = 0; index < kQueryBatchRows; ++index) {
      const RowViews views = RowViews::of_query(shape, args, tile, first_row + index);
      key.rows[index] = views.key;
      rope.rows[index] = views.rope;
    }
    PartScales key_scales;
    PartScales rope_scales;
    quantise_query_part(key, key_tile_.buffer, key_scales);
    quantise_query_part(rope, key_tile_.buffer, rope_scales);

    const float logit_scale = softmax_scale_log2(shape);
    for (int index = 0; index < kQueryBatchRows; ++index) {
      Layout::arrange_query(key.words + index * depth(), widths_.key);
      Layout::arrange_query(rope.words + index * depth(), widths_.rope);
      const int row = first_row + index;
      scales_->query[row] = logit_scale * key_scales.scale[index];
      scales_->query_rope[row] = logit_scale * rope_scales.scale[index];
      probs_->add_query(row, scales_->query[row], scales_->query_rope[row]);
    }
  }

  /// Words in the key part of a query or key. A vector pair makes kLanes words.
  std::ptrdiff_t key_depth() const {
    return std::ptrdiff_t{Layout::padded_vec_pairs(widths_.key)} * kLanes;
  }
  /// Words in a whole query or key.
  std::ptrdiff_t depth() const {
    return key_depth() + std::ptrdiff_t{Layout::padded_vec_pairs(widths_.rope)} * kLanes;
  }
  bool split_acc() const { return uses_split_accumulator(widths_.key); }
  std::ptrdiff_t buffer_width() const {
    return std::ptrdiff_t{std::max(widths_.key + widths_.rope, widths_.value)} * kVecPairLanes;
  }

  Widths widths_;
  float* logits_;
  Int16Probs<Layout>* probs_;
  Word* queries_;     ///< [max_rows / kLanes, depth, kLanes]
  Word* query_rows_;  ///< [kLanes, depth]
  QueryScales* scales_;
  Layout key_tile_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
