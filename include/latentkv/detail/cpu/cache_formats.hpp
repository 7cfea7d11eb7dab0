// All that the CPU kernel knows about individual cache formats. A format needs one case in each of
// two switches, which have no default so that -Wswitch names a missing format:
//
//   dequantise_row      the vector dequantiser to f32, for `exact` precision and for gathers
//   with_int16_readers  the readers for `fast` precision; GenericReader works for any format
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "latentkv/cache/format.hpp"
#include "latentkv/detail/cache/row_codec.hpp"
#include "latentkv/detail/cpu/int16_readers.hpp"
#include "latentkv/detail/cpu/row_io.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

static_assert(kQ8BlockValues % kVecPairLanes == 0, "a vector pair must not straddle two scales");

/// Describes a plain array of f32, f16 or bf16 as a row in the cache format of the same type.
inline RowView array_row(const void* data, DType type, int width) {
  const CacheFormat half_format = type == DType::f16 ? CacheFormat::f16 : CacheFormat::bf16;
  const CacheFormat format = type == DType::f32 ? CacheFormat::f32 : half_format;
  return {static_cast<const std::byte*>(data), format, 1, width};
}

template <class Writer>
LATENTKV_INLINE void dequantise_fp8_block(const RowView& row, Writer& writer) {
  const std::byte* const scales = row.data + fp8_block_scales_offset(row.width);
  for (int begin = 0; begin < row.width; begin += kFp8BlockValues) {
    const int end = std::min(begin + kFp8BlockValues, row.width);
    const auto scale = read_unaligned<float>(scales, begin / kFp8BlockValues);
    dequantise_elements<DType::fp8_e4m3>(row.data, begin, end, scale, writer);
  }
}

template <class Writer>
LATENTKV_INLINE void dequantise_q8_0(const RowView& row, Writer& writer) {
  const std::byte* block = row.data;
  for (int begin = 0; begin < row.width; begin += kQ8BlockValues, block += kQ8BlockBytes) {
    const F32 scale = splat_f16(read_unaligned<std::uint16_t>(block));
    LATENTKV_UNROLL
    for (int column = 0; column < kQ8BlockValues; column += kVecPairLanes) {
      writer.write(load_i8(block + kQ8ScaleBytes + column) * scale);
    }
  }
}

template <class Writer>
LATENTKV_INLINE void dequantise_q16(const RowView& row, Writer& writer) {
  const F32 scale = splat(read_unaligned<float>(row.data));
  for (std::ptrdiff_t column = 0; column < row.width; column += kVecPairLanes) {
    writer.write(load_i16(row.data + kQ16ScaleBytes + 2 * column) * scale);
  }
}

/// Reads fp8_v4 or mxfp8, whose blocks of E4M3 codes have E8M0 scales.
template <CacheFormat Format, class Writer>
LATENTKV_INLINE void dequantise_e8m0_blocks(const RowView& row, Writer& writer) {
  constexpr int kBlock = values_per_scale(Format, 0);
  const int quantised = quantised_columns(Format, row.width);
  for (int begin = 0; begin < quantised; begin += kBlock) {
    const float scale = load_scale(Format, row.scales, begin / kBlock);
    dequantise_elements<DType::fp8_e4m3>(row.data + begin, 0, kBlock, scale, writer);
  }
  if constexpr (Format == CacheFormat::fp8_v4) {
    dequantise_elements<DType::bf16>(row.data + quantised, 0, kV4BlockValues, 1, writer);
  }
}

/// For each byte of two E2M1 codes, the two f16 values that they stand for.
inline constexpr auto kE2m1PairsAsF16 = [] {
  std::array<std::uint32_t, 256> pairs{};
  for (std::uint32_t codes = 0; codes < pairs.size(); ++codes) {
    pairs[codes] = float_to_f16(e2m1_to_float(codes % 16)) |
                   std::uint32_t{float_to_f16(e2m1_to_float(codes / 16))} << 16;
  }
  return pairs;
}();

