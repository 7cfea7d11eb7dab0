// The QK and PV GEMMs in int16, for `fast` precision. One instruction multiplies twice as many
// int16 as f32 values. mainloop.hpp describes the interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "latentkv/detail/cpu/int16_base.hpp"
#include "latentkv/detail/cpu/int16_pv.hpp"
#include "latentkv/detail/cpu/int16_qk.hpp"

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

  void quantise_queries(const AttentionShape& shape, const AttentionCall& call, const QTile& tile,
                        int seed) const {
    Base::quantise_queries(shape, call, tile, seed);
    const int last_block = (tile.rows - 1) / kVecPairLanes * kVecPairLanes;
    if (tile.rows - last_block <= kLanes) zip_queries(queries_ + last_block * depth(), depth());
  }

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
        for (int first = key; first < key + kMicroTileKeys; first += kMr) {
          step.tile.rows - row <= kLanes ? qk_narrow(first, row, step.prefetcher, next)
                                         : qk_wide(first, row, step.prefetcher);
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

  LATENTKV_INLINE QkPart part_of(bool is_rope, std::ptrdiff_t first_key,
                                 std::ptrdiff_t first_row) const {
    const std::ptrdiff_t first_vec_pair = is_rope ? widths_.key : 0;
    return {key_tile_.key_words(first_key, first_vec_pair),
            queries_ + first_row * depth() + first_vec_pair * kQueryVecPairStride,
            is_rope ? widths_.rope : widths_.key,
            (is_rope ? key_tile_.scales->rope : key_tile_.scales->key).scale + first_key,
            (is_rope ? scales_->query_rope : scales_->query) + first_row,
            logits_ + first_key * kLogitsStride + first_row};
  }

  [[gnu::noinline]] void qk_wide(int first_key, int first_row, Prefetcher& prefetcher) const {
    prefetcher.advance();
    const QkPart key = part_of(/*is_rope=*/false, first_key, first_row);
    const std::ptrdiff_t stride = depth() * kLanes;
    if (split_acc()) {
      qk_wide_pass<QkEpilogue::first_quarter, 0, kHalfWords, 2>(key, stride);
      qk_wide_pass<QkEpilogue::next_quarter, 1, kHalfWords, 2>(key, stride);
      prefetcher.advance();
      qk_wide_pass<QkEpilogue::next_quarter, kHalfWords, kLanes, 2>(key, stride);
      qk_wide_pass<QkEpilogue::last_quarter, kHalfWords + 1, kLanes, 2>(key, stride);
    } else {
      qk_wide_pass<QkEpilogue::whole_key>(key, stride);
    }
    if (widths_.rope == 0) return;
    qk_wide_pass<QkEpilogue::rope>(part_of(/*is_rope=*/true, first_key, first_row), stride);
  }

  [[gnu::noinline]] void qk_narrow(int first_key, int first_row, Prefetcher& prefetcher,
                                   const NextRows& next) const {
    prefetcher.advance();
    const KeyPointers* const rows = next.keys == nullptr ? nullptr : next.keys + first_key;
    const QkPart key = part_of(/*is_rope=*/false, first_key, first_row);
    const QkPrefetch next_key{rows, &KeyPointers::key, next.key_step};
    if (split_acc()) {
      qk_narrow_pass<QkEpilogue::first_quarter, QkEpilogue::next_quarter, 0, kHalfWords>(key,
                                                                                         next_key);
      prefetcher.advance();
      qk_narrow_pass<QkEpilogue::next_quarter, QkEpilogue::last_quarter, kHalfWords, kLanes>(
          key, next_key);
    } else {
      qk_narrow_pass<QkEpilogue::whole_key>(key, next_key);
    }
    if (widths_.rope == 0) return;
    qk_narrow_pass<QkEpilogue::rope>(part_of(/*is_rope=*/true, first_key, first_row),
                                     {rows, &KeyPointers::rope, next.rope_step});
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
