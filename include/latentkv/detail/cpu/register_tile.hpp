// The microkernel of every GEMM: broadcast scalars times vectors, accumulated in registers.
#pragma once

#include <cstddef>

#include "latentkv/detail/simd/simd.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The number of scalars in a tile that is two vectors wide. The accumulators take three quarters
/// of the registers; the rest hold the two vectors, the broadcast and one temporary.
inline constexpr int kMr = kRegisters * 3 / 8;

/// A `Word` is four bytes of an operand: one f32, or a pair of int16.
template <class Word, int Mr, int Vectors>
struct RegisterTile {
  using Vector = decltype(splat(Word{}));

  Vector acc[Mr][Vectors];

  LATENTKV_INLINE RegisterTile() {
    LATENTKV_UNROLL
    for (int scalar = 0; scalar < Mr; ++scalar) {
      LATENTKV_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        acc[scalar][vector] = splat(Word{});
      }
    }
  }

  /// acc[s][v] += scalars[s * scalar_stride] * the vector at vectors[v * vector_stride]
  LATENTKV_INLINE void add(const Word* scalars, std::ptrdiff_t scalar_stride, const Word* vectors,
                           std::ptrdiff_t vector_stride) {
    Vector loaded[Vectors];
    LATENTKV_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      loaded[vector] = load(vectors + vector * vector_stride);
    }
    add(scalars, scalar_stride, loaded);
  }

  /// acc[s][v] += scalars[s * scalar_stride] * loaded[v]
  LATENTKV_INLINE void add(const Word* scalars, std::ptrdiff_t scalar_stride,
                           const Vector (&loaded)[Vectors]) {
    LATENTKV_UNROLL
    for (int scalar = 0; scalar < Mr; ++scalar) {
      const Vector broadcast = splat(scalars[scalar * scalar_stride]);
      LATENTKV_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        acc[scalar][vector] = multiply_add(broadcast, loaded[vector], acc[scalar][vector]);
      }
    }
  }

  /// Adds each acc[s] to the floats at rows[s * stride].
  LATENTKV_INLINE void add_to(float* rows, std::ptrdiff_t stride) const {
    LATENTKV_UNROLL
    for (int scalar = 0; scalar < Mr; ++scalar, rows += stride) {
      LATENTKV_UNROLL
      for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
        store(rows + vector * kLanes, load(rows + vector * kLanes) + acc[scalar][vector]);
      }
    }
  }
};

template <int N>
struct IntConstant {
  static constexpr int kValue = N;
};

/// Calls visit(IntConstant<count>{}), for a run-time `count` from 1 to Max.
template <int Max, class Visit>
LATENTKV_INLINE void dispatch_count(int count, const Visit& visit) {
  if constexpr (Max > 1) {
    if (count < Max) return dispatch_count<Max - 1>(count, visit);
  }
  visit(IntConstant<Max>{});
}

/// The size of the next register tile when `remaining` rows go into tiles of at most `max_size`. A
/// small last tile would have too few accumulators to hide the FMA latency, so the last two tiles
/// are balanced instead.
constexpr int next_tile_size(int remaining, int max_size) {
  if (remaining <= max_size) return remaining;
  return remaining < max_size + max_size * 2 / 3 ? (remaining + 1) / 2 : max_size;
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
