// The QK and PV GEMMs in f32, for `exact` precision. mainloop.hpp describes the interface.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

#include "latentkv/detail/cpu/kernel_traits.hpp"
#include "latentkv/detail/cpu/tiled_kernel.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// A key tile's keys and values in f32, laid out [chunks, Keys, kChunk] so that every stride in the
/// inner loops is a constant. Where values alias keys, QK and PV read the same copy.
template <class Widths, int Keys>
class F32KeyTile {
 public:
  using Word = float;
  static constexpr bool kEstimatesError = false;
  static constexpr int kKeysPerTile = Keys;
  static constexpr int kKeysPerWord = 1;
  static constexpr std::ptrdiff_t kChunkStride = std::ptrdiff_t{Keys + 1} * kChunk;

  void load_key_group(const CacheView& cache, const KeyTile& key_tile, int first_key) const {
    for (std::ptrdiff_t key = first_key; key < first_key + kGroupKeys; ++key) {
      const RowParts parts = RowParts::of_key(cache, key_tile.keys[key]);
      float* const chunks = keys_ + key * kChunk;
      dequantise_chunks(parts.key, chunks, kChunkStride);
      if (widths_.rope > 0)
        dequantise_chunks(parts.rope, chunks + widths_.key * kChunkStride, kChunkStride);
      if (values_ != keys_) dequantise_chunks(parts.value, values_ + key * kChunk, kChunkStride);
    }
  }

  float* logits() const { return logits_; }
  /// PV reads the probabilities in place.
  const float* probs() const { return logits_; }
  const float* prob_scales() const { return nullptr; }
  const float* values() const { return values_; }

 protected:
  F32KeyTile(const AttentionShape& shape, Arena& arena)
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

  /// Writes depth() values, scaled so that QK gives base-2 logits.
  void load_query(const AttentionShape& shape, const AttentionArgs& args, const Tile& tile, int row,
                  float* query) const {
    const RowParts parts = RowParts::of_query(shape, args, tile, row);
    dequantise_chunks(parts.key, query, kChunk);
    dequantise_chunks(parts.rope, query + std::ptrdiff_t{widths_.key} * kChunk, kChunk);
    const F32 scale = splat(softmax_scale_log2(shape));
    for (std::ptrdiff_t column = 0; column < depth(); column += kLanes) {
      store(query + column, load(query + column) * scale);
    }
  }

 private:
  Widths widths_;
  float* logits_;
  float* keys_;
  float* values_;
};

/// Query rows lie across the lanes and key elements are broadcast. So there is no horizontal
/// reduction, and a row's result does not depend on its neighbours.
template <class Widths>
class F32Gemms : public F32KeyTile<Widths, kTileKeys> {
 public:
  static constexpr std::string_view kName = "f32";

  F32Gemms(const AttentionShape& shape, int max_rows, Arena& arena)
      : F32KeyTile<Widths, kTileKeys>(shape, arena),
        queries_(arena.take<float>(max_rows * this->depth())),
        query_rows_(arena.take<float>(kLanes * this->depth())) {}

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const Tile& tile) const {
    for (int first_row = 0; first_row < tile.rows; first_row += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        this->load_query(shape, call.args, tile, first_row + lane,
                         query_rows_ + lane * this->depth());
      }
      transpose_to_lanes(query_rows_, this->depth(), queries_ + first_row * this->depth());
    }
  }

  void qk(int first_key, int first_row, int rows) const {
    if (rows <= kLanes) return qk_tile<kGroupKeys, 1>(first_key, first_row);
    for (int key = first_key; key < first_key + kGroupKeys; key += kTileScalars) {
      qk_tile<kTileScalars, 2>(key, first_row);
    }
  }

 private:
  /// A single accumulator over the whole depth would round hundreds of times at the magnitude of
  /// the final logit. Accumulating in segments of this many chunks keeps the error of large logits
  /// well within the bound.
  static constexpr int kSegmentChunks = 96 / kChunk;

  template <int Keys, int Vectors>
  [[gnu::noinline]] void qk_tile(int first_key, int first_row) const {
    const std::ptrdiff_t vector_stride = this->depth() * kLanes;
    const float* query = queries_ + first_row * this->depth();
    float* const logits = this->logits() + first_key * kRowsStride + first_row;
    for (int segment = 0; segment < this->chunks(); segment += kSegmentChunks) {
      RegisterTile<float, Keys, Vectors> tile;
      for (int chunk = segment; chunk < std::min(segment + kSegmentChunks, this->chunks());
           ++chunk) {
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
          const F32 previous = segment == 0 ? splat(0.0F) : load(logit);
          store(logit, previous + tile.acc[key][vector]);
        }
      }
    }
  }

  float* queries_;     ///< [max_rows / kLanes, depth, kLanes]
  float* query_rows_;  ///< [kLanes, depth]
};

inline constexpr int kFewRows = kLanes < 8 ? kLanes / 2 : 4;

/// The GEMMs for tiles of up to kFewRows rows, where F32Gemms would leave most lanes idle. A row's
/// columns lie across the lanes instead. Such tiles are memory-bound, so their key tiles are small
/// enough to stay in L1.
template <class Widths>
class FewRowGemms : public F32KeyTile<Widths, kGroupKeys> {
 public:
  FewRowGemms(const AttentionShape& shape, int /*max_rows*/, Arena& arena)
      : F32KeyTile<Widths, kGroupKeys>(shape, arena),
        queries_(arena.take<float>(kFewRows * this->depth())) {}

  void load_queries(const AttentionShape& shape, const AttentionCall& call,
                    const Tile& tile) const {
    for (int row = 0; row < tile.rows; ++row) {
      this->load_query(shape, call.args, tile, row, queries_ + row * this->depth());
    }
  }

  void qk(int /*first_key*/, int /*first_row*/, int rows) const {
    // The softmax works on whole vectors, so the idle lanes must hold numbers.
    for (int key = 0; key < kGroupKeys; ++key) {
      store(this->logits() + key * kRowsStride, splat(0.0F));
    }
    with_count<kFewRows>(rows, [this](auto count) {
      constexpr int kRows = decltype(count)::kValue;
      constexpr int kKeys = kGroupKeys / std::max(kRows, 2);
      for (int key = 0; key < kGroupKeys; key += kKeys) {
        this->qk_tile<kKeys, kRows>(key);
      }
    });
  }

 private:
  template <int Keys, int Rows>
  void qk_tile(int first_key) const {
    RegisterTile<float, Keys, Rows> tile;
    for (std::ptrdiff_t column = 0; column < this->depth(); column += kLanes) {
      const float* const keys = this->key_chunk(first_key, column / kChunk) + column % kChunk;
      LATENTKV_UNROLL
      for (std::ptrdiff_t row = 0; row < Rows; ++row) {
        const F32 query = load(queries_ + row * this->depth() + column);
        LATENTKV_UNROLL
        for (std::ptrdiff_t key = 0; key < Keys; ++key) {
          tile.acc[key][row] = multiply_add(load(keys + key * kChunk), query, tile.acc[key][row]);
        }
      }
    }
    LATENTKV_UNROLL
    for (int key = 0; key < Keys; ++key) {
      LATENTKV_UNROLL
      for (int row = 0; row < Rows; ++row) {
        this->logits()[(first_key + key) * kRowsStride + row] = reduce_add(tile.acc[key][row]);
      }
    }
  }

  float* queries_;  ///< [kFewRows, depth]
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
