// The interface and the building blocks of the readers that quantise one part of a stored row to
// int16. The readers of individual formats are in cache_formats.hpp.
//
// A row is read twice, first for its scale and then for its quantised values: converting it twice
// costs less than storing it in f32 between the passes. A reader provides:
//
//   kPrequantised             whether the row is stored as int16 with its scale
//   open(row, buffer)         takes a StoredRow of whole Vec2s, and room for that row in f32
//   set_inv_scale(inv_scale)  called once; after it, only `quants` may be called
//   quants(vec2)              floats whose low 16 bits are round(value * inv_scale)
//
// A prequantised reader also has the member `scale`. Every other reader has:
//
//   vec2s                     the number of Vec2s; 0 for a null row, which reads as zeros
//   [vec2]                    the dequantised values
//   sum_squares()             a vector whose lanes add up to the row's squared norm
//   kSquaresPerLane           whether lane i of sum_squares() covers just lane i of the Vec2s
#pragma once

#include <cstddef>

#include "latentkv/detail/cpu/row_io.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// A row as an array of blocks, each `Bytes` long.
template <std::ptrdiff_t Bytes>
struct BlockArray {
  static constexpr std::byte kZeros[Bytes] = {};

  const std::byte* data = kZeros;
  std::ptrdiff_t stride = 0;

  /// A null `data` reads as zeros.
  static BlockArray at(const void* data) {
    return data == nullptr ? BlockArray{} : BlockArray{static_cast<const std::byte*>(data), Bytes};
  }

  const std::byte* operator[](std::size_t index) const { return data + index * stride; }
};

inline int stored_vec2s(const StoredRow& row) {
  return row.data == nullptr ? 0 : row.width / kVec2Lanes;
}

LATENTKV_INLINE Vec2 add_squares(const Vec2& values, const Vec2& acc) {
  return {multiply_add(values.low, values.low, acc.low),
          multiply_add(values.high, values.high, acc.high)};
}

LATENTKV_INLINE Vec2 quantise(const Vec2& values, F32 inv_scale) {
  return multiply_add(values, inv_scale, Vec2{splat(kRoundingOffset), splat(kRoundingOffset)});
}

/// Reads f32, f16 or bf16 in place.
template <DType Type>
struct FloatReader {
  static constexpr bool kPrequantised = false;
  static constexpr bool kSquaresPerLane = true;

  BlockArray<kVec2Lanes * ElementLoader<Type>::kBytes> blocks;
  int vec2s;
  float inv_scale = 0.0F;

  LATENTKV_INLINE static FloatReader open(const StoredRow& row, float* /*buffer*/) {
    return {decltype(blocks)::at(row.data), stored_vec2s(row)};
  }

  LATENTKV_INLINE Vec2 operator[](std::size_t vec2) const {
    return ElementLoader<Type>::load(blocks[vec2]);
  }

  LATENTKV_INLINE F32 sum_squares() const {
    // Two sets of accumulators hide the FMA latency.
    Vec2 even{splat(0.0F), splat(0.0F)};
    Vec2 odd{splat(0.0F), splat(0.0F)};
    for (int vec2 = 1; vec2 < vec2s; vec2 += 2) {
      even = add_squares((*this)[vec2 - 1], even);
      odd = add_squares((*this)[vec2], odd);
    }
    if (vec2s % 2 != 0) even = add_squares((*this)[vec2s - 1], even);
    return (even.low + even.high) + (odd.low + odd.high);
  }

  void set_inv_scale(float value) { inv_scale = value; }
  LATENTKV_INLINE Vec2 quants(std::size_t vec2) const {
    return quantise((*this)[vec2], splat(inv_scale));
  }
};

/// The readers of one cache format: one for the key and value parts, one for the rope part.
template <class Reader, class RopeReader = Reader>
struct Int16Readers {};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
