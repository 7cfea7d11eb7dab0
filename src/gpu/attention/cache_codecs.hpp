// All that the MMA kernels know of the cache formats: how to load 16 bytes of a row at any
// alignment, and how to dequantise them. The SIMT kernel uses the scalar codecs instead.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gpu/unaligned.hpp"
#include "latentkv/detail/cache/row_codec.hpp"

namespace latentkv::detail::gpu {

/// Which of the codecs below reads a format. A format with none runs on the SIMT kernel.
enum class Codec { none, half, fp8, q8, q16, scale_plane };

constexpr Codec codec_of(CacheFormat format) {
  switch (format) {
    case CacheFormat::f32:
    case CacheFormat::fp8_row: return Codec::none;
    case CacheFormat::f16:
    case CacheFormat::bf16: return Codec::half;
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz:
    case CacheFormat::fp8_block: return Codec::fp8;
    case CacheFormat::q8_0: return Codec::q8;
    case CacheFormat::q16: return Codec::q16;
    case CacheFormat::fp8_v4:
    case CacheFormat::mxfp8:
    case CacheFormat::nvfp4: return Codec::scale_plane;
  }
  return Codec::none;
}

/// The 16-bit type of the MMA operands: the cache's own, where it stores one. Otherwise it is f16
/// for f16 queries, and for other queries bf16, which cannot overflow.
constexpr DType compute_type(CacheFormat format, DType queries) {
  switch (format) {
    case CacheFormat::f16: return DType::f16;
    case CacheFormat::bf16:
    case CacheFormat::fp8_block:
    case CacheFormat::fp8_row:
    case CacheFormat::fp8_v4:
    case CacheFormat::mxfp8:
    case CacheFormat::nvfp4: return DType::bf16;
    case CacheFormat::f32:
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz:
    case CacheFormat::q8_0:
    case CacheFormat::q16: break;
  }
  return queries == DType::f16 ? DType::f16 : DType::bf16;
}

/// Whether code * scale has more mantissa bits than a 16-bit float. Dropping them would be too
/// coarse for large logits, so the keys get a second tile that holds the rounding residual.
constexpr bool has_residual(CacheFormat format) {
  switch (format) {
    case CacheFormat::q8_0:
    case CacheFormat::q16: return true;
    case CacheFormat::f32:
    case CacheFormat::f16:
    case CacheFormat::bf16:
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz:
    case CacheFormat::fp8_block:
    case CacheFormat::fp8_row:
    case CacheFormat::fp8_v4:
    case CacheFormat::mxfp8:
    case CacheFormat::nvfp4: break;
  }
  return false;
}

/// Whether the format has one scale for the whole cache. That scale is applied to the logits and in
/// the epilogue, so the tiles hold exact codes.
constexpr bool defers_scale(CacheFormat format) {
  return has_cache_scale(format);
}

/// What the MMA kernel assumes of a format that it takes. Its rope part needs a codec too, with a
/// residual exactly if the key has one. Fp8Codec knows only E4M3 codes with one scale for the
/// cache, and the scales of fp8_block. ScalePlaneCodec knows three formats.
constexpr bool codecs_are_consistent(CacheFormat format) {
  const Codec codec = codec_of(format);
  const CacheFormat rope = rope_format(format);
  const bool is_known_fp8 = format == CacheFormat::fp8 || format == CacheFormat::fp8_fnuz ||
                            format == CacheFormat::fp8_block;
  const bool is_known_plane =
      format == CacheFormat::fp8_v4 || format == CacheFormat::mxfp8 || format == CacheFormat::nvfp4;
  return codec == Codec::none ||
         (codec_of(rope) != Codec::none && has_residual(rope) == has_residual(format) &&
          (codec != Codec::fp8 || is_known_fp8) && (codec != Codec::scale_plane || is_known_plane));
}
static_assert(std::all_of(kCacheFormats.begin(), kCacheFormats.end(), codecs_are_consistent));

/// Whether one MMA kernel can read a cache of each format in the same call.
constexpr bool codecs_compatible(CacheFormat first, CacheFormat second) {
  const auto is_exact_in_bf16 = [](CacheFormat format) {
    return format == CacheFormat::bf16 || codec_of(format) == Codec::scale_plane;
  };
  return first == second || (is_exact_in_bf16(first) && is_exact_in_bf16(second));
}

/// Sixteen stored bytes, and the bits of their scale. An all-zero QuantVec dequantises to zeros.
struct QuantVec {
  Vec16B codes;
  std::uint32_t scale;