template <class Writer>
LATENTKV_INLINE void dequantise_nvfp4(const RowView& row, Writer& writer) {
  // A vector load has to wait for the small stores that it reads, so many are made at once.
  constexpr int kSegmentValues = 256;
  std::uint32_t halves[kSegmentValues / 2];
  const auto scale_at = [&](int column) {
    return load_scale(CacheFormat::nvfp4, row.scales, column / kNvfp4BlockValues);
  };
  for (int begin = 0; begin < row.width; begin += kSegmentValues) {
    const int count = std::min(kSegmentValues, row.width - begin);
    for (int pair = 0; pair < count / 2; ++pair) {
      halves[pair] = kE2m1PairsAsF16[read_unaligned<std::uint8_t>(row.data, begin / 2 + pair)];
    }
    for (int column = 0; column < count; column += kVecPairLanes) {
      const VecPair codes = load_f16(reinterpret_cast<const std::byte*>(halves + column / 2));
      writer.write(VecPair{codes.low * splat(scale_at(begin + column)),
                           codes.high * splat(scale_at(begin + column + kLanes))});
    }
  }
}

/// Dequantises the row to f32 and passes it to `writer.write` a vector pair at a time. The last
/// vector pair is padded with zeros.
template <class Writer>
LATENTKV_INLINE void dequantise_row(const RowView& row, Writer& writer) {
  if (row.data == nullptr) {
    for (int column = 0; column < row.width; column += kVecPairLanes) {
      writer.write(VecPair{splat(0.0F), splat(0.0F)});
    }
    return;
  }
  switch (row.format) {
    case CacheFormat::f32:
      return dequantise_elements<DType::f32>(row.data, 0, row.width, 1, writer);
    case CacheFormat::f16:
      return dequantise_elements<DType::f16>(row.data, 0, row.width, 1, writer);
    case CacheFormat::bf16:
      return dequantise_elements<DType::bf16>(row.data, 0, row.width, 1, writer);
    case CacheFormat::fp8:
      return dequantise_elements<DType::fp8_e4m3>(row.data, 0, row.width, row.fp8_scale, writer);
    case CacheFormat::fp8_fnuz:
      return dequantise_elements<DType::fp8_e4m3fnuz>(row.data, 0, row.width, row.fp8_scale,
                                                      writer);
    case CacheFormat::fp8_block: return dequantise_fp8_block(row, writer);
    case CacheFormat::q8_0: return dequantise_q8_0(row, writer);
    case CacheFormat::q16: return dequantise_q16(row, writer);
    case CacheFormat::fp8_v4: return dequantise_e8m0_blocks<CacheFormat::fp8_v4>(row, writer);
    case CacheFormat::fp8_row:
      return dequantise_elements<DType::fp8_e4m3>(row.data, 0, row.width,
                                                  read_unaligned<float>(row.scales), writer);
    case CacheFormat::mxfp8: return dequantise_e8m0_blocks<CacheFormat::mxfp8>(row, writer);
    case CacheFormat::nvfp4: return dequantise_nvfp4(row, writer);
  }
}

/// Dequantises the row into whole vector pairs that start `vec_pair_stride` floats apart.
inline void dequantise_vec_pairs(const RowView& row, float* vec_pairs,
                                 std::ptrdiff_t vec_pair_stride) {
  struct StridedWriter {
    float* next;
    std::ptrdiff_t stride;

    LATENTKV_INLINE void write(const VecPair& vec_pair) {
      store(next, vec_pair);
      next += stride;
    }
  } writer{vec_pairs, vec_pair_stride};
  dequantise_row(row, writer);
}

#if LATENTKV_HAS_INT16_GEMM

/// Reads any format at any width, by dequantising the row into the buffer and padding it if needed.
struct GenericReader : FloatReader<DType::f32> {
  static GenericReader open(const RowView& row, float* buffer) {
    if (row.data == nullptr) return {{{}, 0}};
    if (row.format == CacheFormat::f32 && row.width % kVecPairLanes == 0) {
      return {FloatReader::open(row, buffer)};
    }
    dequantise_vec_pairs(row, buffer, kVecPairLanes);
    return {{decltype(blocks)::at(buffer), ceil_div(row.width, kVecPairLanes)}};
  }
};

