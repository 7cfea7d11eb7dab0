// Attention in f32 without matrix instructions, for any width and format.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/invariant_tile_scheduler.hpp"
#include "gpu/attention/key_lookup.hpp"
#include "gpu/attention/row_mask.hpp"
#include "gpu/attention/softmax.hpp"
#include "latentkv/detail/cache/row_codec.hpp"

namespace latentkv::detail::gpu {

/// For QK, each thread computes one logit of the 16 x 16 tile. For PV, it accumulates a few columns
/// of all rows. Values wider than the block covers take several passes over the keys.
template <class Gpu>
struct SimtKernel {
  static constexpr int kRows = 16;
  static constexpr int kKeys = 16;
  static constexpr int kThreads = kRows * kKeys;
  static constexpr int kTileK = 128;  ///< Columns of Q and K that are converted at once.
  static constexpr int kThreadColumns = 2;

  struct Shared {
    float queries[kRows][kTileK + 1];  // The odd length spreads the rows over the banks.
    float keys[kKeys][kTileK + 1];
    float probs[kRows][kKeys];  ///< Holds the logits before the softmax.
    float rescales[kRows];
    float output_scales[kRows];
    KeyLocation locations[kKeys];
  };

  AttentionParams params;
  Schedule schedule;

  LATENTKV_DEVICE void operator()() const {
    for (InvariantTileScheduler<Gpu> work(schedule, params.kv_heads); !work.done(); work.next()) {
      const KvSplit split = work.split();
      for (int first = 0; first < params.value_dim; first += kThreads * kThreadColumns) {
        Gpu::reload(*this).attend(split, first + Gpu::thread());
      }
      work.template merge<kThreads>(Gpu::reload(params));
    }
  }

 private:
  using Accumulator = float[kRows][kThreadColumns];

  static LATENTKV_DEVICE Shared& shared() {
    return *reinterpret_cast<Shared*>(Gpu::shared_memory());
  }
  static LATENTKV_DEVICE bool has_softmax() {
    return Gpu::reload(Gpu::thread()) < kRows * kLanesPerRow;
  }
  static LATENTKV_DEVICE int softmax_row() { return Gpu::thread() / kLanesPerRow; }

  LATENTKV_DEVICE void attend(const KvSplit& split, int first_column) const {
    const KeyLookup lookup = KeyLookup::of(params, split.tile);
    RowSoftmax<Gpu> softmax;
    const RowMask mask = RowMask::of<Gpu>(params, split.tile, softmax_row());
    Accumulator acc = {};
    for (int first_key = split.first_key; first_key < split.end_key; first_key += kKeys) {
      if (Gpu::reload(Gpu::thread()) < kKeys) {
        const KvCacheParams& cache = Gpu::reload(*this).cache_at(first_key);
        const int position = first_key + Gpu::thread();
        shared().locations[Gpu::thread()] =
            KeyLocation::of(params, cache, lookup.entry<Gpu>(params, cache, position), position);
      }
      const float logit = Gpu::reload(*this).gemm_qk(split, first_key);
      shared().probs[Gpu::thread() / kKeys][Gpu::thread() % kKeys] = logit;
      Gpu::barrier();
      if (has_softmax()) softmax_step(softmax, mask.visible_keys(first_key));
      Gpu::barrier();
      Gpu::reload(*this).gemm_pv(split, first_key, first_column, acc);
      Gpu::barrier();
    }
    Gpu::reload(*this).epilogue(split, softmax, first_column, acc);
  }

  LATENTKV_DEVICE const KvCacheParams& cache_at(int key) const { return params.cache_at<Gpu>(key); }

  static LATENTKV_DEVICE float dequantise(const CachePart& stored, PartAddress row, int column) {
    if (row.codes == nullptr) return 0;
    return dequantise_value(stored.format, stored.fp8_scale, row, stored.width, column);
  }

  /// The dot product of this thread's row and key.
  LATENTKV_DEVICE float gemm_qk(const KvSplit& split, int first_key) const {
    const int row = Gpu::thread() / kKeys;
    const int key = Gpu::thread() % kKeys;
    float logit = 0;
    LATENTKV_GPU_NO_UNROLL
    for (int part = key_part; part <= rope_part; ++part) {
      for (int first = 0; first < params.part(part).width; first += kTileK) {
        const int columns = min(kTileK, params.part(part).width - first);
        Gpu::barrier();
        dequantise_chunk(split, Gpu::reload(*this).cache_at(first_key), part, first, columns);
        Gpu::barrier();
        if (row < split.tile.rows) logit += dot(shared().queries[row], shared().keys[key], columns);
      }
    }
    return logit;
  }

