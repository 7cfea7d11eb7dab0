// Attention of one tile of query rows: the one algorithm behind every shape, format, mask,
// precision and instruction set.
//
// It runs over a class of *products*, which is a view of a worker's scratch and provides:
//
//   Word, kKeysPerWord, kKeysPerBlock, kChunkStride
//   load_queries(shape, args, tile)
//   load_key_group(cache, block, first_key)   decodes kGroupKeys keys, once for all rows
//   score(first_key, first_row, rows)         that group times up to kChunk rows, into logits()
//   logits()                                  [keys, kRowsStride]
//   prepare_weights(first_row, keys)          from a vector of rows' probabilities in logits()
//   weights(), weight_steps()                 [keys / kKeysPerWord, kRowsStride], [rows]
//   values()                                  [chunks, keys / kKeysPerWord, kChunk]
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <type_traits>

#include "latentkv/detail/cpu/kernel_traits.hpp"
#include "latentkv/detail/cpu/key_block.hpp"
#include "latentkv/detail/cpu/softmax.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The second product of a block, for some rows.
template <class Word>
struct WeightedValues {
  const Word* weights;  ///< [depth, kRowsStride], at the first row.
  const float* steps;   ///< For int16 words, what one unit of each row's weights is worth.
  const Word* values;   ///< [chunks, depth, kChunk]
  std::ptrdiff_t chunk_stride;
  int chunks;
  int depth;  ///< At least 1.
};

/// sums[row] += weights[:, row] * values. The weights are broadcast and the columns lie across the
/// lanes, so any number of rows wastes nothing.
template <int Rows, class Word>
[[gnu::noinline]] void add_weighted_values(const WeightedValues<Word> product, float* sums,
                                           std::ptrdiff_t sums_stride, Prefetcher& prefetcher) {
  for (std::ptrdiff_t chunk = 0; chunk < product.chunks; ++chunk, sums += kChunk) {
    prefetcher.step();
    const Word* const values = product.values + chunk * product.chunk_stride;
    RegisterTile<Word, Rows, 2> tile;
    std::ptrdiff_t word = 0;
    do {
      tile.add(product.weights + word * kRowsStride, 1, values + word * kChunk, kLanes);
    } while (++word < product.depth);
    LATENTKV_UNROLL
    for (std::ptrdiff_t row = 0; row < Rows; ++row) {
      LATENTKV_UNROLL
      for (std::ptrdiff_t vector = 0; vector < 2; ++vector) {
        float* const sum = sums + row * sums_stride + vector * kLanes;
        if constexpr (std::is_same_v<Word, float>) {
          store(sum, load(sum) + tile.sums[row][vector]);
        } else {
          store(sum,
                multiply_add(to_f32(tile.sums[row][vector]), splat(product.steps[row]), load(sum)));
        }
      }
    }
  }
}

template <class Products>
class TileAlgorithm {
 public:
  TileAlgorithm(const Products& products, int value_chunks, MaskKind mask,
                const AttentionCall& call, const Tile& tile, const TileState& state)
      : products_(products),
        value_chunks_(value_chunks),
        mask_(mask),
        call_(call),
        tile_(tile),
        state_(state) {}

  void attend(KeyRange keys) const {
    clear_state(state_, tile_.rows);
    const int prefetch_steps = ceil_div(tile_.rows, kTileScalars) * value_chunks_;
    std::array<KeyBlock, 2> blocks;
    KeyBlock* block = &blocks[0];
    KeyBlock* next = &blocks[1];
    block->locate(call_, mask_, tile_, keys.begin / kKeys * kKeys, kKeys, keys);
    for (; block->start < keys.end; std::swap(block, next)) {
      next->locate(call_, mask_, tile_, block->start + kKeys, kKeys, keys);
      const Visibility visibility(mask_, call_.args, tile_, *block);
      if (visibility.any() == 0) continue;
      Prefetcher prefetcher(*next, call_.cache.layout, prefetch_steps);
      compute_logits(*block, visibility);
      compute_weights(visibility);
      add_values(visibility, prefetcher);
    }
  }

 private:
  using Word = typename Products::Word;
  static constexpr int kKeys = Products::kKeysPerBlock;

  void compute_logits(const KeyBlock& block, const Visibility& visibility) const {
    const KeyRange keys = span_of(visibility.any(), kGroupKeys);
    for (int key = keys.begin; key < keys.end; key += kGroupKeys) {
      products_.load_key_group(call_.cache, block, key);
      const KeyBits group = keys_between(key, key + kGroupKeys);
      for (int row = 0; row < tile_.rows; row += kChunk) {
        if ((visibility.any(row, kChunk) & group) != 0) products_.score(key, row, tile_.rows - row);
      }
    }
  }

  void compute_weights(const Visibility& visibility) const {
    const KeyRange keys = span_of(visibility.any(), 2);
    for (int row = 0; row < tile_.rows; row += kLanes) {
      visibility.hide(products_.logits(), row, keys);
      update_softmax(products_.logits(), keys, state_, row, tile_.rows - row, value_chunks_);
      products_.prepare_weights(row, keys);
    }
  }

  void add_values(const Visibility& visibility, Prefetcher& prefetcher) const {
    for (int row = 0, rows = 0; row < tile_.rows; row += rows) {
      rows = next_group(tile_.rows - row, kTileScalars);
      const KeyBits seen = visibility.any(row, rows);
      if (seen == 0) continue;
      const KeyRange keys = span_of(seen, Products::kKeysPerWord);
      const std::ptrdiff_t first_word = keys.begin / Products::kKeysPerWord;
      const float* const steps = products_.weight_steps();
      const WeightedValues<Word> product{
          .weights = products_.weights() + first_word * kRowsStride + row,
          .steps = steps == nullptr ? nullptr : steps + row,
          .values = products_.values() + first_word * kChunk,
          .chunk_stride = Products::kChunkStride,
          .chunks = value_chunks_,
          .depth = (keys.end - keys.begin) / Products::kKeysPerWord};
      with_count<kTileScalars>(rows, [&](auto count) {
        add_weighted_values<decltype(count)::kValue>(product, state_.sums + row * state_.stride,
                                                     state_.stride, prefetcher);
      });
    }
  }

  const Products& products_;
  int value_chunks_;
  MaskKind mask_;
  const AttentionCall& call_;
  const Tile& tile_;
  const TileState& state_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
