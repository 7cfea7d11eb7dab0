// The last launch of a call: merges the partial states of row tiles that several blocks shared.
#pragma once

#include <cstdint>

#include "gpu/attention/softmax.hpp"

namespace latentkv::detail::gpu {

/// One block for each row of each attention block's `Split`.
template <class Gpu>
struct CombineKernel {
  static constexpr int kThreads = 128;
  // What a thread loads before it waits. One long sequence has a piece from every block.
  static constexpr int kPiecesAtOnce = 8;
  static constexpr int kThreadColumns = 4;

  Call call;
  Schedule schedule;

  LATENTKV_DEVICE void operator()() const {
    const Split split = load_record<Gpu>(schedule.splits + owner());
    if (split.pieces == 0) return;
    const RowTile tile = load_record<Gpu>(schedule.tiles + split.tile);
    if (row() >= tile.rows) return;

    const QueryRow query = tile.row(row(), split.kv_head, call.group);
    const Weights weights = weigh(split);
    const bool is_empty = weights.total == 0;
    const float lse = is_empty ? -kInfinity : weights.reference + Gpu::log2(weights.total);
    const float share = conclude_row<Gpu>(call, query, lse, Gpu::thread() == 0);
    const float factor = is_empty ? 0 : share / weights.total;
    void* const output = call.output.at(query.token, query.head);

    for (int first = Gpu::thread(); first < call.value_dim; first += kThreads * kThreadColumns) {
      float sums[kThreadColumns] = {};
      add_pieces(split, weights.reference, first, sums);
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < kThreadColumns; ++index) {
        const int column = first + index * kThreads;
        if (column >= call.value_dim) break;
        store_float<Gpu>(call.output.dtype, output, column, sums[index] * factor);
      }
    }
  }

 private:
  /// A piece weighs 2^(its log-sum-exp - reference).
  struct Weights {
    float reference;
    float total;
  };

  LATENTKV_DEVICE int owner() const { return Gpu::block() / schedule.tile_rows; }
  LATENTKV_DEVICE int row() const { return Gpu::block() % schedule.tile_rows; }

  LATENTKV_DEVICE std::int64_t partial_row(const Split& split, int piece) const {
    return schedule.partial_row(owner() + piece * split.gang, piece == 0) + row();
  }

  LATENTKV_DEVICE float lse_of(const Split& split, int piece) const {
    return Gpu::load(schedule.partial_lses + partial_row(split, piece));
  }

  /// Each warp finds them for itself.
  LATENTKV_DEVICE Weights weigh(const Split& split) const {
    const int lane = Gpu::thread() % Gpu::kLanes;
    float largest = -kInfinity;
    for (int piece = lane; piece < split.pieces; piece += Gpu::kLanes) {
      largest = most(largest, lse_of(split, piece));
    }
    largest = largest_of_lanes<Gpu>(largest);
    const float reference = largest == -kInfinity ? 0 : largest;
    float total = 0;
    for (int piece = lane; piece < split.pieces; piece += Gpu::kLanes) {
      total += Gpu::exp2(lse_of(split, piece) - reference);
    }
    return {reference, sum_of_lanes<Gpu>(total)};
  }

  /// This thread's columns of one piece.
  struct Loaded {
    float lse;
    float values[kThreadColumns];
  };

  /// Beyond the last piece, one without weight.
  LATENTKV_DEVICE Loaded load_part(const Split& split, int piece, int first_column) const {
    Loaded part{-kInfinity, {}};
    if (piece >= split.pieces) return part;
    part.lse = lse_of(split, piece);
    const float* const values =
        schedule.partial_outputs + partial_row(split, piece) * call.value_dim;
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kThreadColumns; ++index) {
      const int column = first_column + index * kThreads;
      if (column < call.value_dim) part.values[index] = Gpu::load(values + column);
    }
    return part;
  }

  LATENTKV_DEVICE void add_pieces(const Split& split, float reference, int first_column,
                                  float (&sums)[kThreadColumns]) const {
    for (int first = 0; first < split.pieces; first += kPiecesAtOnce) {
      Loaded parts[kPiecesAtOnce];
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < kPiecesAtOnce; ++index) {
        parts[index] = load_part(split, first + index, first_column);
      }
      LATENTKV_GPU_UNROLL
      for (const Loaded& part : parts) {
        const float weight = Gpu::exp2(part.lse - reference);
        LATENTKV_GPU_UNROLL
        for (int index = 0; index < kThreadColumns; ++index) {
          sums[index] += weight * part.values[index];
        }
      }
    }
  }
};

}  // namespace latentkv::detail::gpu
