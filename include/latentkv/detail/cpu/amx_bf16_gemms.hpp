// The QK and PV GEMMs on AMX, for caches whose values are exact in bf16. mainloop.hpp describes the
// interface.
//
// Keys and values are multiplied as they are stored. A query is the exact sum of up to three bf16
// parts, and a probability the sum of two, to 17 bits. The parts' products share an accumulator, so
// QK stores whole dot products, and PV adds to the softmax state without an epilogue.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "latentkv/detail/cpu/amx_bf16_keys.hpp"
#include "latentkv/detail/cpu/amx_bf16_probs.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class Widths>
class AmxBf16Gemms {
 public:
  using Word = std::int32_t;
  using Scope = AmxScope;
  static constexpr std::string_view kName = "amx-bf16";
  static constexpr bool kApproximate = true;
  static constexpr bool kComputesInF32 = false;
  static constexpr bool kQuantises = false;
  static constexpr int kElementBytes = sizeof(float);

  AmxBf16Gemms(const AttentionShape& shape, int max_rows, Arena& arena)
      : widths_(shape),
        copy_stride_(AmxBf16Keys::copy_stride(shape)),
        logits_(arena.take<float>(kKeys * kLogitsStride)),
        query_format_(arena.take<QueryFormat>(1)),
        key_tile_(arena.take<AmxBf16Keys>(1)),
        probs_(arena.take<AmxBf16Probs>(1)),
        queries_(arena.take<Word>(max_rows * query_words(kMaxQueryParts))),
        query_rows_(arena.take<Word>(kLanes * query_words(kMaxQueryParts))),
        prob_tiles_(arena.take<Word>(max_rows / kAmxRows * AmxBf16Probs::kBlockWords)),
        value_tiles_(arena.take<Word>(widths_.value * kValueWords)),
        copies_(arena.take<std::byte>(kKeys * copy_stride_)) {}

  // A block of rows takes the same time however few it holds. These limits are measured.
  static int few_rows_threshold(const AttentionShape& shape, bool /*in_place*/) {
    return shape.values_alias_keys() ? 4 : 12;
  }
  static bool is_too_small(const AttentionShape& shape, const QTile& tile) {
    return tile.keys.end - tile.keys.begin < (shape.values_alias_keys() ? 32 : 48);
  }

