// The two products of attention in f32: `exact` precision. mainloop.hpp says what a class of
// products provides.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

#include "latentkv/detail/cpu/kernel_traits.hpp"
#include "latentkv/detail/cpu/tiled_kernel.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// A block's keys and values in f32, laid out [chunks, Keys, kChunk] so that every stride in the
/// inner loops is a constant. Where values alias keys, both products read the one copy.
template <class Widths, int Keys>
class F32Block {
 public:
  using Word = float;
  static constexpr int kKeysPerBlock = Keys;
  static constexpr int kKeysPerWord = 1;
  static constexpr std::ptrdiff_t kChunkStride = std::ptrdiff_t{Keys + 1} * kChunk;

  void load_key_group(const CacheView& cache, const KeyBlock& block, int first_key) const {
    for (std::ptrdiff_t key = first_key; key < first_key + kGroupKeys; ++key) {
      const EncodedParts parts = EncodedParts::of_key(cache, block.keys[key]);
      float* const chunks = keys_ + key * kChunk;
      decode_chunks(parts.key, chunks, kChunkStride);
      if (widths_.rope > 0)
        decode_chunks(parts.rope, chunks + widths_.key * kChunkStride, kChunkStride);
      if (values_ != keys_) decode_chunks(parts.value, values_ + key * kChunk, kChunkStride);
    }
  }

  float* logits() const { return logits_; }
  /// The probabilities serve as weights just as they are.
  void prepare_weights(int /*first_row*/, KeyRange /*keys*/) const {}
  const float* weights() const { return logits_; }
  const float* weight_steps() const { return nullptr; }
  const float* values() const { return values_; }

 protected:
  F32Block(const AttentionShape& shape, Arena& arena)
      : widths_(shape),
        logits_(arena.take<float>(Keys * kRowsStride)),
        keys_(arena.take<float>(chunks() * kChunkStride)),
        values_(shape.values_alias_keys() ? keys_
                                          : arena.take<float>(widths_.value * kChunkStride)) {}

  int chunks() const { return widths_.key + widths_.rope; }
  std::ptrdiff_t depth() const { return std::ptrdiff_t{chunks()} * kChunk; }
  const float* key_chunk(std::ptrdiff_t key, std::ptrdiff_t chunk) const {
    return keys_ + chunk * kChunkStride + key * kChunk;
  }

  /// Writes depth() values, scaled so that products are base-2 logits.
  void decode_query(const AttentionShape& shape, const AttentionArgs& args, const Tile& tile,
                    int row, float* query) const {
    const EncodedParts parts = EncodedParts::of_query(shape, args, tile, row);
    decode_chunks(parts.key, query, kChunk);
    decode_chunks(parts.rope, query + std::ptrdiff_t{widths_.key} * kChunk, kChunk);
    const F32 factor = splat(logit_factor(shape));
    for (std::ptrdiff_t column = 0; column < depth(); column += kLanes) {
      store(query + column, load(query + column) * factor);
    }
  }

 private:
  Widths widths_;
  float* logits_;
  float* keys_;
  float* values_;
};

/// Rows lie across the lanes and key values are broadcast, so there are no sums across lanes and a
/// row's result does not depend on its neighbours.
template <class Widths>
class F32Products : public F32Block<Widths, kBlockKeys> {
 public:
  static constexpr std::string_view kName = "f32";

  F32Products(const AttentionShape& shape, int max_rows, Arena& arena)
      : F32Block<Widths, kBlockKeys>(shape, arena),
        queries_(arena.take<float>(max_rows * this->depth())),
        decoded_(arena.take<float>(kLanes * this->depth())) {}

