// The FlashAttention mainloop over one tile of query rows: QK, online softmax and PV for each key
// tile. Every shape, cache format, mask, precision and instruction set runs this loop.
//
// The `Gemms` parameter is a view of a worker's scratch memory, and provides:
//
//   Word, kKeysPerWord, kKeysPerTile, kChunkStride, kEstimatesError
//   load_queries(shape, call, tile)
//   load_key_group(cache, key_tile, first)    loads kGroupKeys keys and values, once for all rows
//   qk(first_key, first_row, rows)            that group times up to kChunk rows, into logits()
//   logits()                                  [keys, kRowsStride]; the softmax overwrites it
//   probs(), prob_scales()                    [keys / kKeysPerWord, kRowsStride], [rows]
//   values()                                  [chunks, keys / kKeysPerWord, kChunk]
//
// The int16 GEMMs set kEstimatesError, and also provide:
//
//   prepare_probs(first_row, keys, ...)       makes probs() from logits(), for kLanes rows
//   flag_noisy_keys(tile_mask, rows, errors)  completes the key tile's error estimate
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <type_traits>

#include "latentkv/detail/cpu/kernel_traits.hpp"
#include "latentkv/detail/cpu/key_tile.hpp"
#include "latentkv/detail/cpu/softmax.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The operands of PV, for one key tile and some rows.
template <class Word>
struct PvOperands {
  const Word* probs;         ///< [depth, kRowsStride], at the first row.
  const float* prob_scales;  ///< [rows]: the scales of int16 probabilities. Null for f32.
  const Word* values;        ///< [chunks, depth, kChunk]
  std::ptrdiff_t chunk_stride;
  int chunks;
  int depth;  ///< At least 1.
};

/// acc[row] += probs[:, row] * values. The probabilities are broadcast and the value columns lie
/// across the lanes, so no lane is idle whatever the number of rows.
template <int Rows, class Word>
[[gnu::noinline]] void pv_tile(const PvOperands<Word> operands, float* acc,
                               std::ptrdiff_t acc_stride, Prefetcher& prefetcher) {
  for (std::ptrdiff_t chunk = 0; chunk < operands.chunks; ++chunk, acc += kChunk) {
    prefetcher.tick();
    const Word* const values = operands.values + chunk * operands.chunk_stride;
    RegisterTile<Word, Rows, 2> tile;
    std::ptrdiff_t word = 0;
    do {
      tile.add(operands.probs + word * kRowsStride, 1, values + word * kChunk, kLanes);
    } while (++word < operands.depth);
    LATENTKV_UNROLL
    for (std::ptrdiff_t row = 0; row < Rows; ++row) {
      LATENTKV_UNROLL
      for (std::ptrdiff_t vector = 0; vector < 2; ++vector) {
        float* const target = acc + row * acc_stride + vector * kLanes;
        if constexpr (std::is_same_v<Word, float>) {
          store(target, load(target) + tile.acc[row][vector]);
        } else {
          store(target, multiply_add(to_f32(tile.acc[row][vector]),
                                     splat(operands.prob_scales[row]), load(target)));
        }
      }
    }
  }
}

template <class Gemms>
class Mainloop {
 public:
  Mainloop(const Gemms& gemms, int value_chunks, MaskKind mask, const AttentionCall& call,
           const Tile& tile, const SoftmaxState& state)
      : gemms_(gemms),
        value_chunks_(value_chunks),
        mask_(mask),
        call_(call),
        tile_(tile),
        state_(state) {}

  [[gnu::noinline]] void attend(KeyRange keys) const {
    clear_state(state_, tile_.rows);
    const int prefetch_ticks = ceil_div(tile_.rows, kTileScalars) * value_chunks_;
    std::array<KeyTile, 2> key_tiles;
    KeyTile* key_tile = &key_tiles[0];
    KeyTile* next = &key_tiles[1];
    key_tile->locate(call_, mask_, tile_, keys.begin / kKeys * kKeys, kKeys, keys);
    for (; key_tile->start < keys.end; std::swap(key_tile, next)) {
      next->locate(call_, mask_, tile_, key_tile->start + kKeys, kKeys, keys);
      const KeyTileMask tile_mask(mask_, call_.args, tile_, *key_tile);
      if (tile_mask.any() == 0) continue;
      Prefetcher prefetcher(*next, call_.cache.layout, prefetch_ticks);
      compute_qk(*key_tile, tile_mask);
      compute_softmax(tile_mask);
      compute_pv(tile_mask, prefetcher);
    }
  }

 private:
  using Word = typename Gemms::Word;
  static constexpr int kKeys = Gemms::kKeysPerTile;

  void compute_qk(const KeyTile& key_tile, const KeyTileMask& tile_mask) const {
    const KeyRange keys = bounding_range(tile_mask.any(), kGroupKeys);
    for (int key = keys.begin; key < keys.end; key += kGroupKeys) {
      gemms_.load_key_group(call_.cache, key_tile, key);
      const KeyBits group = keys_between(key, key + kGroupKeys);
      for (int row = 0; row < tile_.rows; row += kChunk) {
        if ((tile_mask.any(row, kChunk) & group) != 0) gemms_.qk(key, row, tile_.rows - row);
      }
    }
  }

  void compute_softmax(const KeyTileMask& tile_mask) const {
    const KeyRange keys = bounding_range(tile_mask.any(), 2);
    for (int row = 0; row < tile_.rows; row += kLanes) {
      tile_mask.apply(gemms_.logits(), row, keys);
      [[maybe_unused]] const F32 rescale =
          update_softmax(gemms_.logits(), keys, state_, row, tile_.rows - row, value_chunks_);
      if constexpr (Gemms::kEstimatesError) gemms_.prepare_probs(row, keys, rescale, state_.errors);
    }
    if constexpr (Gemms::kEstimatesError) {
      gemms_.flag_noisy_keys(tile_mask, tile_.rows, state_.errors);
    }
  }

  void compute_pv(const KeyTileMask& tile_mask, Prefetcher& prefetcher) const {
    for (int row = 0, rows = 0; row < tile_.rows; row += rows) {
      rows = next_tile_size(tile_.rows - row, kTileScalars);
      const KeyBits visible = tile_mask.any(row, rows);
      if (visible == 0) continue;
      const KeyRange keys = bounding_range(visible, Gemms::kKeysPerWord);
      const std::ptrdiff_t first_word = keys.begin / Gemms::kKeysPerWord;
      const float* const prob_scales = gemms_.prob_scales();
      const PvOperands<Word> operands{
          .probs = gemms_.probs() + first_word * kRowsStride + row,
          .prob_scales = prob_scales == nullptr ? nullptr : prob_scales + row,
          .values = gemms_.values() + first_word * kChunk,
          .chunk_stride = Gemms::kChunkStride,
          .chunks = value_chunks_,
          .depth = (keys.end - keys.begin) / Gemms::kKeysPerWord};
      with_count<kTileScalars>(rows, [&](auto count) {
        pv_tile<decltype(count)::kValue>(operands, state_.acc + row * state_.stride, state_.stride,
                                         prefetcher);
      });
    }
  }

  const Gemms& gemms_;
  int value_chunks_;
  MaskKind mask_;
  const AttentionCall& call_;
  const Tile& tile_;
  const SoftmaxState& state_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
