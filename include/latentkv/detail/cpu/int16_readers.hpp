// Readers that turn one part of a stored row into int16 codes. A row is read twice, for its scale
// and then for its codes: converting it twice costs less than storing it in f32 between.
//
// A reader is made from an EncodedRow of whole chunks, and a buffer with room for the row in f32.
//
//   chunks                  how many there are; 0 for a null row, which reads as zeros
//   [chunk]                 the values
//   squares()               the sums of their squares in each lane
//   set_inverse(inverse)    once; after it, only `codes` may be called
//   codes(chunk)            floats whose low 16 bits are round(value * inverse)
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/row_io.hpp"

#if LATENTKV_HAS_INT16_PRODUCTS

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The pieces of a row, each `Bytes` long.
template <std::ptrdiff_t Bytes>
struct Pieces {
  static constexpr std::byte kZeros[Bytes] = {};

  const std::byte* data = kZeros;
  std::ptrdiff_t stride = 0;

  /// Null gives zeros.
  static Pieces at(const void* data) {
    return data == nullptr ? Pieces{} : Pieces{static_cast<const std::byte*>(data), Bytes};
  }

  const std::byte* operator[](std::size_t index) const { return data + index * stride; }
};

inline int stored_chunks(const EncodedRow& row) {
  return row.data == nullptr ? 0 : row.width / kChunk;
}

LATENTKV_INLINE Chunk add_squares(const Chunk& values, const Chunk& sums) {
  return {multiply_add(values.low, values.low, sums.low),
          multiply_add(values.high, values.high, sums.high)};
}

LATENTKV_INLINE Chunk quantise(const Chunk& values, F32 inverse) {
  return multiply_add(values, inverse, Chunk{splat(kRoundingOffset), splat(kRoundingOffset)});
}

/// f32, f16 or bf16, where it lies.
template <DType Type>
struct FloatReader {
  Pieces<kChunk * Elements<Type>::kBytes> pieces;
  int chunks;
  float inverse = 0.0F;

  LATENTKV_INLINE static FloatReader open(const EncodedRow& row, float* /*buffer*/) {
    return {decltype(pieces)::at(row.data), stored_chunks(row)};
  }

  LATENTKV_INLINE Chunk operator[](std::size_t chunk) const {
    return Elements<Type>::load(pieces[chunk]);
  }

  LATENTKV_INLINE F32 squares() const {
    // Two sets of sums hide the latency of adding.
    Chunk even{splat(0.0F), splat(0.0F)};
    Chunk odd{splat(0.0F), splat(0.0F)};
    for (int chunk = 1; chunk < chunks; chunk += 2) {
      even = add_squares((*this)[chunk - 1], even);
      odd = add_squares((*this)[chunk], odd);
    }
    if (chunks % 2 != 0) even = add_squares((*this)[chunks - 1], even);
    return (even.low + even.high) + (odd.low + odd.high);
  }

  void set_inverse(float value) { inverse = value; }
  LATENTKV_INLINE Chunk codes(std::size_t chunk) const {
    return quantise((*this)[chunk], splat(inverse));
  }
};

/// Any format, and any width: the row is decoded into the buffer and padded.
struct DecodingReader : FloatReader<DType::f32> {
  static DecodingReader open(const EncodedRow& row, float* buffer) {
    if (row.data == nullptr) return {{{}, 0}};
    decode_chunks(row, buffer, kChunk);
    return {{decltype(pieces)::at(buffer), ceil_div(row.width, kChunk)}};
  }
};

/// FP8 of either type. On the way to the squares the codes are widened to f16 in the buffer,
/// followed by a factor for each run of kFp8BlockValues.
template <DType Type>
struct Fp8Reader {
  static constexpr std::size_t kRunChunks = kFp8BlockValues / kChunk;

  FloatReader<DType::f16> halves;
  float* factors;
  int chunks;
  F32 sums;

  LATENTKV_INLINE static Fp8Reader open(const EncodedRow row, float* buffer) {
    float* const factors = buffer + row.width / 2;
    if (row.data == nullptr) {
      std::fill_n(factors, ceil_div(row.width, kFp8BlockValues), 0.0F);
      return {{{}, 0}, factors, 0, splat(0.0F)};
    }
    const std::size_t chunks = stored_chunks(row);
    const std::byte* const scales = row.data + fp8_block_scales_offset(row.width);
    F32 sums = splat(0.0F);
    for (int run = 0; run * kRunChunks < chunks; ++run) {
      const float scale =
          row.format == CacheFormat::fp8_block ? read_unaligned<float>(scales, run) : row.fp8_scale;
      const F32 factor = splat(factors[run] = scale * Elements<Type>::kUnit);
      const F32 squares =
          widen(row.data, run * kRunChunks, std::min((run + 1) * kRunChunks, chunks), buffer);
      sums = multiply_add(squares * factor, factor, sums);
    }
    return {{decltype(halves.pieces)::at(buffer), stored_chunks(row)},
            factors,
            stored_chunks(row),
            sums};
  }