  /// Word `index` of the first or second half.
  constexpr std::uint32_t word(int half, int index) const {
    // Selects between values, because selecting between addresses would spill `codes`.
    const std::uint32_t first = codes[index];
    const std::uint32_t second = codes[index + 2];
    return half == 0 ? first : second;
  }
};

// A codec's `read` loads the 16 bytes that start at value `first` of a part, whose width is a
// multiple of 16. They hold `kOutputVecs` times eight values. A quantised codec's `dequantise`
// converts eight of those values to f32.

template <class Gpu>
struct HalfCodec {
  static constexpr int kOutputVecs = 1;
  static constexpr bool kIsQuantised = false;

  static LATENTKV_DEVICE QuantVec read(const CachePart& /*part*/, PartAddress row, int first) {
    const int offset = 2 * first;
    return {Unaligned<Gpu>::vec(row.codes + offset), 0};
  }
};

template <class Gpu>
struct Fp8Codec {
  static constexpr int kOutputVecs = 2;
  static constexpr bool kIsQuantised = true;
  static constexpr bool kHasResidual = false;

  static LATENTKV_DEVICE QuantVec read(const CachePart& part, PartAddress row, int first) {
    QuantVec vec{Unaligned<Gpu>::vec(row.codes + first), __builtin_bit_cast(std::uint32_t, 1.0F)};
    const int scale_offset = part.width + first / kFp8BlockValues * 4;
    if (!defers_scale(part.format)) vec.scale = Unaligned<Gpu>::word(row.codes + scale_offset);
    return vec;
  }

  static LATENTKV_DEVICE void dequantise(const QuantVec& vec, CacheFormat format, int half,
                                         float (&values)[kVecValues]) {
    const auto scale = __builtin_bit_cast(float, vec.scale);
    dequantise_word(vec.word(half, 0), format == CacheFormat::fp8_fnuz, scale, values);
    dequantise_word(vec.word(half, 1), format == CacheFormat::fp8_fnuz, scale, values + 4);
  }

  /// Shifting an E4M3 code's fields into those of an f16 gives its value times 2^-8 (FNUZ: 2^-7),
  /// subnormals included. One NaN code makes all four values of its word NaN.
  static LATENTKV_DEVICE void dequantise_word(std::uint32_t word, bool fnuz, float scale,
                                              float* values) {
    constexpr std::uint32_t kOnes = 0x01010101;
    constexpr std::uint32_t kSigns = 0x80808080;
    const std::uint32_t zero_at_nan = fnuz ? word ^ kSigns : ~(word | kSigns);
    const bool has_nan = ((zero_at_nan - kOnes) & ~zero_at_nan & kSigns) != 0;
    const float factor = has_nan ? kNan : scale * (fnuz ? 128.0F : 256.0F);
    LATENTKV_GPU_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const std::uint32_t high_bytes = odd == 0 ? word << 8 : word;
      const std::uint32_t pair = (high_bytes & 0x80008000) | (high_bytes & 0x7F007F00) >> 1;
      values[odd] = unpack<Gpu, DType::f16>(pair, 0) * factor;
      values[odd + 2] = unpack<Gpu, DType::f16>(pair, 1) * factor;
    }
  }
};

template <class Gpu>
struct Q8Codec {
  static constexpr int kOutputVecs = 2;
  static constexpr bool kIsQuantised = true;
  static constexpr bool kHasResidual = has_residual(CacheFormat::q8_0);

  static LATENTKV_DEVICE QuantVec read(const CachePart& /*part*/, PartAddress row, int first) {
    const int block = first / kQ8BlockValues * kQ8BlockBytes;
    const int codes = block + kQ8ScaleBytes + first % kQ8BlockValues;
    return {Unaligned<Gpu>::vec(row.codes + codes), Unaligned<Gpu>::half(row.codes + block)};
  }

  static LATENTKV_DEVICE void dequantise(const QuantVec& vec, CacheFormat /*format*/, int half,
                                         float (&values)[kVecValues]) {
    LATENTKV_GPU_UNROLL
    for (int value = 0; value < kVecValues; ++value) {
      const auto code = static_cast<std::int8_t>(vec.word(half, value / 4) >> value % 4 * 8);
      values[value] = static_cast<float>(code) * Gpu::f16_to_f32(vec.scale);
    }
  }
};

template <class Gpu>
struct Q16Codec {
  static constexpr int kOutputVecs = 1;
  static constexpr bool kIsQuantised = true;
  static constexpr bool kHasResidual = has_residual(CacheFormat::q16);

  static LATENTKV_DEVICE QuantVec read(const CachePart& /*part*/, PartAddress row, int first) {
    const int codes = kQ16ScaleBytes + 2 * first;
    return {Unaligned<Gpu>::vec(row.codes + codes), Unaligned<Gpu>::word(row.codes)};
  }

