// Attention in f32 without matrix instructions, for any width and format.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/key_lookup.hpp"
#include "gpu/attention/row_mask.hpp"
#include "gpu/attention/softmax.hpp"
#include "latentkv/detail/cache/row_codec.hpp"

namespace latentkv::detail::gpu {

/// In each step a thread has one pair of row and key for the logits, and then a few columns of all
/// rows for the values. Wider values take several passes over the keys.
template <class Gpu>
struct PlainKernel {
  static constexpr int kRows = 16;
  static constexpr int kKeys = 16;
  static constexpr int kThreads = kRows * kKeys;
  static constexpr int kChunk = 128;  ///< Columns of queries and keys that are decoded at once.
  static constexpr int kThreadColumns = 2;

  struct Shared {
    float queries[kRows][kChunk + 1];  // The odd length spreads the rows over the banks.
    float keys[kKeys][kChunk + 1];
    float weights[kRows][kKeys];  ///< First the dot products.
    float decays[kRows];
    float factors[kRows];
    KeyPlace places[kKeys];
  };

  Call call;
  Schedule schedule;

  LATENTKV_DEVICE void operator()() const {
    for (PieceWalk<Gpu> walk(schedule, call.kv_heads); !walk.done(); walk.next()) {
      const Piece piece = walk.piece();
      for (int first = 0; first < call.value_dim; first += kThreads * kThreadColumns) {
        Gpu::anew(*this).attend(piece, first + Gpu::thread());
      }
    }
  }

 private:
  using Sums = float[kRows][kThreadColumns];

  static LATENTKV_DEVICE Shared& shared() {
    return *reinterpret_cast<Shared*>(Gpu::shared_memory());
  }
  static LATENTKV_DEVICE bool has_softmax() { return Gpu::thread() < kRows * kLanesPerRow; }
  static LATENTKV_DEVICE int softmax_row() { return Gpu::thread() / kLanesPerRow; }

  LATENTKV_DEVICE void attend(const Piece& piece, int first_column) const {
    const KeyFinder finder = KeyFinder::of(call, piece.tile);
    RowSoftmax<Gpu> softmax;
    const RowMask mask = RowMask::of<Gpu>(call, piece.tile, softmax_row());
    Sums sums = {};
    for (int first_key = piece.first_key; first_key < piece.end_key; first_key += kKeys) {
      if (Gpu::thread() < kKeys) {
        const int position = first_key + Gpu::thread();
        shared().places[Gpu::thread()] =
            KeyPlace::of(call, finder.entry<Gpu>(call, position), position);
      }
      const float product = multiply_keys(piece);
      shared().weights[Gpu::thread() / kKeys][Gpu::thread() % kKeys] = product;
      Gpu::barrier();
      if (has_softmax()) weigh(softmax, mask.visible_keys(first_key));
      Gpu::barrier();
      add_values(piece, first_column, sums);
      Gpu::barrier();
    }
    finish(piece, softmax, first_column, sums);
  }

  LATENTKV_DEVICE float decode(const std::byte* row, int part, int column) const {
    const CachePart& stored = call.parts[part];
    return decode_value(stored.format, stored.fp8_scale, row, stored.width, column);
  }

  /// The dot product of this thread's row and key.
  LATENTKV_DEVICE float multiply_keys(const Piece& piece) const {
    const int row = Gpu::thread() / kKeys;
    const int key = Gpu::thread() % kKeys;
    float product = 0;
    LATENTKV_GPU_NO_UNROLL
    for (int part = key_part; part <= rope_part; ++part) {
      for (int first = 0; first < call.parts[part].width; first += kChunk) {
        const int columns = least(kChunk, call.parts[part].width - first);
        Gpu::barrier();
        decode_chunk(piece, part, first, columns);
        Gpu::barrier();
        if (row < piece.tile.rows)
          product += dot(shared().queries[row], shared().keys[key], columns);
      }
    }
    return product;
  }