  static int keys_per_tile() { return kKeys; }
  float* logits() const { return logits_; }

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const QTile& tile) const {
    const CacheView& cache = call.cache;
    const bool is_scaled = has_cache_scale(cache.layout.format());
    const float value_scale = shape.values_alias_keys() ? cache.fp8_scale : cache.fp8_value_scale;
    probs_->reset(is_scaled ? value_scale : 1);
    const float scale = softmax_scale_log2(shape) * (is_scaled ? cache.fp8_scale : 1);
    const int parts = std::max(parts_of(call.args.query.dtype),
                               widths_.rope > 0 ? parts_of(call.args.query_rope.dtype) : 1);
    *query_format_ = {parts, scale};
    // Beyond these scales, a dot product that leaves f32's range could give a logit that matters.
    const bool is_scale_in_range = std::abs(scale) > 0x1p-60F && std::abs(scale) < 0x1p20F;
    const std::ptrdiff_t words = query_words(parts);
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int row = first_row; row < first_row + kLanes; ++row) {
        const RowViews query = RowViews::of_query(shape, call.args, tile, row);
        QueryWriter writer{query_rows_ + (row - first_row) * words, parts};
        for (const RowView* part : {&query.key, &query.rope}) {
          dequantise_row(*part, writer);
        }
        probs_->add_query(row, is_scale_in_range && writer.out_of_range == 0);
      }
      transpose_to_lanes(query_rows_, words, words, queries_ + first_row * words);
    }
  }

  void set_skip_budget(float share, int rows) const { probs_->set_skip_budget(share, rows); }

  [[gnu::noinline]] void qk(const KeyTileArgs& step) const {
    key_tile_->locate(step, copies_, copy_stride_);
    probs_->start_key_tile(step.mask.any());
    for (int row = 0; row < step.tile.rows + kAmxRows; row += kAmxRows) {
      if (row < step.tile.rows) qk_rows(step, row);
      // One block behind, so as not to wait for the tile unit.
      if (row > 0) scale_logits(step, row - kAmxRows);
    }
  }

  void prepare_probs(int first_row, KeyRange keys, const SoftmaxUpdate& update,
                     const RowErrors& errors) const {
    probs_->prepare(logits_ + first_row, first_row, keys, update, *key_tile_, errors,
                    prob_tiles(first_row));
  }

  [[gnu::noinline]] void pv(const KeyTileArgs& step, const SoftmaxState& state) const {
    const std::uint32_t blocks = probs_->pv_blocks();
    // The first block packs the values. If no other reads them, a short ring keeps them in L1.
    constexpr int kRingSize = 4;
    const std::ptrdiff_t ring_mask = std::has_single_bit(blocks) ? kRingSize - 1 : -1;
    for (std::uint32_t rest = blocks; rest != 0; rest &= rest - 1) {
      pv_block(step, state, std::countr_zero(rest) * kAmxRows, rest == blocks, ring_mask);
    }
  }

  bool should_fall_back(const SoftmaxState& state, int rows) const {
    int failing = 0;
    for (int row = 0; row < rows; ++row) {
      failing += AmxBf16Probs::is_query_in_range(state, row) ? 0 : 1;
    }
    return failing * 8 > rows;
  }

  static bool is_accurate(const AttentionShape& shape, const SoftmaxState& state, int row) {
    return AmxBf16Probs::is_accurate(shape, state, row);
  }

 private:
  static constexpr int kKeys = AmxBf16Keys::kKeys;
  static constexpr int kBlocks = AmxBf16Keys::kBlocks;
  static constexpr int kStepKeys = AmxBf16Keys::kStepKeys;
  /// The words of one vector pair of a key tile's values.
  static constexpr std::ptrdiff_t kValueWords = 2 * kAmxWords * AmxBf16Keys::kSteps;

  static constexpr int kMaxQueryParts = 3;

  // QK's tile registers: an accumulator for each block of keys, the query's parts, and the keys.
  static constexpr int kFirstQuery = 4;
  static constexpr int kLastKey = 7;
  // PV's tile registers: two accumulators, the values of each step, and its two probability parts.
  static constexpr int kFirstValue = 2;
  static constexpr int kFirstProb = 4;

  struct QueryFormat {
    int parts;
    float logit_scale;
  };

  /// Each part holds eight bits of the significand.
  static constexpr int parts_of(DType type) {
    if (type == DType::bf16) return 1;
    return type == DType::f16 ? 2 : kMaxQueryParts;
  }

  /// Writes each vector pair of a query as kLanes words for each of its parts.
  struct QueryWriter {
    Word* next;
    int parts;
    /// The lanes that held an element whose last part could be subnormal, or beside which a
    /// subnormal key element would matter. AMX reads both as zero.
    unsigned out_of_range = 0;

    LATENTKV_INLINE void check_range(F32 values) {
      const F32 size = maximum(values, -values);
      const unsigned is_tiny = _mm512_cmp_ps_mask(size, splat(0x1p-100F), _CMP_LT_OQ) &
                               _mm512_cmp_ps_mask(size, splat(0.0F), _CMP_NEQ_OQ);
      out_of_range |= is_tiny | _mm512_cmp_ps_mask(size, splat(0x1p80F), _CMP_NLT_UQ);
    }

    LATENTKV_INLINE void write(VecPair rest) {
      check_range(rest.low);
      check_range(rest.high);
      for (int part = 0; part < parts; ++part, next += kLanes) {
        store(next, truncate_to_bf16(rest));
        rest = {rest.low - clear_low16(rest.low), rest.high - clear_low16(rest.high)};
      }
    }
  };

  std::ptrdiff_t query_words(int parts) const {
    return std::ptrdiff_t{widths_.key + widths_.rope} * parts * kLanes;
  }
  Word* prob_tiles(int first_row) const {
    return prob_tiles_ + first_row / kAmxRows * AmxBf16Probs::kBlockWords;
  }

  template <int Block, int Parts>
  LATENTKV_INLINE static void multiply_keys(const Bf16Rows& keys, std::ptrdiff_t offset) {
    constexpr int kKey = Parts < kMaxQueryParts ? kLastKey - Block % 2 : kLastKey;
    Amx::load<kKey>(keys.data + offset, keys.stride);
    Amx::multiply_add_bf16<Block, kKey, kFirstQuery>();
    if constexpr (Parts > 1) Amx::multiply_add_bf16<Block, kKey, kFirstQuery + 1>();
    if constexpr (Parts > 2) Amx::multiply_add_bf16<Block, kKey, kFirstQuery + 2>();
  }

  /// Adds the products of `vec_pairs` of the keys' and the queries' columns to the accumulators.
  template <int Blocks, int Parts>
  LATENTKV_INLINE static void qk_columns(const Word* queries, const Bf16Rows* keys, int vec_pairs,
                                         Prefetcher& prefetcher) {
    for (std::ptrdiff_t step = 0; step < vec_pairs; ++step, queries += Parts * kAmxWords) {
      const std::ptrdiff_t offset = step * kAmxRowBytes;
      Amx::load<kFirstQuery>(queries);
      if constexpr (Parts > 1) Amx::load<kFirstQuery + 1>(queries + kAmxWords);
      if constexpr (Parts > 2) Amx::load<kFirstQuery + 2>(queries + 2 * kAmxWords);
      multiply_keys<0, Parts>(keys[0], offset);
      if constexpr (Blocks > 1) multiply_keys<1, Parts>(keys[1], offset);
      if constexpr (Blocks > 2) multiply_keys<2, Parts>(keys[2], offset);
      if constexpr (Blocks > 3) multiply_keys<3, Parts>(keys[3], offset);
      prefetcher.advance();
    }
  }

  /// Writes the dot products of kAmxRows rows with the blocks of keys that they see.
  void qk_rows(const KeyTileArgs& step, int first_row) const {
    const KeyBits visible = step.mask.any(first_row, kAmxRows);
    if (visible == 0) return;
    const KeyRange keys = bounding_range(visible, kAmxRows);
    dispatch_count<kBlocks>((keys.end - keys.begin) / kAmxRows, [&](auto blocks) {
      dispatch_count<kMaxQueryParts>(query_format_->parts, [&](auto parts) {
        qk_block<decltype(blocks)::kValue, decltype(parts)::kValue>(
            first_row, keys.begin / kAmxRows, step.prefetcher);
      });
    });
  }

  template <int Blocks, int Parts>
  void qk_block(int first_row, int first_block, Prefetcher& prefetcher) const {
    Amx::zero<0>();
    if constexpr (Blocks > 1) Amx::zero<1>();
    if constexpr (Blocks > 2) Amx::zero<2>();
    if constexpr (Blocks > 3) Amx::zero<3>();
    const Word* const queries = queries_ + first_row * query_words(Parts);
    qk_columns<Blocks, Parts>(queries, key_tile_->key_blocks() + first_block, widths_.key,
                              prefetcher);
    qk_columns<Blocks, Parts>(queries + Parts * kAmxWords * widths_.key,
                              key_tile_->rope_blocks() + first_block, widths_.rope, prefetcher);
    constexpr std::ptrdiff_t kBlockStride = kAmxRows * kLogitsStride;
    constexpr std::ptrdiff_t kKeyBytes = kLogitsStride * sizeof(float);
    float* const logits = logits_ + first_block * kBlockStride + first_row;
    Amx::store<0>(logits, kKeyBytes);
    if constexpr (Blocks > 1) Amx::store<1>(logits + kBlockStride, kKeyBytes);
    if constexpr (Blocks > 2) Amx::store<2>(logits + 2 * kBlockStride, kKeyBytes);
    if constexpr (Blocks > 3) Amx::store<3>(logits + 3 * kBlockStride, kKeyBytes);
  }

  void scale_logits(const KeyTileArgs& step, int first_row) const {
    const KeyBits visible = step.mask.any(first_row, kAmxRows);
    if (visible == 0) return;
    const KeyRange keys = bounding_range(visible, 2);
    const F32 scale = splat(query_format_->logit_scale);
    LATENTKV_UNROLL_4
    for (int key = keys.begin; key < keys.end; ++key) {
      float* const logits = logits_ + key * kLogitsStride + first_row;
      store(logits, load(logits) * scale);
    }
  }

  template <int Step>
  LATENTKV_INLINE static void load_probs(const Word* tiles) {
    Amx::load<kFirstProb + 2 * Step>(tiles + 2 * kAmxWords * Step);
    Amx::load<kFirstProb + 2 * Step + 1>(tiles + 2 * kAmxWords * Step + kAmxWords);
  }

  template <int Acc, int Step>
  LATENTKV_INLINE static void multiply_values(const Word* values) {
    Amx::load_nontemporal<kFirstValue + Step>(values +
                                              (Acc * AmxBf16Keys::kSteps + Step) * kAmxWords);
    Amx::multiply_add_bf16<Acc, kFirstProb + 2 * Step, kFirstValue + Step>();
    Amx::multiply_add_bf16<Acc, kFirstProb + 2 * Step + 1, kFirstValue + Step>();
  }

  /// Adds to the accumulators of kAmxRows rows, a vector pair of columns at a time. The
  /// probabilities stay in the tile registers.
  void pv_block(const KeyTileArgs& step, const SoftmaxState& state, int first_row,
                bool packs_values, std::ptrdiff_t ring_mask) const {
    const KeyRange tile_keys = bounding_range(step.mask.any(), kStepKeys);
    const KeyRange keys = bounding_range(step.mask.any(first_row, kAmxRows), kStepKeys);
    const bool has_first_step = keys.begin == 0;
    const bool has_second_step = keys.end == kKeys;
    const auto values_at = [&](std::ptrdiff_t vec_pair) {
      return value_tiles_ + (vec_pair & ring_mask) * kValueWords;
    };
    if (packs_values) key_tile_->pack_values(0, tile_keys, values_at(0));
    if (has_first_step) load_probs<0>(prob_tiles(first_row));
    if (has_second_step) load_probs<1>(prob_tiles(first_row));

    const std::ptrdiff_t row_bytes = state.stride * std::ptrdiff_t{sizeof(float)};
    float* acc = state.acc + first_row * state.stride;
    for (std::ptrdiff_t vec_pair = 0; vec_pair < widths_.value; ++vec_pair, acc += kVecPairLanes) {
      const Word* const values = values_at(vec_pair);
      Amx::load<0>(acc, row_bytes);
      if (has_first_step) multiply_values<0, 0>(values);
      if (has_second_step) multiply_values<0, 1>(values);
      Amx::load<1>(acc + kLanes, row_bytes);
      if (has_first_step) multiply_values<1, 0>(values);
      if (has_second_step) multiply_values<1, 1>(values);
      // The vector units pack the next columns while the tile unit multiplies these.
      if (packs_values && vec_pair + 1 < widths_.value) {
        key_tile_->pack_values(vec_pair + 1, tile_keys, values_at(vec_pair + 1));
      }
      step.prefetcher.advance();
      Amx::store<0>(acc, row_bytes);
      Amx::store<1>(acc + kLanes, row_bytes);
    }
  }

  Widths widths_;
  std::ptrdiff_t copy_stride_;
  float* logits_;
  QueryFormat* query_format_;
  AmxBf16Keys* key_tile_;
  AmxBf16Probs* probs_;
  Word* queries_;      ///< [max_rows / kAmxRows, vector pairs, parts, kAmxWords]
  Word* query_rows_;   ///< [kLanes, query_words]
  Word* prob_tiles_;   ///< [max_rows / kAmxRows, kBlockWords]
  Word* value_tiles_;  ///< [vector pairs, kValueWords]
  std::byte* copies_;  ///< [kKeys, copy_stride]
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
