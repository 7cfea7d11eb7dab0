// The one inner loop of every product: broadcast scalars times vectors, summed in registers.
#pragma once

#include <cstddef>

#include "latentkv/detail/simd/simd.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Scalars in a tile of two vectors. Its sums take three quarters of the registers; the rest hold
/// the two vectors, the broadcast and one product.
inline constexpr int kTileScalars = kRegisters * 3 / 8;

/// A `Word` is four bytes of an operand: one f32, or a pair of int16.
template <class Word, int Scalars, int Vectors>
struct RegisterTile {
  using Vector = decltype(splat(Word{}));

  Vector sums[Scalars][Vectors];

  LATENTKV_INLINE RegisterTile() {
    LATENTKV_UNROLL
    for (int scalar = 0; scalar < Scalars; ++scalar) {
      LATENTKV_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        sums[scalar][vector] = splat(Word{});
      }
    }
  }

  /// sums[s][v] += scalars[s * scalar_stride] * the vector at vectors[v * vector_stride]
  LATENTKV_INLINE void add(const Word* scalars, std::ptrdiff_t scalar_stride, const Word* vectors,
                           std::ptrdiff_t vector_stride) {
    Vector loaded[Vectors];
    LATENTKV_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      loaded[vector] = load(vectors + vector * vector_stride);
    }
    LATENTKV_UNROLL
    for (int scalar = 0; scalar < Scalars; ++scalar) {
      const Vector broadcast = splat(scalars[scalar * scalar_stride]);
      LATENTKV_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        sums[scalar][vector] = multiply_add(broadcast, loaded[vector], sums[scalar][vector]);
      }
    }
  }
};

template <int N>
struct Count {
  static constexpr int kValue = N;
};

/// Calls visit(Count<count>{}), for a run-time `count` from 1 to Max.
template <int Max, class Visit>
LATENTKV_INLINE void with_count(int count, const Visit& visit) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, visit);
  }
  visit(Count<Max>{});
}

/// The size of the next group when `remaining` items go into groups of at most `most`. Rather than
/// leave a small last group, with too few sums to hide their latency, the last two share evenly.
constexpr int next_group(int remaining, int most) {
  if (remaining <= most) return remaining;
  return remaining < most + most * 2 / 3 ? (remaining + 1) / 2 : most;
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