  void load_queries(const AttentionShape& shape, const AttentionArgs& args,
                    const Tile& tile) const {
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        this->decode_query(shape, args, tile, first_row + lane, decoded_ + lane * this->depth());
      }
      rows_to_lanes(decoded_, this->depth(), queries_ + first_row * this->depth());
    }
  }

  void score(int first_key, int first_row, int rows) const {
    if (rows <= kLanes) return score_tile<kGroupKeys, 1>(first_key, first_row);
    for (int key = first_key; key < first_key + kGroupKeys; key += kTileScalars) {
      score_tile<kTileScalars, 2>(key, first_row);
    }
  }

 private:
  /// One running sum over a whole row would round at the size of the final logit hundreds of times.
  /// Summing in runs of this many chunks keeps the error of large logits well within the bound.
  static constexpr int kRunChunks = 96 / kChunk;

  template <int Keys, int Vectors>
  [[gnu::noinline]] void score_tile(int first_key, int first_row) const {
    const std::ptrdiff_t vector_stride = this->depth() * kLanes;
    const float* query = queries_ + first_row * this->depth();
    float* const logits = this->logits() + first_key * kRowsStride + first_row;
    for (int run = 0; run < this->chunks(); run += kRunChunks) {
      RegisterTile<float, Keys, Vectors> tile;
      for (int chunk = run; chunk < std::min(run + kRunChunks, this->chunks()); ++chunk) {
        const float* const keys = this->key_chunk(first_key, chunk);
        LATENTKV_UNROLL_SOME
        for (int column = 0; column < kChunk; ++column, query += kLanes) {
          tile.add(keys + column, kChunk, query, vector_stride);
        }
      }
      LATENTKV_UNROLL
      for (std::ptrdiff_t key = 0; key < Keys; ++key) {
        LATENTKV_UNROLL
        for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
          float* const logit = logits + key * kRowsStride + vector * kLanes;
          const F32 earlier = run == 0 ? splat(0.0F) : load(logit);
          store(logit, earlier + tile.sums[key][vector]);
        }
      }
    }
  }

  float* queries_;  ///< [max_rows / kLanes, depth, kLanes]
  float* decoded_;  ///< [kLanes, depth]
};

inline constexpr int kFewRows = kLanes < 8 ? kLanes / 2 : 4;

/// For up to kFewRows rows, which would leave most lanes idle: a row's columns lie across the lanes
/// instead. Such tiles wait on memory, so blocks are small enough to stay in the nearest cache.
template <class Widths>
class FewRowProducts : public F32Block<Widths, kGroupKeys> {
 public:
  FewRowProducts(const AttentionShape& shape, int /*max_rows*/, Arena& arena)
      : F32Block<Widths, kGroupKeys>(shape, arena),
        queries_(arena.take<float>(kFewRows * this->depth())) {}

  void load_queries(const AttentionShape& shape, const AttentionArgs& args,
                    const Tile& tile) const {
    for (int row = 0; row < tile.rows; ++row) {
      this->decode_query(shape, args, tile, row, queries_ + row * this->depth());
    }
  }

  void score(int /*first_key*/, int /*first_row*/, int rows) const {
    // The softmax works on whole vectors, so the idle lanes must hold numbers.
    for (int key = 0; key < kGroupKeys; ++key) {
      store(this->logits() + key * kRowsStride, splat(0.0F));
    }
    with_count<kFewRows>(rows, [this](auto count) {
      constexpr int kRows = decltype(count)::kValue;
      constexpr int kKeys = kGroupKeys / std::max(kRows, 2);
      for (int key = 0; key < kGroupKeys; key += kKeys) {
        this->score_tile<kKeys, kRows>(key);
      }
    });
  }

 private:
  template <int Keys, int Rows>
  void score_tile(int first_key) const {
    RegisterTile<float, Keys, Rows> tile;
    for (std::ptrdiff_t column = 0; column < this->depth(); column += kLanes) {
      const float* const keys = this->key_chunk(first_key, column / kChunk) + column % kChunk;
      LATENTKV_UNROLL
      for (std::ptrdiff_t row = 0; row < Rows; ++row) {
        const F32 query = load(queries_ + row * this->depth() + column);
        LATENTKV_UNROLL
        for (std::ptrdiff_t key = 0; key < Keys; ++key) {
          tile.sums[key][row] = multiply_add(load(keys + key * kChunk), query, tile.sums[key][row]);
        }
      }
    }
    LATENTKV_UNROLL
    for (int key = 0; key < Keys; ++key) {
      LATENTKV_UNROLL
      for (int row = 0; row < Rows; ++row) {
        this->logits()[(first_key + key) * kRowsStride + row] = sum_of_lanes(tile.sums[key][row]);
      }
    }
  }

  float* queries_;  ///< [kFewRows, depth]
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
