// The definition of every cache format: scalar encoding and decoding of one part of a row.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "latentkv/cache/format.hpp"
#include "latentkv/core/dtype.hpp"

namespace latentkv::detail {

inline constexpr float kF16Max = 65504.0F;
inline constexpr float kBf16Max = bf16_to_float(0x7F7F);
inline constexpr float kE4m3Max = 448.0F;
inline constexpr float kQ8Max = 127.0F;

/// The values to encode: a host array of any element type.
struct SourceRow {
  const void* data;
  DType dtype;

  float operator[](int index) const { return load_element(dtype, data, index); }

  /// NaN is passed over.
  float largest_magnitude(int begin, int end) const {
    float largest = 0.0F;
    for (int index = begin; index < end; ++index) {
      largest = std::max(largest, std::abs((*this)[index]));
    }
    return largest;
  }
};

/// max(absmax / 448, 1e-4), rounded up to a power of two.
constexpr float fp8_block_scale(float absmax) {
  constexpr float kSmallest = 1e-4F;
  constexpr float kLargest = power_of_two(119);  // 448 times the next one is no finite f32.
  constexpr std::uint32_t kMantissaMask = (1U << kF32MantissaBits) - 1;
  const auto bits =
      std::bit_cast<std::uint32_t>(std::clamp(absmax / kE4m3Max, kSmallest, kLargest));
  return std::bit_cast<float>((bits + kMantissaMask) & ~kMantissaMask);
}

inline void encode_fp8_block(SourceRow values, int width, std::byte* part) {
  std::byte* const scales = part + fp8_block_scales_offset(width);
  std::fill(part + width, scales, std::byte{0});
  for (int begin = 0; begin < width; begin += kFp8BlockValues) {
    const int end = std::min(begin + kFp8BlockValues, width);
    const float scale = fp8_block_scale(values.largest_magnitude(begin, end));
    write_unaligned(scales, begin / kFp8BlockValues, scale);
    for (int index = begin; index < end; ++index) {
      write_unaligned(part, index, float_to_e4m3(values[index] / scale));
    }
  }
}

/// As ggml does it: the codes come from the scale before it is rounded to f16, and ties round away
/// from zero. Codes cannot hold NaN, so a NaN makes its block's scale NaN.
inline void encode_q8_0(SourceRow values, int width, std::byte* part) {
  for (int begin = 0; begin < width; begin += kQ8BlockValues, part += kQ8BlockBytes) {
    const float absmax = values.largest_magnitude(begin, begin + kQ8BlockValues);
    float scale = std::min(absmax / kQ8Max, kF16Max);
    const float inverse = scale >= std::numeric_limits<float>::min() ? 1.0F / scale : 0.0F;
    for (int index = 0; index < kQ8BlockValues; ++index) {
      float code = std::clamp(std::round(values[begin + index] * inverse), -kQ8Max, kQ8Max);
      if (is_nan(code)) {
        scale = kNan;
        code = 0.0F;
      }
      write_unaligned(part + kQ8ScaleBytes, index, static_cast<std::int8_t>(code));
    }
    write_unaligned(part, 0, float_to_f16(scale));
  }
}

/// The scale is max(L2 norm / 46000, absmax / 32700). A NaN makes it NaN.
inline void encode_q16(SourceRow values, int width, std::byte* part) {
  const auto finite = [&](int index) -> double {
    return std::clamp(values[index], -kBf16Max, kBf16Max);
  };
  double squares = 0.0;
  double absmax = 0.0;
  for (int index = 0; index < width; ++index) {
    squares += finite(index) * finite(index);
    absmax = std::max(absmax, std::abs(finite(index)));
  }
  auto scale =
      static_cast<float>(std::max(std::sqrt(squares) / kLargestNorm, absmax / kLargestCode));
  if (scale < std::numeric_limits<float>::min()) scale = 0.0F;
  write_unaligned(part, 0, scale);
  const bool has_codes = !is_nan(scale) && scale > 0.0F;
  for (int index = 0; index < width; ++index) {
    const double code = has_codes ? std::nearbyint(finite(index) / scale) : 0.0;
    write_unaligned(part + kQ16ScaleBytes, index, static_cast<std::int16_t>(code));
  }
}

/// Writes part_bytes(format, width) bytes. Values beyond the format's range saturate.
inline void encode_part(CacheFormat format, float fp8_scale, SourceRow values, int width,
                        std::byte* part) {
  const auto encode_each = [&](auto encode) {
    for (int index = 0; index < width; ++index) {
      write_unaligned(part, index, encode(values[index]));
    }
  };
  switch (format) {
    case CacheFormat::f32: return encode_each([](float value) { return value; });
    case CacheFormat::f16:
      return encode_each(
          [](float value) { return float_to_f16(std::clamp(value, -kF16Max, kF16Max)); });
    case CacheFormat::bf16:
      return encode_each(
          [](float value) { return float_to_bf16(std::clamp(value, -kBf16Max, kBf16Max)); });
    case CacheFormat::fp8:
      return encode_each([&](float value) { return float_to_e4m3(value / fp8_scale); });
    case CacheFormat::fp8_fnuz:
      return encode_each([&](float value) { return float_to_e4m3fnuz(value / fp8_scale); });
    case CacheFormat::fp8_block: return encode_fp8_block(values, width, part);
    case CacheFormat::q8_0: return encode_q8_0(values, width, part);
    case CacheFormat::q16: return encode_q16(values, width, part);
  }
}

/// Value `index` of a stored part of `width` values. Stored scales are used as they are.
inline float decode_value(CacheFormat format, float fp8_scale, const std::byte* part, int width,
                          int index) {
  switch (format) {
    case CacheFormat::f32: return load_element(DType::f32, part, index);
    case CacheFormat::f16: return load_element(DType::f16, part, index);
    case CacheFormat::bf16: return load_element(DType::bf16, part, index);
    case CacheFormat::fp8: return load_element(DType::fp8_e4m3, part, index) * fp8_scale;
    case CacheFormat::fp8_fnuz: return load_element(DType::fp8_e4m3fnuz, part, index) * fp8_scale;
    case CacheFormat::fp8_block: {
      const std::byte* const scales = part + fp8_block_scales_offset(width);
      return load_element(DType::fp8_e4m3, part, index) *
             read_unaligned<float>(scales, index / kFp8BlockValues);
    }
    case CacheFormat::q8_0: {
      const std::byte* const block = part + std::ptrdiff_t{index / kQ8BlockValues} * kQ8BlockBytes;
      const auto code = read_unaligned<std::int8_t>(block + kQ8ScaleBytes, index % kQ8BlockValues);
      return static_cast<float>(code) * load_element(DType::f16, block, 0);
    }
    case CacheFormat::q16: {
      const auto code = read_unaligned<std::int16_t>(part + kQ16ScaleBytes, index);
      return static_cast<float>(code) * read_unaligned<float>(part);
    }
  }
  return kNan;
}

/// Decodes a stored part into a host array of `dtype`.
inline void decode_part(CacheFormat format, float fp8_scale, const std::byte* part, int width,
                        DType dtype, void* values) {
  for (int index = 0; index < width; ++index) {
    store_element(dtype, values, index, decode_value(format, fp8_scale, part, width, index));
  }
}

}  // namespace latentkv::detail
