// A warp's slice of the MMA kernel's output accumulator, held in registers for the main loop.
#pragma once

#include <cstdint>

#include "gpu/attention/softmax.hpp"
#include "gpu/attention/thread_coords.hpp"
#include "gpu/mma.hpp"

namespace latentkv::detail::gpu {

/// Stores a lane's adjacent columns. `is_paired` says that the row is aligned well enough to store
/// two with one access.
template <class Gpu>
LATENTKV_DEVICE void store_adjacent(DType type, void* row, int column, const float* values,
                                    bool is_paired = true) {
  if constexpr (WarpMma<Gpu>::kAdjacentColumns == 2) {
    if (is_paired && type == DType::f32) {
      using Pair = Vector<float, 2>;
      return Gpu::store(static_cast<Pair*>(row) + column / 2, Pair{{values[0], values[1]}});
    }
    if (is_paired) {
      return Gpu::store(static_cast<std::uint32_t*>(row) + column / 2,
                        pack_as<Gpu>(type, values[0], values[1]));
    }
  }
  LATENTKV_GPU_UNROLL
  for (int index = 0; index < WarpMma<Gpu>::kAdjacentColumns; ++index) {
    store_float<Gpu>(type, row, column + index, values[index]);
  }
}

/// P and the rows' scale factors are read from `Tiling::shared()`.
template <class Gpu, class Tiling, DType Type>
class OutputAccumulator {
 public:
  /// Multiplies each row by its online softmax correction.
  LATENTKV_DEVICE void rescale() {
    const Coords coords{};
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kRowBlocks; ++block) {
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < Mma::kLaneRows; ++index) {
        const int row = coords.acc_row(block, index);
        const float factor = Gpu::load(&Tiling::shared().rescales[row]);
        if (factor == 1) continue;
        LATENTKV_GPU_UNROLL
        for (auto& column_block : acc_[block]) {
          LATENTKV_GPU_UNROLL
          for (float& element : column_block.at[index]) {
            element *= factor;
          }
        }
      }
    }
  }

  /// acc += P V, with V in `tile`.
  LATENTKV_DEVICE void gemm_pv(const std::uint16_t* tile) {
    constexpr int kProbStride = Tiling::kKeys + Tiling::kPad;
    const Coords coords{};
    LATENTKV_GPU_UNROLL
    for (int key = 0; key < Tiling::kKeys; key += kMmaSize) {
      typename Mma::Fragment probs[kRowBlocks];
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kRowBlocks; ++block) {
        probs[block] = Mma::load(&Tiling::shared().probs[coords.first_row(block)][key], kProbStride,
                                 coords.lane());
      }
      LATENTKV_GPU_UNROLL
      for (int value = 0; value < kValueBlocks; ++value) {
        const int column =
            Tiling::kValueColumn + (coords.slice() * kValueBlocks + value) * kMmaSize;
        const auto values = Mma::load_transposed(Tiling::block_at(tile, key, column),
                                                 Tiling::kStride, coords.lane());
        LATENTKV_GPU_UNROLL
        for (int block = 0; block < kRowBlocks; ++block) {
          Mma::template multiply<Type>(acc_[block][value], probs[block], values);
        }
        if (value % 2 == 1) Gpu::scheduling_barrier();
      }
    }
  }

  /// The epilogue: stores each row times its output scale.
  LATENTKV_DEVICE void store(const AttentionParams& params, const Schedule& schedule,
                             const KvSplit& split) const {
    // Not unrolled: a copy of the stores for each row would double the kernel's code.
    LATENTKV_GPU_NO_UNROLL
    for (int index = 0; index < kRowBlocks * Mma::kLaneRows; ++index) {
      const int row = Coords().acc_row(index / Mma::kLaneRows, index % Mma::kLaneRows);
      if (row < split.tile.rows)
        store_row(params, output_row(params, schedule, split, row), row, pick_row(index));
    }
  }

 private:
  using Mma = WarpMma<Gpu>;
  using Coords = ThreadCoords<Gpu, Tiling>;
  static constexpr int kRowBlocks = Tiling::kWarpRows / kMmaSize;
  static constexpr int kValueBlocks = Tiling::kValue / Tiling::kSlices / kMmaSize;

  /// This lane's columns of one row.
  struct RowValues {
    float at[kValueBlocks][Mma::kLaneColumns];
  };

  /// Registers cannot be indexed at run time, so this selects among all rows.
  LATENTKV_DEVICE RowValues pick_row(int wanted) const {
    RowValues row{};
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kRowBlocks * Mma::kLaneRows; ++index) {
      LATENTKV_GPU_UNROLL
      for (int value = 0; value < kValueBlocks; ++value) {
        const auto& candidate = acc_[index / Mma::kLaneRows][value].at[index % Mma::kLaneRows];
        LATENTKV_GPU_UNROLL
        for (int column = 0; column < Mma::kLaneColumns; ++column) {
          const float element = candidate[column];
          row.at[value][column] = index == wanted ? element : row.at[value][column];
        }
      }
    }
    return row;
  }

  static LATENTKV_DEVICE void store_row(const AttentionParams& params, OutputRow output, int row,
                                        const RowValues& acc) {
    const Coords coords{};
    const bool is_paired = is_aligned(output.data, 2 * dtype_bytes(output.type));
    const float factor = Gpu::load(&Tiling::shared().output_scales[row]);
    LATENTKV_GPU_UNROLL
    for (int value = 0; value < kValueBlocks; ++value) {
      const int first_column = (coords.slice() * kValueBlocks + value) * kMmaSize;
      if (first_column >= params.value_dim) continue;
      LATENTKV_GPU_UNROLL
      for (int first = 0; first < Mma::kLaneColumns; first += Mma::kAdjacentColumns) {
        const float* const adjacent = &acc.at[value][first];
        const float values[] = {adjacent[0] * factor, adjacent[Mma::kAdjacentColumns - 1] * factor};
        const int column =
            first_column + Mma::column_at(Mma::first_position(coords.lane()) + first);
        store_adjacent<Gpu>(output.type, output.data, column, values, is_paired);
      }
    }
  }

  typename Mma::Accumulator acc_[kRowBlocks][kValueBlocks] = {};
};

}  // namespace latentkv::detail::gpu