  /// Sixteen neighbouring threads convert one query row and one key row to f32.
  LATENTKV_DEVICE void dequantise_chunk(const KvSplit& split, const KvCacheParams& cache, int part,
                                        int first, int columns) const {
    static_assert(kRows == kKeys);
    const int index = Gpu::thread() / kKeys;
    const PartAddress key = shared().locations[index].row(cache, part, split.kv_head);
    const InputView& queries = part == key_part ? params.query : params.query_rope;
    const QueryRow query = split.tile.row(index, split.kv_head, params.group_size);
    for (int column = Gpu::thread() % kKeys; column < columns; column += kKeys) {
      shared().keys[index][column] = dequantise(cache.parts[part], key, first + column);
      if (index >= split.tile.rows) continue;
      shared().queries[index][column] =
          load_float<Gpu>(queries.dtype, queries.at(query.token, query.head), first + column);
    }
  }

  /// Adds up partial sums of 16 columns, which keeps a logit's rounding error small.
  static LATENTKV_DEVICE float dot(const float* query, const float* key, int columns) {
    constexpr int kPartialColumns = 16;
    float total = 0;
    for (int first = 0; first < columns; first += kPartialColumns) {
      float partial = 0;
      for (int column = first; column < min(first + kPartialColumns, columns); ++column) {
        partial += query[column] * key[column];
      }
      total += partial;
    }
    return total;
  }

  LATENTKV_DEVICE void softmax_step(RowSoftmax<Gpu>& softmax, std::uint32_t visible) const {
    constexpr int kLaneKeys = kKeys / kLanesPerRow;
    const int first = Gpu::thread() % kLanesPerRow * kLaneKeys;
    float* const row = shared().probs[softmax_row()];
    float logits[kLaneKeys];
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kLaneKeys; ++index) {
      const int key = first + index;
      const bool is_visible = (visible >> key & 1U) != 0 && shared().locations[key].exists();
      logits[index] = is_visible ? row[key] * params.logit_scale : -kInfinity;
    }
    const float rescale = softmax.advance(logits, /*max_offset=*/0);
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kLaneKeys; ++index) {
      row[first + index] = logits[index];
    }
    if (first == 0) shared().rescales[softmax_row()] = rescale;
  }

  LATENTKV_DEVICE void gemm_pv(const KvSplit& split, int first_key, int first_column,
                               Accumulator& acc) const {
    const KvCacheParams& cache = cache_at(first_key);
    const int part = params.part(value_part).width > 0 ? value_part : key_part;
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kThreadColumns; ++index) {
      const int column = first_column + index * kThreads;
      if (column >= params.value_dim) continue;
      // Each tile has its own accumulator, so that small terms are not lost beside a large one.
      float tile_acc[kRows] = {};
      LATENTKV_GPU_NO_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        const PartAddress stored = shared().locations[key].row(cache, part, split.kv_head);
        const float value = dequantise(cache.parts[part], stored, column);
        LATENTKV_GPU_UNROLL
        for (int row = 0; row < kRows; ++row) {
          tile_acc[row] += shared().probs[row][key] * value;
        }
      }
      LATENTKV_GPU_UNROLL
      for (int row = 0; row < kRows; ++row) {
        acc[row][index] = acc[row][index] * shared().rescales[row] + tile_acc[row];
      }
    }
  }

  LATENTKV_DEVICE void epilogue(const KvSplit& split, const RowSoftmax<Gpu>& softmax,
                                int first_column, const Accumulator& acc) const {
    if (has_softmax()) {
      const float factor = softmax.epilogue(params, schedule, split, softmax_row());
      if (Gpu::thread() % kLanesPerRow == 0) shared().output_scales[softmax_row()] = factor;
    }
    Gpu::barrier();
    LATENTKV_GPU_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const int reloaded_row = Gpu::reload(row);
      if (reloaded_row >= split.tile.rows) continue;
      const OutputRow output = output_row(params, schedule, split, reloaded_row);
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < kThreadColumns; ++index) {
        const int column = first_column + index * kThreads;
        if (column >= params.value_dim) continue;
        store_float<Gpu>(output.type, output.data, column,
                         acc[row][index] * shared().output_scales[row]);
      }
    }
    Gpu::barrier();
  }
};

}  // namespace latentkv::detail::gpu
