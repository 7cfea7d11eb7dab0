// The interface and the building blocks of the readers that quantise one part of a stored row to
// int16. The readers of individual formats are in cache_formats.hpp.
//
// A row is read twice, first for its scale and then for its quantised values: converting it twice
// costs less than storing it in f32 between the passes. A reader provides:
//
//   kPrequantised             whether the row is stored as int16 with its scale
//   open(row, buffer)         takes a RowView of whole vector pairs, and room for that row in f32
//   words(vec_pair, dither)   round(value * inv_scale + dither), in word order; `dither` has a
//                             number for each column of the row
//
// A prequantised reader also has the member `scale`. Every other reader has:
//
//   vec_pairs                 the number of vector pairs; 0 for a null row, which reads as zeros
//   [vec_pair]                the dequantised values
//   sum_squares()             the row's RowSquares
//   set_inv_scale(inv_scale)  called once; after it, only `words` may be called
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

inline int stored_vec_pairs(const RowView& row) {
  return row.data == nullptr ? 0 : row.width / kVecPairLanes;
}

struct RowSquares {
  F32 sums;  ///< Lanes 2i and 2i + 1 together cover those two lanes of all the row's vectors.
  F32 max;   ///< No element's square exceeds the largest lane.

  /// From the sums of the squares in each lane.
  LATENTKV_INLINE static RowSquares of(const VecPair& lanes) {
    return {lanes.low + lanes.high, maximum(lanes.low, lanes.high)};
  }
};

LATENTKV_INLINE I32 quantise(const VecPair& values, F32 inv_scale, const float* dither) {
  return round_to_words(multiply_add(values, inv_scale, load_vec_pair(dither)));
}

/// Reads f32, f16 or bf16 in place.
template <DType Type>
struct FloatReader {
  static constexpr bool kPrequantised = false;

  BlockArray<kVecPairLanes * ElementLoader<Type>::kBytes> blocks;
  int vec_pairs;
  float inv_scale = 0.0F;

  LATENTKV_INLINE static FloatReader open(const RowView& row, float* /*buffer*/) {
    return {decltype(blocks)::at(row.data), stored_vec_pairs(row)};
  }

  LATENTKV_INLINE VecPair operator[](std::size_t vec_pair) const {
    return ElementLoader<Type>::load(blocks[vec_pair]);
  }

  LATENTKV_INLINE RowSquares sum_squares() const {
    // Two sets of accumulators hide the FMA latency.
    VecPair even{splat(0.0F), splat(0.0F)};
    VecPair odd{splat(0.0F), splat(0.0F)};
    for (int vec_pair = 1; vec_pair < vec_pairs; vec_pair += 2) {
      even = add_squares((*this)[vec_pair - 1], even);
      odd = add_squares((*this)[vec_pair], odd);
    }
    if (vec_pairs % 2 != 0) even = add_squares((*this)[vec_pairs - 1], even);
    return RowSquares::of({even.low + odd.low, even.high + odd.high});
  }

  void set_inv_scale(float value) { inv_scale = value; }
  LATENTKV_INLINE I32 words(std::size_t vec_pair, const float* dither) const {
    return quantise((*this)[vec_pair], splat(inv_scale), dither + vec_pair * kVecPairLanes);
  }
};

/// The readers of one cache format: one for the key and value parts, one for the rope part.
template <class Reader, class RopeReader = Reader>
struct Int16Readers {};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
