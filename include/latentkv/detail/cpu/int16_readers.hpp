// Readers that quantise one part of a stored row to int16. A row is read twice, first for its scale
// and then for its quantised values: converting it twice costs less than storing it in f32 between
// the passes.
//
// A reader provides:
//
//   open(row, buffer)         takes a StoredRow of whole chunks, and room for that row in f32
//   chunks                    the number of chunks; 0 for a null row, which reads as zeros
//   [chunk]                   the dequantised values
//   sum_squares()             the per-lane sums of the values' squares
//   set_inv_scale(inv_scale)  called once; after it, only `quants` may be called
//   quants(chunk)             floats whose low 16 bits are round(value * inv_scale)
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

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

inline int stored_chunks(const StoredRow& row) {
  return row.data == nullptr ? 0 : row.width / kChunk;
}

LATENTKV_INLINE Chunk add_squares(const Chunk& values, const Chunk& acc) {
  return {multiply_add(values.low, values.low, acc.low),
          multiply_add(values.high, values.high, acc.high)};
}

LATENTKV_INLINE Chunk quantise(const Chunk& values, F32 inv_scale) {
  return multiply_add(values, inv_scale, Chunk{splat(kRoundingOffset), splat(kRoundingOffset)});
}

/// Reads f32, f16 or bf16 in place.
template <DType Type>
struct FloatReader {
  BlockArray<kChunk * ElementLoader<Type>::kBytes> blocks;
  int chunks;
  float inv_scale = 0.0F;

  LATENTKV_INLINE static FloatReader open(const StoredRow& row, float* /*buffer*/) {
    return {decltype(blocks)::at(row.data), stored_chunks(row)};
  }

  LATENTKV_INLINE Chunk operator[](std::size_t chunk) const {
    return ElementLoader<Type>::load(blocks[chunk]);
  }

  LATENTKV_INLINE F32 sum_squares() const {
    // Two sets of accumulators hide the FMA latency.
    Chunk even{splat(0.0F), splat(0.0F)};
    Chunk odd{splat(0.0F), splat(0.0F)};
    for (int chunk = 1; chunk < chunks; chunk += 2) {
      even = add_squares((*this)[chunk - 1], even);
      odd = add_squares((*this)[chunk], odd);
    }
    if (chunks % 2 != 0) even = add_squares((*this)[chunks - 1], even);
    return (even.low + even.high) + (odd.low + odd.high);
  }

  void set_inv_scale(float value) { inv_scale = value; }
  LATENTKV_INLINE Chunk quants(std::size_t chunk) const {
    return quantise((*this)[chunk], splat(inv_scale));
  }
};

/// Reads any format at any width, by dequantising the row into the buffer and padding it.
struct GenericReader : FloatReader<DType::f32> {
  static GenericReader open(const StoredRow& row, float* buffer) {
    if (row.data == nullptr) return {{{}, 0}};
    dequantise_chunks(row, buffer, kChunk);
    return {{decltype(blocks)::at(buffer), ceil_div(row.width, kChunk)}};
  }
};

/// Reads either FP8 type. While summing the squares, `open` converts the row to f16 in the buffer,
/// followed by one scale for each block of kFp8BlockValues.
template <DType Type>
struct Fp8Reader {
  static constexpr std::size_t kBlockChunks = kFp8BlockValues / kChunk;

  FloatReader<DType::f16> halves;
  float* scales;
  int chunks;
  F32 lane_squares;

  LATENTKV_INLINE static Fp8Reader open(const StoredRow row, float* buffer) {
    float* const scales = buffer + row.width / 2;
    if (row.data == nullptr) {
      std::fill_n(scales, ceil_div(row.width, kFp8BlockValues), 0.0F);
      return {{{}, 0}, scales, 0, splat(0.0F)};
    }
    const std::size_t chunks = stored_chunks(row);
    const std::byte* const stored_scales = row.data + fp8_block_scales_offset(row.width);
    F32 acc = splat(0.0F);
    for (int block = 0; block * kBlockChunks < chunks; ++block) {
      const float scale = row.format == CacheFormat::fp8_block
                              ? read_unaligned<float>(stored_scales, block)
                              : row.fp8_scale;
      const F32 factor = splat(scales[block] = scale * ElementLoader<Type>::kLoadScale);
      const F32 squares = convert_block(row.data, block * kBlockChunks,
                                        std::min((block + 1) * kBlockChunks, chunks), buffer);
      acc = multiply_add(squares * factor, factor, acc);
    }
    return {.halves = {decltype(halves.blocks)::at(buffer), stored_chunks(row)},
            .scales = scales,
            .chunks = stored_chunks(row),
            .lane_squares = acc};
  }