  /// Returns the sums of the widened codes' squares.
  LATENTKV_INLINE static F32 widen(const std::byte* codes, std::size_t begin, std::size_t end,
                                   float* buffer) {
    Chunk squares{splat(0.0F), splat(0.0F)};
    for (std::size_t chunk = begin; chunk < end; ++chunk) {
      const auto widened = Type == DType::fp8_e4m3
                               ? e4m3_over_256_as_f16(codes + chunk * kChunk)
                               : e4m3fnuz_over_128_as_f16(codes + chunk * kChunk);
      store(reinterpret_cast<std::int32_t*>(buffer + chunk * kLanes), I32(widened));
      squares = add_squares(widen_f16(widened), squares);
    }
    return squares.low + squares.high;
  }

  LATENTKV_INLINE F32 factor(std::size_t chunk) const { return splat(factors[chunk / kRunChunks]); }
  LATENTKV_INLINE Chunk operator[](std::size_t chunk) const {
    return halves[chunk] * factor(chunk);
  }
  LATENTKV_INLINE F32 squares() const { return sums; }

  void set_inverse(float inverse) const {
    for (int run = 0; run * kRunChunks < static_cast<std::size_t>(chunks); ++run) {
      factors[run] *= inverse;
    }
  }

  LATENTKV_INLINE Chunk codes(std::size_t chunk) const {
    return quantise(halves[chunk], factor(chunk));
  }
};

/// q8_0, where it lies. The blocks' scales are widened into the buffer on the way to the squares.
struct Q8Reader {
  static constexpr std::size_t kBlockChunks = kQ8BlockValues / kChunk;

  Pieces<kQ8BlockBytes> blocks;
  float* scales;
  int chunks;
  F32 sums;

  LATENTKV_INLINE static Q8Reader open(const EncodedRow& row, float* buffer) {
    const auto blocks = Pieces<kQ8BlockBytes>::at(row.data);
    const std::size_t count = row.width / kQ8BlockValues;
    F32 sums = splat(0.0F);
    for (std::size_t block = 0; block < count; ++block) {
      const F32 scale = splat_f16(read_unaligned<std::uint16_t>(blocks[block]));
      buffer[block] = scale[0];
      sums = multiply_add(to_f32(squares_of_32_i8(blocks[block] + kQ8ScaleBytes)), scale * scale,
                          sums);
    }
    return {blocks, buffer, stored_chunks(row), sums};
  }

  LATENTKV_INLINE F32 scale(std::size_t chunk) const { return splat(scales[chunk / kBlockChunks]); }
  LATENTKV_INLINE Chunk integers(std::size_t chunk) const {
    return load_i8(blocks[chunk / kBlockChunks] + kQ8ScaleBytes + chunk % kBlockChunks * kChunk);
  }

  LATENTKV_INLINE Chunk operator[](std::size_t chunk) const {
    return integers(chunk) * scale(chunk);
  }
  LATENTKV_INLINE F32 squares() const { return sums; }

  void set_inverse(float inverse) const {
    for (std::size_t block = 0; block < chunks / kBlockChunks; ++block) {
      scales[block] *= inverse;
    }
  }

  LATENTKV_INLINE Chunk codes(std::size_t chunk) const {
    return quantise(integers(chunk), scale(chunk));
  }
};

/// q16, which holds its codes and its step already, and so is read once.
struct Q16Reader {
  Pieces<kChunk * sizeof(std::int16_t)> pieces;
  float step;

  static Q16Reader open(const EncodedRow& row, float* /*buffer*/) {
    if (row.data == nullptr) return {{}, 0.0F};
    return {decltype(pieces)::at(row.data + kQ16ScaleBytes), read_unaligned<float>(row.data)};
  }

  void set_inverse(float /*inverse*/) const {}
  LATENTKV_INLINE Chunk codes(std::size_t chunk) const { return load_low_halves(pieces[chunk]); }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
