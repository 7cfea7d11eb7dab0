// A warp's slice of the matrix kernel's output, which stays in registers while the keys pass.
#pragma once

#include <cstdint>

#include "gpu/attention/softmax.hpp"
#include "gpu/attention/thread_coords.hpp"
#include "gpu/mma.hpp"

namespace latentkv::detail::gpu {

/// Stores a Matrix's run of values, in one access if `is_paired`: if the row's alignment allows.
template <class Gpu>
LATENTKV_DEVICE void store_run(DType type, void* row, int column, const float* values,
                               bool is_paired = true) {
  if constexpr (Matrix<Gpu>::kRun == 2) {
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
  for (int index = 0; index < Matrix<Gpu>::kRun; ++index) {
    store_float<Gpu>(type, row, column + index, values[index]);
  }
}

/// Weights and factors come from `Tiling::shared()`.
template <class Gpu, class Tiling, DType Type>
class OutputSums {
 public:
  /// By each row's factor from the step's softmax.
  LATENTKV_DEVICE void decay() {
    const Role role;
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kRowBlocks; ++block) {
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < Mma::kLaneRows; ++index) {
        const int row = role.sum_row(block, index);
        const float factor = Gpu::load(&Tiling::shared().decays[row]);
        if (factor == 1) continue;
        LATENTKV_GPU_UNROLL
        for (auto& of_columns : sums_[block]) {
          LATENTKV_GPU_UNROLL
          for (float& sum : of_columns.at[index]) {
            sum *= factor;
          }
        }
      }
    }
  }

  /// Adds the step's weights times the values in `tile`.
  LATENTKV_DEVICE void add_values(const std::uint16_t* tile) {
    constexpr int kWeightStride = Tiling::kKeys + Tiling::kGap;
    const Role role;
    LATENTKV_GPU_UNROLL
    for (int key = 0; key < Tiling::kKeys; key += kBlock) {
      typename Mma::Fragment weights[kRowBlocks];
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kRowBlocks; ++block) {
        weights[block] = Mma::load(&Tiling::shared().weights[role.first_row(block)][key],
                                   kWeightStride, role.lane());
      }
      LATENTKV_GPU_UNROLL
      for (int value = 0; value < kValueBlocks; ++value) {
        const int column = Tiling::kValueColumn + (role.slice() * kValueBlocks + value) * kBlock;
        const auto values =
            Mma::load_transposed(Tiling::block_at(tile, key, column), Tiling::kStride, role.lane());
        LATENTKV_GPU_UNROLL
        for (int block = 0; block < kRowBlocks; ++block) {
          Mma::template multiply<Type>(sums_[block][value], weights[block], values);
        }
        if (value % 2 == 1) Gpu::keep_order();
      }
    }
  }

  /// Times each row's final factor.
  LATENTKV_DEVICE void store(const Call& call, const Schedule& schedule, const Piece& piece) const {
    // A true loop: the stores are half of the kernel's code if each row has its own.
    LATENTKV_GPU_NO_UNROLL
    for (int index = 0; index < kRowBlocks * Mma::kLaneRows; ++index) {
      const int row = Role().sum_row(index / Mma::kLaneRows, index % Mma::kLaneRows);
      if (row < piece.tile.rows)
        store_row(call, output_row(call, schedule, piece, row), row, pick_row(index));
    }
  }

 private:
  using Mma = Matrix<Gpu>;
  using Role = ThreadRole<Gpu, Tiling>;
  static constexpr int kRowBlocks = Tiling::kWarpRows / kBlock;
  static constexpr int kValueBlocks = Tiling::kValue / Tiling::kSlices / kBlock;

  /// This lane's columns of one row.
  struct RowSums {
    float at[kValueBlocks][Mma::kLaneColumns];
  };

  /// Registers cannot be indexed, so every row is offered in turn.
  LATENTKV_DEVICE RowSums pick_row(int wanted) const {
    RowSums row{};
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kRowBlocks * Mma::kLaneRows; ++index) {
      LATENTKV_GPU_UNROLL
      for (int value = 0; value < kValueBlocks; ++value) {
        const auto& offered = sums_[index / Mma::kLaneRows][value].at[index % Mma::kLaneRows];
        LATENTKV_GPU_UNROLL
        for (int column = 0; column < Mma::kLaneColumns; ++column) {
          const float sum = offered[column];
          row.at[value][column] = index == wanted ? sum : row.at[value][column];
        }
      }
    }
    return row;
  }

  static LATENTKV_DEVICE void store_row(const Call& call, OutputRow output, int row,
                                        const RowSums& sums) {
    const Role role;
    const bool is_paired = is_aligned(output.data, 2 * dtype_bytes(output.type));
    const float factor = Gpu::load(&Tiling::shared().factors[row]);
    LATENTKV_GPU_UNROLL
    for (int value = 0; value < kValueBlocks; ++value) {
      const int first_column = (role.slice() * kValueBlocks + value) * kBlock;
      if (first_column >= call.value_dim) continue;
      LATENTKV_GPU_UNROLL
      for (int first = 0; first < Mma::kLaneColumns; first += Mma::kRun) {
        const float* const run = &sums.at[value][first];
        const float values[] = {run[0] * factor, run[Mma::kRun - 1] * factor};
        const int column = first_column + Mma::column_at(Mma::first_position(role.lane()) + first);
        store_run<Gpu>(output.type, output.data, column, values, is_paired);
      }
    }
  }

  typename Mma::Sums sums_[kRowBlocks][kValueBlocks] = {};
};

}  // namespace latentkv::detail::gpu
