// All that the MMA kernels know of the cache formats: how to load 16 bytes of a row at any
// alignment, and how to dequantise them. The plain kernel uses the scalar codecs instead.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gpu/unaligned.hpp"
#include "latentkv/detail/cache/part.hpp"

namespace latentkv::detail::gpu {

/// Which of the codecs below reads a format. A format with none runs on the plain kernel.
enum class Codec { none, half, fp8, q8, q16 };

constexpr Codec codec_of(CacheFormat format) {
  switch (format) {
    case CacheFormat::f32: return Codec::none;
    case CacheFormat::f16:
    case CacheFormat::bf16: return Codec::half;
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz:
    case CacheFormat::fp8_block: return Codec::fp8;
    case CacheFormat::q8_0: return Codec::q8;
    case CacheFormat::q16: return Codec::q16;
  }
  return Codec::none;
}

/// The 16-bit type of the MMA operands: the cache's own, where it stores one. Otherwise it is f16
/// for f16 queries, and for other queries bf16, which cannot overflow.
constexpr DType compute_type(CacheFormat format, DType queries) {
  switch (format) {
    case CacheFormat::f16: return DType::f16;
    case CacheFormat::bf16:
    case CacheFormat::fp8_block: return DType::bf16;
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
    case CacheFormat::fp8_block: break;
  }
  return false;
}

/// Whether the format has one scale for the whole cache. That scale is applied to the logits and in
/// the epilogue, so the tiles hold exact codes.
constexpr bool defers_scale(CacheFormat format) {
  switch (format) {
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz: return true;
    case CacheFormat::f32:
    case CacheFormat::f16:
    case CacheFormat::bf16:
    case CacheFormat::fp8_block:
    case CacheFormat::q8_0:
    case CacheFormat::q16: break;
  }
  return false;
}

/// What the MMA kernel assumes of a format that it takes. Its rope part needs a codec too, with a
/// residual exactly if the key has one. Fp8Codec knows only E4M3 codes with one scale for the
/// cache, and the scales of fp8_block.
constexpr bool codecs_suffice(CacheFormat format) {
  const Codec codec = codec_of(format);
  const CacheFormat rope = rope_format(format);
  const bool is_known_fp8 = format == CacheFormat::fp8 || format == CacheFormat::fp8_fnuz ||
                            format == CacheFormat::fp8_block;
  return codec == Codec::none ||
         (codec_of(rope) != Codec::none && has_residual(rope) == has_residual(format) &&
          (codec != Codec::fp8 || is_known_fp8));
}
static_assert(std::all_of(kCacheFormats.begin(), kCacheFormats.end(), codecs_suffice));

/// Sixteen stored bytes, and the bits of their scale. An all-zero StoredVec dequantises to zeros.
struct StoredVec {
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

  static LATENTKV_DEVICE StoredVec read(const CachePart& /*part*/, const std::byte* row,
                                        int first) {
    const int offset = 2 * first;
    return {Unaligned<Gpu>::vec(row + offset), 0};
  }
};

template <class Gpu>
struct Fp8Codec {
  static constexpr int kOutputVecs = 2;
  static constexpr bool kIsQuantised = true;
  static constexpr bool kHasResidual = false;

  static LATENTKV_DEVICE StoredVec read(const CachePart& part, const std::byte* row, int first) {
    StoredVec vec{Unaligned<Gpu>::vec(row + first), __builtin_bit_cast(std::uint32_t, 1.0F)};
    const int scale_offset = part.width + first / kFp8BlockValues * 4;
    if (!defers_scale(part.format)) vec.scale = Unaligned<Gpu>::word(row + scale_offset);
    return vec;
  }

  static LATENTKV_DEVICE void dequantise(const StoredVec& vec, CacheFormat format, int half,
                                         float (&values)[kVecValues]) {
    const auto scale = __builtin_bit_cast(float, vec.scale);
    dequantise_word(vec.word(half, 0), format == CacheFormat::fp8_fnuz, scale, values);
    dequantise_word(vec.word(half, 1), format == CacheFormat::fp8_fnuz, scale, values + 4);
  }

 private:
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

  static LATENTKV_DEVICE StoredVec read(const CachePart& /*part*/, const std::byte* row,
                                        int first) {
    const int block = first / kQ8BlockValues * kQ8BlockBytes;
    const int codes = block + kQ8ScaleBytes + first % kQ8BlockValues;
    return {Unaligned<Gpu>::vec(row + codes), Unaligned<Gpu>::half(row + block)};
  }

  static LATENTKV_DEVICE void dequantise(const StoredVec& vec, CacheFormat /*format*/, int half,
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

  static LATENTKV_DEVICE StoredVec read(const CachePart& /*part*/, const std::byte* row,
                                        int first) {
    const int codes = kQ16ScaleBytes + 2 * first;
    return {Unaligned<Gpu>::vec(row + codes), Unaligned<Gpu>::word(row)};
  }

  static LATENTKV_DEVICE void dequantise(const StoredVec& vec, CacheFormat /*format*/, int /*half*/,
                                         float (&values)[kVecValues]) {
    LATENTKV_GPU_UNROLL
    for (int value = 0; value < kVecValues; ++value) {
      const auto code = static_cast<std::int16_t>(vec.codes[value / 2] >> value % 2 * 16);
      values[value] = static_cast<float>(code) * __builtin_bit_cast(float, vec.scale);
    }
  }
};

/// Calls `visit` with the format's codec. No MMA kernel is launched for a format that has none.
template <class Gpu, class Visit>
LATENTKV_DEVICE void with_codec(CacheFormat format, const Visit& visit) {
  switch (codec_of(format)) {
    case Codec::none: return;
    case Codec::half: return visit(HalfCodec<Gpu>{});
    case Codec::fp8: return visit(Fp8Codec<Gpu>{});
    case Codec::q8: return visit(Q8Codec<Gpu>{});
    case Codec::q16: return visit(Q16Codec<Gpu>{});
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