/// Where an FP8 format keeps its scales.
enum class Fp8Scaling {
  per_cache,  ///< RowView::fp8_scale applies to every value.
  per_block,  ///< The row stores one f32 for each kFp8BlockValues, at fp8_block_scales_offset.
};

/// Reads either FP8 type. While summing the squares, `open` converts the row to f16 in the buffer,
/// followed by one scale for each block of kFp8BlockValues.
template <DType Type, Fp8Scaling Scaling>
struct Fp8Reader {
  static constexpr bool kPrequantised = false;
  static constexpr std::size_t kBlockVecPairs = kFp8BlockValues / kVecPairLanes;

  FloatReader<DType::f16> halves;
  float* scales;
  int vec_pairs;
  RowSquares row_squares;

  LATENTKV_INLINE static Fp8Reader open(const RowView row, float* buffer) {
    float* const scales = buffer + row.width / 2;
    if (row.data == nullptr) {
      std::fill_n(scales, ceil_div(row.width, kFp8BlockValues), 0.0F);
      return {{{}, 0}, scales, 0, {splat(0.0F), splat(0.0F)}};
    }
    const std::size_t vec_pairs = stored_vec_pairs(row);
    const std::byte* const stored_scales = row.data + fp8_block_scales_offset(row.width);
    VecPair acc{splat(0.0F), splat(0.0F)};
    for (int block = 0; block * kBlockVecPairs < vec_pairs; ++block) {
      const float scale = Scaling == Fp8Scaling::per_block
                              ? read_unaligned<float>(stored_scales, block)
                              : row.fp8_scale;
      const F32 factor = splat(scales[block] = scale * ElementLoader<Type>::kLoadScale);
      const VecPair squares =
          convert_block(row.data, block * kBlockVecPairs,
                        std::min((block + 1) * kBlockVecPairs, vec_pairs), buffer);
      acc = multiply_add(squares * factor, factor, acc);
    }
    return {.halves = {decltype(halves.blocks)::at(buffer), stored_vec_pairs(row)},
            .scales = scales,
            .vec_pairs = stored_vec_pairs(row),
            .row_squares = RowSquares::of(acc)};
  }

  /// Converts vector pairs [begin, end) to f16 in `buffer`, and returns the per-lane sums of their
  /// squares.
  LATENTKV_INLINE static VecPair convert_block(const std::byte* data, std::size_t begin,
                                               std::size_t end, float* buffer) {
    VecPair squares{splat(0.0F), splat(0.0F)};
    for (std::size_t vec_pair = begin; vec_pair < end; ++vec_pair) {
      const auto converted = Type == DType::fp8_e4m3
                                 ? e4m3_over_256_as_f16(data + vec_pair * kVecPairLanes)
                                 : e4m3fnuz_over_128_as_f16(data + vec_pair * kVecPairLanes);
      store(reinterpret_cast<std::int32_t*>(buffer + vec_pair * kLanes), I32(converted));
      squares = add_squares(convert_f16(converted), squares);
    }
    return squares;
  }

  LATENTKV_INLINE F32 scale(std::size_t vec_pair) const {
    return splat(scales[vec_pair / kBlockVecPairs]);
  }
  LATENTKV_INLINE VecPair operator[](std::size_t vec_pair) const {
    return halves[vec_pair] * scale(vec_pair);
  }
  LATENTKV_INLINE RowSquares sum_squares() const { return row_squares; }

  void set_inv_scale(float inv_scale) const {
    for (int block = 0; block * kBlockVecPairs < static_cast<std::size_t>(vec_pairs); ++block) {
      scales[block] *= inv_scale;
    }
  }

  LATENTKV_INLINE I32 words(std::size_t vec_pair, const float* dither) const {
    return quantise(halves[vec_pair], scale(vec_pair), dither + vec_pair * kVecPairLanes);
  }
};

/// Reads q8_0 in place. While summing the squares, `open` converts the blocks' scales to f32 in the
/// buffer.
struct Q8Reader {
  static constexpr bool kPrequantised = false;
  static constexpr std::size_t kBlockVecPairs = kQ8BlockValues / kVecPairLanes;

  BlockArray<kQ8BlockBytes> blocks;
  float* scales;
  int vec_pairs;
  RowSquares row_squares;