  /// Sixteen neighbouring threads decode one query and one key.
  LATENTKV_DEVICE void decode_chunk(const Piece& piece, int part, int first, int columns) const {
    static_assert(kRows == kKeys);
    const int index = Gpu::thread() / kKeys;
    const std::byte* const key = shared().places[index].row(call, part, piece.kv_head);
    const InputView& queries = part == key_part ? call.query : call.query_rope;
    const QueryRow query = piece.tile.row(index, piece.kv_head, call.group);
    for (int column = Gpu::thread() % kKeys; column < columns; column += kKeys) {
      shared().keys[index][column] = key == nullptr ? 0 : decode(key, part, first + column);
      if (index >= piece.tile.rows) continue;
      shared().queries[index][column] =
          load_float<Gpu>(queries.dtype, queries.at(query.token, query.head), first + column);
    }
  }

  /// Short runs are summed apart, which keeps the rounding error of a logit small.
  static LATENTKV_DEVICE float dot(const float* query, const float* key, int columns) {
    constexpr int kRun = 16;
    float total = 0;
    for (int first = 0; first < columns; first += kRun) {
      float run = 0;
      for (int column = first; column < least(first + kRun, columns); ++column) {
        run += query[column] * key[column];
      }
      total += run;
    }
    return total;
  }

  LATENTKV_DEVICE void weigh(RowSoftmax<Gpu>& softmax, std::uint32_t visible) const {
    constexpr int kLaneKeys = kKeys / kLanesPerRow;
    const int first = Gpu::thread() % kLanesPerRow * kLaneKeys;
    float* const row = shared().weights[softmax_row()];
    float logits[kLaneKeys];
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kLaneKeys; ++index) {
      const int key = first + index;
      const bool is_seen = (visible >> key & 1U) != 0 && shared().places[key].exists();
      logits[index] = is_seen ? row[key] * call.logit_scale : -kInfinity;
    }
    const float decay = softmax.advance(logits, /*headroom=*/0);
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kLaneKeys; ++index) {
      row[first + index] = logits[index];
    }
    if (first == 0) shared().decays[softmax_row()] = decay;
  }

  LATENTKV_DEVICE void add_values(const Piece& piece, int first_column, Sums& sums) const {
    const int part = call.parts[value_part].width > 0 ? value_part : key_part;
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kThreadColumns; ++index) {
      const int column = first_column + index * kThreads;
      if (column >= call.value_dim) continue;
      // A step is summed apart, so that many faint keys are not lost beside a large sum.
      float step[kRows] = {};
      LATENTKV_GPU_NO_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        const std::byte* const stored = shared().places[key].row(call, part, piece.kv_head);
        const float value = stored == nullptr ? 0 : decode(stored, part, column);
        LATENTKV_GPU_UNROLL
        for (int row = 0; row < kRows; ++row) {
          step[row] += shared().weights[row][key] * value;
        }
      }
      LATENTKV_GPU_UNROLL
      for (int row = 0; row < kRows; ++row) {
        sums[row][index] = sums[row][index] * shared().decays[row] + step[row];
      }
    }
  }

  LATENTKV_DEVICE void finish(const Piece& piece, const RowSoftmax<Gpu>& softmax, int first_column,
                              const Sums& sums) const {
    if (has_softmax()) {
      const float factor = softmax.finish(call, schedule, piece, softmax_row());
      if (Gpu::thread() % kLanesPerRow == 0) shared().factors[softmax_row()] = factor;
    }
    Gpu::barrier();
    LATENTKV_GPU_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (row >= piece.tile.rows) continue;
      const OutputRow output = output_row(call, schedule, piece, row);
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < kThreadColumns; ++index) {
        const int column = first_column + index * kThreads;
        if (column >= call.value_dim) continue;
        store_float<Gpu>(output.type, output.data, column,
                         sums[row][index] * shared().factors[row]);
      }
    }
    Gpu::barrier();
  }
};

}  // namespace latentkv::detail::gpu
