// A 16 x 16 x 16 MMA on each architecture's matrix cores, behind one interface. Every lane of the
// warp must make each call.
//
//   acc[row, column] += the sum over k of left[row, k] * right[column, k]
//
// Operands are f16 or bf16 blocks in shared memory, whose rows are aligned to 16 bytes and `stride`
// elements apart. `load` takes a block [row or column, k], `load_transposed` a block [k, column].
//
// A lane's accumulator covers `kLaneRows` rows, and the same `kLaneColumns` columns in each. A
// column's position is its index when the columns are listed in lane order. A lane holds
// consecutive positions from `first_position(lane)`, and `column_at` maps a position to its column.
#pragma once

#include <cstdint>

#include "gpu/primitives.hpp"

namespace latentkv::detail::gpu {

inline constexpr int kMmaSize = 16;

/// An MMA operand's registers: two 16-bit values in each word, the first in the low half.
template <int Words>
struct Operand {
  std::uint32_t words[Words];
};

template <class Gpu, Arch = Gpu::kArch>
struct WarpMma;

/// Two mma.m16n8k16, with operands from ldmatrix.x4.
template <class Gpu>
struct WarpMma<Gpu, Arch::nvidia> {
  static constexpr int kLaneRows = 2;
  static constexpr int kLaneColumns = 4;
  /// A lane's columns come in runs of this many adjacent ones.
  static constexpr int kAdjacentColumns = 2;

  /// The block's four 8 x 8 quarters: top left, bottom left, top right, bottom right.
  using Fragment = Operand<4>;
  struct Accumulator {
    float at[kLaneRows][kLaneColumns];
  };

  static constexpr int row(int lane, int index) { return lane / 4 + 8 * index; }
  static constexpr int first_position(int lane) { return lane % 4 * kLaneColumns; }
  static constexpr int column_at(int position) {
    return position / 4 * 2 + position % 2 + position % 4 / 2 * 8;
  }

  /// Lanes 8q to 8q + 7 supply the row addresses of quarter q.
  static LATENTKV_DEVICE Fragment load(const std::uint16_t* block, int stride, int lane) {
    const int offset = lane % 16 * stride + lane / 16 * 8;
    return Gpu::template ldmatrix<false>(block + offset);
  }

  /// Transposing swaps the two quarters off the diagonal.
  static LATENTKV_DEVICE Fragment load_transposed(const std::uint16_t* block, int stride,
                                                  int lane) {
    const int offset = (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 * 8;
    return Gpu::template ldmatrix<true>(block + offset);
  }

  template <DType Type>
  static LATENTKV_DEVICE void multiply(Accumulator& acc, const Fragment& left,
                                       const Fragment& right) {
    LATENTKV_GPU_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int first = 2 * half;
      const Float4 before{
          {acc.at[0][first], acc.at[0][first + 1], acc.at[1][first], acc.at[1][first + 1]}};
      const Operand<2> columns{{right.words[half], right.words[half + 2]}};
      const Float4 after = Gpu::template mma<Type>(left, columns, before);
      acc.at[0][first] = after[0];
      acc.at[0][first + 1] = after[1];
      acc.at[1][first] = after[2];
      acc.at[1][first + 1] = after[3];
    }
  }
};

/// What MFMA and WMMA share. A lane loads `Depth` consecutive k of row lane % 16 of either operand,
/// and holds one column of the instruction's result. `multiply` swaps the operands, so that a lane
/// holds one row of `acc`.
template <class Gpu, int Depth, int Columns>
struct AmdWarpMma {
  static constexpr int kLaneRows = 1;
  static constexpr int kLaneColumns = Columns;

  using Fragment = Operand<Depth / 2>;
  struct Accumulator {
    float at[kLaneRows][kLaneColumns];
  };

  static constexpr int row(int lane, int /*index*/) { return lane % kMmaSize; }
  static constexpr int first_position(int lane) { return lane / kMmaSize * kLaneColumns; }

  static LATENTKV_DEVICE Fragment load(const std::uint16_t* block, int stride, int lane) {
    constexpr int kWords = min(Depth / 2, 4);
    using Words = Vector<std::uint32_t, kWords>;
    const int offset = lane % kMmaSize * stride + first_k(lane);
    Fragment fragment;
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < Depth / 2 / kWords; ++index) {
      const Words loaded = Gpu::load(reinterpret_cast<const Words*>(block + offset) + index);
      LATENTKV_GPU_UNROLL
      for (int word = 0; word < kWords; ++word) {
        fragment.words[index * kWords + word] = loaded[word];
      }
    }
    return fragment;
  }

  static LATENTKV_DEVICE Fragment load_transposed(const std::uint16_t* block, int stride,
                                                  int lane) {
    Fragment fragment;
    LATENTKV_GPU_UNROLL
    for (int word = 0; word < Depth / 2; ++word) {
      const int offset = (first_k(lane) + 2 * word) * stride + lane % kMmaSize;
      const std::uint32_t low = Gpu::load(block + offset);
      const std::uint32_t high = Gpu::load(block + offset + stride);
      fragment.words[word] = low | high << 16;
    }
    return fragment;
  }

  template <DType Type>
  static LATENTKV_DEVICE void multiply(Accumulator& acc, const Fragment& left,
                                       const Fragment& right) {
    Gpu::template multiply_add<Type>(right, left, acc.at[0]);
  }

 private:
  static constexpr int first_k(int lane) { return lane / kMmaSize * Depth % kMmaSize; }
};

/// v_mfma_f32_16x16x16, on 64 lanes.
template <class Gpu>
struct WarpMma<Gpu, Arch::cdna> : AmdWarpMma<Gpu, 4, 4> {
  static constexpr int kAdjacentColumns = 2;
  static constexpr int column_at(int position) { return position; }
};

/// v_wmma_f32_16x16x16, on 32 lanes. The upper 16 lanes repeat the operands of the lower 16, and
/// receive the odd columns.
template <class Gpu>
struct WarpMma<Gpu, Arch::rdna3> : AmdWarpMma<Gpu, 16, 8> {
  static constexpr int kAdjacentColumns = 1;
  static constexpr int column_at(int position) { return position % 8 * 2 + position / 8; }
};

/// RDNA4's v_wmma_f32_16x16x16, on 32 lanes. The upper 16 lanes receive the last eight columns.
///
/// The instruction numbers the lower lanes' k as 0-3 and 8-11, and the upper lanes' as 4-7 and
/// 12-15. A sum over k is the same in any order that both operands share, so a lane takes eight
/// consecutive k in one load.
template <class Gpu>
struct WarpMma<Gpu, Arch::rdna4> : AmdWarpMma<Gpu, 8, 8> {
  static constexpr int kAdjacentColumns = 2;
  static constexpr int column_at(int position) { return position; }
};

}  // namespace latentkv::detail::gpu