  LATENTKV_INLINE static Q8Reader open(const RowView& row, float* buffer) {
    const auto blocks = BlockArray<kQ8BlockBytes>::at(row.data);
    const std::size_t count = row.width / kQ8BlockValues;
    F32 acc = splat(0.0F);
    F32 max_scale_squared = splat(0.0F);
    for (std::size_t block = 0; block < count; ++block) {
      const F32 scale = splat_f16(read_unaligned<std::uint16_t>(blocks[block]));
      buffer[block] = scale[0];
      acc = multiply_add(to_f32(sum_squares_32_i8(blocks[block] + kQ8ScaleBytes)), scale * scale,
                         acc);
      max_scale_squared = maximum(max_scale_squared, scale * scale);
    }
    constexpr float kMaxCodeSquared = 128 * 128;
    return {blocks,
            buffer,
            stored_vec_pairs(row),
            {zip_halves(acc), max_scale_squared * splat(kMaxCodeSquared)}};
  }

  LATENTKV_INLINE F32 scale(std::size_t vec_pair) const {
    return splat(scales[vec_pair / kBlockVecPairs]);
  }
  LATENTKV_INLINE VecPair load_int8(std::size_t vec_pair) const {
    return load_i8(blocks[vec_pair / kBlockVecPairs] + kQ8ScaleBytes +
                   vec_pair % kBlockVecPairs * kVecPairLanes);
  }

  LATENTKV_INLINE VecPair operator[](std::size_t vec_pair) const {
    return load_int8(vec_pair) * scale(vec_pair);
  }
  LATENTKV_INLINE RowSquares sum_squares() const { return row_squares; }

  void set_inv_scale(float inv_scale) const {
    for (std::size_t block = 0; block < vec_pairs / kBlockVecPairs; ++block) {
      scales[block] *= inv_scale;
    }
  }

  LATENTKV_INLINE I32 words(std::size_t vec_pair, const float* dither) const {
    return quantise(load_int8(vec_pair), scale(vec_pair), dither + vec_pair * kVecPairLanes);
  }
};

/// Reads q16, which already holds int16 values and their scale, and so takes one pass.
struct Q16Reader {
  static constexpr bool kPrequantised = true;

  BlockArray<kVecPairLanes * sizeof(std::int16_t)> blocks;
  float scale;

  static Q16Reader open(const RowView& row, float* /*buffer*/) {
    if (row.data == nullptr) return {{}, 0.0F};
    return {decltype(blocks)::at(row.data + kQ16ScaleBytes), read_unaligned<float>(row.data)};
  }

  LATENTKV_INLINE I32 words(std::size_t vec_pair, const float* /*dither*/) const {
    return load_i16_words(blocks[vec_pair]);
  }
};

/// Calls visit(Int16Readers<...>{}) with the readers of `format`, for rows of whole vector pairs.
/// The rope reader is the one for rope_format(format).
template <class Visit>
LATENTKV_INLINE void with_int16_readers(CacheFormat format, const Visit& visit) {
  switch (format) {
    case CacheFormat::f32:
    case CacheFormat::fp8_v4:
    case CacheFormat::fp8_row:
    case CacheFormat::mxfp8:
    case CacheFormat::nvfp4: return visit(Int16Readers<GenericReader>{});
    case CacheFormat::f16: return visit(Int16Readers<FloatReader<DType::f16>>{});
    case CacheFormat::bf16: return visit(Int16Readers<FloatReader<DType::bf16>>{});
    case CacheFormat::fp8:
      return visit(Int16Readers<Fp8Reader<DType::fp8_e4m3, Fp8Scaling::per_cache>>{});
    case CacheFormat::fp8_fnuz:
      return visit(Int16Readers<Fp8Reader<DType::fp8_e4m3fnuz, Fp8Scaling::per_cache>>{});
    case CacheFormat::fp8_block:
      return visit(Int16Readers<Fp8Reader<DType::fp8_e4m3, Fp8Scaling::per_block>,
                                FloatReader<DType::bf16>>{});
    case CacheFormat::q8_0: return visit(Int16Readers<Q8Reader>{});
    case CacheFormat::q16: return visit(Int16Readers<Q16Reader>{});
  }
}

#endif

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