  /// Converts chunks [begin, end) to f16 in `buffer`, and returns the per-lane sums of their
  /// squares.
  LATENTKV_INLINE static F32 convert_block(const std::byte* data, std::size_t begin,
                                           std::size_t end, float* buffer) {
    Chunk squares{splat(0.0F), splat(0.0F)};
    for (std::size_t chunk = begin; chunk < end; ++chunk) {
      const auto converted = Type == DType::fp8_e4m3
                                 ? e4m3_over_256_as_f16(data + chunk * kChunk)
                                 : e4m3fnuz_over_128_as_f16(data + chunk * kChunk);
      store(reinterpret_cast<std::int32_t*>(buffer + chunk * kLanes), I32(converted));
      squares = add_squares(convert_f16(converted), squares);
    }
    return squares.low + squares.high;
  }

  LATENTKV_INLINE F32 scale(std::size_t chunk) const { return splat(scales[chunk / kBlockChunks]); }
  LATENTKV_INLINE Chunk operator[](std::size_t chunk) const { return halves[chunk] * scale(chunk); }
  LATENTKV_INLINE F32 sum_squares() const { return lane_squares; }

  void set_inv_scale(float inv_scale) const {
    for (int block = 0; block * kBlockChunks < static_cast<std::size_t>(chunks); ++block) {
      scales[block] *= inv_scale;
    }
  }

  LATENTKV_INLINE Chunk quants(std::size_t chunk) const {
    return quantise(halves[chunk], scale(chunk));
  }
};

/// Reads q8_0 in place. While summing the squares, `open` converts the blocks' scales to f32 in the
/// buffer.
struct Q8Reader {
  static constexpr std::size_t kBlockChunks = kQ8BlockValues / kChunk;

  BlockArray<kQ8BlockBytes> blocks;
  float* scales;
  int chunks;
  F32 lane_squares;

  LATENTKV_INLINE static Q8Reader open(const StoredRow& row, float* buffer) {
    const auto blocks = BlockArray<kQ8BlockBytes>::at(row.data);
    const std::size_t count = row.width / kQ8BlockValues;
    F32 acc = splat(0.0F);
    for (std::size_t block = 0; block < count; ++block) {
      const F32 scale = splat_f16(read_unaligned<std::uint16_t>(blocks[block]));
      buffer[block] = scale[0];
      acc = multiply_add(to_f32(sum_squares_32_i8(blocks[block] + kQ8ScaleBytes)), scale * scale,
                         acc);
    }
    return {blocks, buffer, stored_chunks(row), acc};
  }

  LATENTKV_INLINE F32 scale(std::size_t chunk) const { return splat(scales[chunk / kBlockChunks]); }
  LATENTKV_INLINE Chunk load_int8(std::size_t chunk) const {
    return load_i8(blocks[chunk / kBlockChunks] + kQ8ScaleBytes + chunk % kBlockChunks * kChunk);
  }

  LATENTKV_INLINE Chunk operator[](std::size_t chunk) const {
    return load_int8(chunk) * scale(chunk);
  }
  LATENTKV_INLINE F32 sum_squares() const { return lane_squares; }

  void set_inv_scale(float inv_scale) const {
    for (std::size_t block = 0; block < chunks / kBlockChunks; ++block) {
      scales[block] *= inv_scale;
    }
  }

  LATENTKV_INLINE Chunk quants(std::size_t chunk) const {
    return quantise(load_int8(chunk), scale(chunk));
  }
};

/// Reads q16, which already holds int16 values and their scale, and so takes one pass.
struct Q16Reader {
  BlockArray<kChunk * sizeof(std::int16_t)> blocks;
  float scale;

  static Q16Reader open(const StoredRow& row, float* /*buffer*/) {
    if (row.data == nullptr) return {{}, 0.0F};
    return {decltype(blocks)::at(row.data + kQ16ScaleBytes), read_unaligned<float>(row.data)};
  }

  void set_inv_scale(float /*inv_scale*/) const {}
  LATENTKV_INLINE Chunk quants(std::size_t chunk) const { return load_i16_bits(blocks[chunk]); }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
