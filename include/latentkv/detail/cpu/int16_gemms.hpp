// The QK and PV GEMMs in int16, for `fast` precision. One instruction multiplies twice as many
// int16 as f32 values. mainloop.hpp describes the interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "latentkv/detail/cpu/int16_base.hpp"
#include "latentkv/detail/cpu/int16_pv.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class Widths>
class Int16Gemms : public Int16GemmsBase<Widths, VnniLayout> {
 public:
  using Base = Int16GemmsBase<Widths, VnniLayout>;
  using Word = std::int32_t;
  using Scope = NoScope;
  static constexpr std::string_view kName = LATENTKV_STRING(LATENTKV_ISA) "-int16";

  Int16Gemms(const AttentionShape& shape, int max_rows, Arena& arena)
      : Base(shape, max_rows, arena) {}

  /// Packs each micro-tile of keys, and multiplies it by up to kVecPairLanes rows at a time while
  /// it is in L1.
  void qk(const KeyTileArgs& step) const {
    Base::start_key_tile(step);
    const KeyRange keys = bounding_range(step.mask.any(), kMicroTileKeys);
    const NextRows next = prefetch_in_qk(step);
    for (int key = keys.begin; key < keys.end; key += kMicroTileKeys) {
      Base::pack_micro_tile(step, key);
      const KeyBits micro_tile = keys_between(key, key + kMicroTileKeys);
      for (int row = 0; row < step.tile.rows; row += kVecPairLanes) {
        if ((step.mask.any(row, kVecPairLanes) & micro_tile) == 0) continue;
        if (step.tile.rows - row <= kLanes) {
          qk_tile<kMicroTileKeys, 1>(key, row, step.prefetcher, next);
          continue;
        }
        for (int first = key; first < key + kMicroTileKeys; first += kMr) {
          qk_tile<kMr, 2>(first, row, step.prefetcher, next);
        }
      }
    }
  }

  void pv(const KeyTileArgs& step, const SoftmaxState& state) const {
    const CompactedProbs probs = probs_->prepare_pv(key_tile_, step);
    int16_pv({probs.words, probs.scales, key_tile_.values, widths_.value}, probs.count, probs.rows,
             step, state);
  }

 private:
  using Base::depth, Base::split_acc;
  using Base::key_tile_, Base::logits_, Base::probs_, Base::queries_, Base::scales_, Base::widths_;

  /// The rows that QK prefetches, and the bytes that a vector pair takes in each of their parts.
  struct NextRows {
    const KeyPointers* keys = nullptr;  ///< Null if the Prefetcher does it.
    std::ptrdiff_t key_step = 0;
    std::ptrdiff_t rope_step = 0;
  };

  /// With one vector of rows, AVX-512 needs half of the memory's bandwidth, and the Prefetcher's
  /// bursts stall it. So QK takes over, with a few lines for each vector pair.
  NextRows prefetch_in_qk(const KeyTileArgs& step) const {
    const RowLayout& layout = step.cache.layout;
    const bool is_one_vector = kLanes == 16 && step.tile.rows <= kLanes;
    const bool has_other_parts = layout.value_bytes() > 0 || layout.scale_bytes() > 0;
    if (!is_one_vector || !split_acc() || has_other_parts) return {};
    const NextRows next{step.next.keys.data(), layout.key_bytes() / widths_.key,
                        layout.rope_bytes() / std::max(widths_.rope, 1)};
    const bool is_whole = (step.mask.any() & step.next.present) == keys_between(0, kTileKeys);
    if (!is_whole || next.key_step > std::ptrdiff_t{kCacheLineBytes}) return {};
    step.prefetcher.cancel();
    return next;
  }

  template <int Keys, int Vectors>
  [[gnu::noinline]] void qk_tile(int first_key, int first_row, Prefetcher& prefetcher,
                                 const NextRows& next) const {
    prefetcher.advance();
    if (split_acc()) {
      qk_part<Keys, Vectors, false, 0, kLanes / 2>(first_key, first_row, next);
      prefetcher.advance();
      qk_part<Keys, Vectors, false, kLanes / 2, kLanes>(first_key, first_row, next);
    } else {
      qk_part<Keys, Vectors, false, 0, kLanes>(first_key, first_row, next);
    }
    if (widths_.rope > 0) qk_part<Keys, Vectors, true, 0, kLanes>(first_key, first_row, next);
  }

  /// Accumulates words [FirstWord, EndWord) of each vector pair of one part. The first call sets
  /// the logits, and the others add to them.
  template <int Keys, int Vectors, bool IsRope, int FirstWord, int EndWord>
  LATENTKV_INLINE void qk_part(std::ptrdiff_t first_key, std::ptrdiff_t first_row,
                               const NextRows next) const {
    constexpr bool kAccumulates = IsRope || FirstWord > 0;
    constexpr std::ptrdiff_t kQueryVecPairStride = std::ptrdiff_t{kLanes} * kLanes;
    const std::ptrdiff_t first_vec_pair = IsRope ? widths_.key : 0;
    const Word* query = queries_ + first_row * depth() + first_vec_pair * kQueryVecPairStride;
    const Word* keys = key_tile_.key_words(first_key, first_vec_pair);
    RegisterTile<Word, Keys, Vectors> tile;
    for (int vec_pair = 0; vec_pair < (IsRope ? widths_.rope : widths_.key); ++vec_pair) {
      if (kLanes == 16 && Vectors == 1 && next.keys != nullptr) {
        // Each half of the words prefetches half of the keys.
        LATENTKV_UNROLL
        for (int key = Keys * FirstWord / kLanes; key < Keys * EndWord / kLanes; ++key) {
          const KeyPointers& row = next.keys[first_key + key];
          prefetch_line(IsRope ? row.rope + vec_pair * next.rope_step
                               : row.key + vec_pair * next.key_step);
        }
      }
      LATENTKV_UNROLL
      for (std::ptrdiff_t word = FirstWord; word < EndWord; ++word) {
        tile.add(keys + word, kLanes, query + word * kLanes, depth() * kLanes);
      }
      keys += VnniLayout::kKeyVecPairStride;
      query += kQueryVecPairStride;
    }

    const float* const key_scales =
        (IsRope ? key_tile_.scales->rope : key_tile_.scales->key) + first_key;
    const float* const query_scales = (IsRope ? scales_->query_rope : scales_->query) + first_row;
    float* const logits = logits_ + first_key * kLogitsStride + first_row;
    LATENTKV_UNROLL
    for (std::ptrdiff_t key = 0; key < Keys; ++key) {
      LATENTKV_UNROLL
      for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
        float* const logit = logits + key * kLogitsStride + vector * kLanes;
        const F32 scale = splat(key_scales[key]) * load(query_scales + vector * kLanes);
        const F32 dot = to_f32(tile.acc[key][vector]);
        store(logit, kAccumulates ? multiply_add(dot, scale, load(logit)) : dot * scale);
      }
    }
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