  static LATENTKV_DEVICE void dequantise(const QuantVec& vec, CacheFormat /*format*/, int /*half*/,
                                         float (&values)[kVecValues]) {
    LATENTKV_GPU_UNROLL
    for (int value = 0; value < kVecValues; ++value) {
      const auto code = static_cast<std::int16_t>(vec.codes[value / 2] >> value % 2 * 16);
      values[value] = static_cast<float>(code) * __builtin_bit_cast(float, vec.scale);
    }
  }
};

/// Reads fp8_v4, mxfp8 and nvfp4. Their values are exact in bf16.
template <class Gpu>
struct ScalePlaneCodec {
  static constexpr int kOutputVecs = 1;
  static constexpr bool kIsQuantised = true;
  static constexpr bool kHasResidual = false;
  /// No scale has these bits, so they can mark a vector of fp8_v4's bf16 columns.
  static constexpr std::uint32_t kIsBf16 = 0x80000000;

  /// Loads the bytes of eight values, which fill the vector only if they are bf16.
  static LATENTKV_DEVICE QuantVec read(const CachePart& part, PartAddress row, int first) {
    const int quantised = quantised_columns(part.format, part.width);
    if (first >= quantised) {
      const int offset = 2 * first - quantised;
      return {Unaligned<Gpu>::vec(row.codes + offset), kIsBf16};
    }
    const bool is_fp4 = part.format == CacheFormat::nvfp4;
    // Constant divisors, as a division takes many registers.
    int block = is_fp4 ? first / kNvfp4BlockValues : first / kMxBlockValues;
    if (part.format == CacheFormat::fp8_v4) block = first / kV4BlockValues;
    const std::uint8_t code = Gpu::load(reinterpret_cast<const std::uint8_t*>(row.scales) + block);
    const float scale = is_fp4 ? e4m3_to_float(code) : e8m0_to_float(code);
    // Only a scale of -0 would be taken for the mark, and adding 0 makes it +0.
    QuantVec vec{{}, __builtin_bit_cast(std::uint32_t, scale + 0.0F)};
    vec.codes[0] = Unaligned<Gpu>::word(row.codes + (is_fp4 ? first / 2 : first));
    if (!is_fp4) vec.codes[1] = Unaligned<Gpu>::word(row.codes + first + sizeof(std::uint32_t));
    return vec;
  }

  static LATENTKV_DEVICE void dequantise(const QuantVec& vec, CacheFormat format, int /*half*/,
                                         float (&values)[kVecValues]) {
    const auto scale = __builtin_bit_cast(float, vec.scale);
    if (vec.scale == kIsBf16) {
      LATENTKV_GPU_UNROLL
      for (int value = 0; value < kVecValues; ++value) {
        values[value] = unpack<Gpu, DType::bf16>(vec.codes[value / 2], value % 2);
      }
    } else if (format == CacheFormat::nvfp4) {
      // Shifting an E2M1 code's fields into those of an f16 gives its value times 2^-14.
      LATENTKV_GPU_UNROLL
      for (int value = 0; value < kVecValues; ++value) {
        const std::uint32_t code = vec.codes[0] >> 4 * value;
        const std::uint32_t bits = (code & kE2m1Sign) << 12 | (code % kE2m1Sign) << 9;
        values[value] = Gpu::f16_to_f32(bits) * (scale * power_of_two(14));
      }
    } else {
      Fp8Codec<Gpu>::dequantise_word(vec.codes[0], /*fnuz=*/false, scale, values);
      Fp8Codec<Gpu>::dequantise_word(vec.codes[1], /*fnuz=*/false, scale, values + 4);
    }
  }
};

/// Calls `visit` with the format's codec. No MMA kernel is launched for a format that has none, and
/// only one that `HasScalePlanes` for those formats.
template <class Gpu, bool HasScalePlanes, class Visit>
LATENTKV_DEVICE void with_codec(CacheFormat format, const Visit& visit) {
  switch (codec_of(format)) {
    case Codec::none: return;
    case Codec::half: return visit(HalfCodec<Gpu>{});
    case Codec::fp8: return visit(Fp8Codec<Gpu>{});
    case Codec::q8: return visit(Q8Codec<Gpu>{});
    case Codec::q16: return visit(Q16Codec<Gpu>{});
    case Codec::scale_plane:
      if constexpr (HasScalePlanes) visit(ScalePlaneCodec<Gpu>{});
      return;
  }
}

/// Rounds eight values to `Type`.
template <class Gpu, DType Type>
LATENTKV_DEVICE Vec16B pack_vec(const float (&values)[kVecValues]) {
  Vec16B vec;
  LATENTKV_GPU_UNROLL
  for (int word = 0; word < 4; ++word) {
    const int low = 2 * word;
    vec[word] = Gpu::template pack<Type>(values[low], values[low + 1]);
  }
  return vec;
}

}  // namespace latentkv::detail::gpu
