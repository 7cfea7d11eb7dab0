// The definition of every cache format: scalar quantisation and dequantisation of one part of a
// row.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "latentkv/cache/format.hpp"
#include "latentkv/core/dtype.hpp"
#include "latentkv/detail/cache/codec_math.hpp"
#include "latentkv/detail/cache/part.hpp"
#include "latentkv/detail/core/thread_group.hpp"

namespace latentkv::detail {

/// max(absmax / 448, 1e-4), rounded up to a power of two.
constexpr float fp8_block_scale(float absmax) {
  constexpr float kMinScale = 1e-4F;
  return power_of_two_scale(std::max(absmax / kE4m3Max, kMinScale));
}

template <class Values, class ThreadGroup>
LATENTKV_HOST_DEVICE void quantise_fp8_block(const Values& values, int width, std::byte* part,
                                             const ThreadGroup& group) {
  const int scales_offset = fp8_block_scales_offset(width);
  for (int index = width + group.rank(); index < scales_offset; index += group.size()) {
    part[index] = std::byte{0};
  }
  for (int begin = 0; begin < width; begin += kFp8BlockValues) {
    const int end = std::min(begin + kFp8BlockValues, width);
    const float scale = fp8_block_scale(abs_max(values, begin, end, group));
    if (group.rank() == 0) write_unaligned(part + scales_offset, begin / kFp8BlockValues, scale);
    for (int index = begin + group.rank(); index < end; index += group.size()) {
      write_unaligned(part, index, float_to_e4m3(values[index] / scale));
    }
  }
}

/// Matches ggml: the codes come from the scale before it is rounded to f16, and ties round away
/// from zero. Codes cannot hold NaN, so a NaN makes its block's scale NaN.
template <class Values, class ThreadGroup>
LATENTKV_HOST_DEVICE void quantise_q8_0(const Values& values, int width, std::byte* part,
                                        const ThreadGroup& group) {
  for (int begin = 0; begin < width; begin += kQ8BlockValues, part += kQ8BlockBytes) {
    const float absmax = abs_max(values, begin, begin + kQ8BlockValues, group);
    const float scale = saturate(absmax / kQ8Max, kF16Max);
    const float inverse = scale >= kF32MinNormal ? 1.0F / scale : 0.0F;
    float nans = 0;
    for (int index = group.rank(); index < kQ8BlockValues; index += group.size()) {
      const float code = saturate(std::round(values[begin + index] * inverse), kQ8Max);
      if (is_nan(code)) ++nans;
      write_unaligned(part + kQ8ScaleBytes, index,
                      static_cast<std::int8_t>(is_nan(code) ? 0.0F : code));
    }
    const bool has_nan = group.max(nans) > 0;
    if (group.rank() == 0) write_unaligned(part, 0, float_to_f16(has_nan ? kNan : scale));
  }
}

/// max(L2 norm / 46000, absmax / 32700), or 0 if that is subnormal. NaN if any value is NaN.
template <class Values>
LATENTKV_HOST_DEVICE float q16_scale(const Values& values, int width) {
  double squares = 0.0;
  double absmax = 0.0;
  for (int index = 0; index < width; ++index) {
    const double value = saturate(values[index], kBf16Max);
    squares += value * value;
    absmax = std::max(absmax, std::abs(value));
  }
  const auto scale =
      static_cast<float>(std::max(std::sqrt(squares) / kMaxInt16Norm, absmax / kMaxInt16Code));
  return scale < kF32MinNormal ? 0.0F : scale;
}

template <class Values, class ThreadGroup>
LATENTKV_HOST_DEVICE void quantise_q16(const Values& values, int width, std::byte* part,
                                       const ThreadGroup& group) {
  // One thread sums the squares, so that the scale's bits do not depend on the group's size.
  const auto scale =
      static_cast<float>(group.sum(group.rank() == 0 ? q16_scale(values, width) : 0));
  if (group.rank() == 0) write_unaligned(part, 0, scale);
  const bool has_codes = !is_nan(scale) && scale > 0.0F;
  for (int index = group.rank(); index < width; index += group.size()) {
    const double value = saturate(values[index], kBf16Max);
    const double code = has_codes ? std::nearbyint(value / scale) : 0.0;
    write_unaligned(part + kQ16ScaleBytes, index, static_cast<std::int16_t>(code));
  }
}

using E2m1Magnitude = Minifloat<1, 1>;
inline constexpr std::uint32_t kE2m1Sign = 8;
inline constexpr float kE2m1Max = 6.0F;

constexpr float e2m1_to_float(std::uint32_t code) {
  const float magnitude = E2m1Magnitude::to_float(code % kE2m1Sign);
  return (code & kE2m1Sign) != 0 ? -magnitude : magnitude;
}

/// Saturates at +-6. There is no code for NaN.
constexpr std::uint32_t float_to_e2m1(float value) {
  const std::uint32_t magnitude = E2m1Magnitude::from_float(value);
  return sign_of(value) * kE2m1Sign | (magnitude < kE2m1Sign ? magnitude : kE2m1Sign - 1);
}

/// The values that share a scale, in a key of `width` values.
constexpr int values_per_scale(CacheFormat format, int width) {
  const int block_values = block_scaling(format).block_values;
  return block_values == 0 ? width : block_values;
}

/// The columns that have codes and scales. The others follow the codes, in bf16.
constexpr int quantised_columns(CacheFormat format, int width) {
  const BlockScaling scaling = block_scaling(format);
  return scaling.last_block_is_bf16 ? width - scaling.block_values : width;
}

constexpr float max_code(CodeType type) {
  switch (type) {
    case CodeType::e4m3: return kE4m3Max;
    case CodeType::e2m1: return kE2m1Max;
  }
  return kNan;
}

/// A block's scale, which its stored type holds exactly. It is chosen as vLLM's writers choose it.
constexpr float block_scale(CacheFormat format, float absmax) {
  constexpr float kMinAbsmax = 1e-4F;
  const BlockScaling scaling = block_scaling(format);
  const float limit = max_code(scaling.codes);
  switch (scaling.scales) {
    case ScaleType::none: break;
    case ScaleType::e8m0:
    case ScaleType::f32:
      return power_of_two_scale((absmax > kMinAbsmax ? absmax : kMinAbsmax) / limit);
    case ScaleType::e4m3: {
      constexpr float kMinScale = E4m3Magnitude::kMinSubnormal;
      const float scale = absmax / limit;
      return e4m3_to_float(float_to_e4m3(scale > kMinScale ? scale : kMinScale));
    }
  }
  return kNan;
}

LATENTKV_HOST_DEVICE inline void store_scale(CacheFormat format, std::byte* scales, int block,
                                             float scale) {
  const std::uint32_t exponent = std::bit_cast<std::uint32_t>(scale) >> kF32MantissaBits;
  switch (block_scaling(format).scales) {
    case ScaleType::none: return;
    case ScaleType::e8m0:
      return write_unaligned(scales, block, static_cast<std::uint8_t>(exponent));
    case ScaleType::e4m3: return write_unaligned(scales, block, float_to_e4m3(scale));
    case ScaleType::f32: return write_unaligned(scales, block, scale);
  }
}

LATENTKV_HOST_DEVICE inline float load_scale(CacheFormat format, const std::byte* scales,
                                             int block) {
  switch (block_scaling(format).scales) {
    case ScaleType::none: break;
    case ScaleType::e8m0: return e8m0_to_float(read_unaligned<std::uint8_t>(scales, block));
    case ScaleType::e4m3: return e4m3_to_float(read_unaligned<std::uint8_t>(scales, block));
    case ScaleType::f32: return read_unaligned<float>(scales, block);
  }
  return kNan;
}

/// Each thread writes two neighbouring values, which in E2M1 share a byte. There, a NaN makes its
/// block's scale NaN. `format` may also be bf16, for the rope part of such a row.
template <class Values, class ThreadGroup>
LATENTKV_HOST_DEVICE void quantise_with_scale_plane(CacheFormat format, const Values& values,
                                                    int width, PartAddress target,
                                                    const ThreadGroup& group) {
  const bool is_rope = format == CacheFormat::bf16;
  const CodeType codes = block_scaling(format).codes;
  const bool is_e2m1 = codes == CodeType::e2m1;
  const int block_values = is_rope ? width : values_per_scale(format, width);
  for (int begin = 0; begin < width; begin += block_values) {
    const int end = begin + block_values;
    const bool is_bf16 = is_rope || begin >= quantised_columns(format, width);
    const float scale = is_bf16 ? 0 : block_scale(format, abs_max(values, begin, end, group));
    float nans = 0;
    for (int pair = begin + 2 * group.rank(); pair < end; pair += 2 * group.size()) {
      std::uint32_t nibbles = 0;
      for (int index = pair; index < pair + 2 && index < end; ++index) {
        const float value = values[index];
        if (is_bf16) {
          write_unaligned(target.codes + begin, index - begin,
                          float_to_bf16(saturate(value, kBf16Max)));
          continue;
        }
        switch (codes) {
          case CodeType::e4m3:
            write_unaligned(target.codes, index, float_to_e4m3(value / scale));
            break;
          case CodeType::e2m1:
            nibbles |= float_to_e2m1(value / scale) << 4 * (index - pair);
            if (is_nan(value)) ++nans;
        }
      }
      if (is_e2m1) target.codes[pair / 2] = static_cast<std::byte>(nibbles);
    }
    const bool has_nan = is_e2m1 && group.max(nans) > 0;
    if (group.rank() == 0 && !is_rope) {
      store_scale(format, target.scales, begin / block_values, has_nan ? kNan : scale);
    }
  }
}

LATENTKV_HOST_DEVICE inline float dequantise_with_scale_plane(CacheFormat format,
                                                              PartAddress stored, int width,
                                                              int index) {
  const int quantised = quantised_columns(format, width);
  if (index >= quantised) {
    return load_element(DType::bf16, stored.codes + quantised, index - quantised);
  }
  const float scale = load_scale(format, stored.scales, index / values_per_scale(format, width));
  switch (block_scaling(format).codes) {
    case CodeType::e4m3: return load_element(DType::fp8_e4m3, stored.codes, index) * scale;
    case CodeType::e2m1: {
      const auto pair = read_unaligned<std::uint8_t>(stored.codes, index / 2);
      return e2m1_to_float(pair >> 4 * (index % 2) & 0xFU) * scale;
    }
  }
  return kNan;
}

/// Stores one value, in a format whose rows hold no scale.
LATENTKV_HOST_DEVICE inline void quantise_value(CacheFormat format, float fp8_scale, float value,
                                                std::byte* part, int index) {
  switch (format) {
    case CacheFormat::f32: return write_unaligned(part, index, value);
    case CacheFormat::f16:
      return write_unaligned(part, index, float_to_f16(saturate(value, kF16Max)));
    case CacheFormat::bf16:
      return write_unaligned(part, index, float_to_bf16(saturate(value, kBf16Max)));
    case CacheFormat::fp8: return write_unaligned(part, index, float_to_e4m3(value / fp8_scale));
    case CacheFormat::fp8_fnuz:
      return write_unaligned(part, index, float_to_e4m3fnuz(value / fp8_scale));
    case CacheFormat::fp8_block:
    case CacheFormat::q8_0:
    case CacheFormat::q16:
    case CacheFormat::fp8_v4:
    case CacheFormat::fp8_row:
    case CacheFormat::mxfp8:
    case CacheFormat::nvfp4: return;  // `quantise_part` handles the formats with stored scales.
  }
}

/// `quantise_part` for a format without a scale plane.
template <class Values, class ThreadGroup>
LATENTKV_HOST_DEVICE void quantise_inline_part(CacheFormat format, float fp8_scale,
                                               const Values& values, int width, std::byte* part,
                                               const ThreadGroup& group) {
  switch (format) {
    case CacheFormat::f32:
    case CacheFormat::f16:
    case CacheFormat::bf16:
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz:
      // One loop serves these formats, so that device code inlines `values[index]` only once.
      for (int index = group.rank(); index < width; index += group.size()) {
        quantise_value(format, fp8_scale, values[index], part, index);
      }
      return;
    case CacheFormat::fp8_block: return quantise_fp8_block(values, width, part, group);
    case CacheFormat::q8_0: return quantise_q8_0(values, width, part, group);
    case CacheFormat::q16: return quantise_q16(values, width, part, group);
    case CacheFormat::fp8_v4:
    case CacheFormat::fp8_row:
    case CacheFormat::mxfp8:
    case CacheFormat::nvfp4: return;
  }
}

/// Writes every byte of the part and of its scales. Values beyond the format's range saturate.
template <class Values = SourceRow>
void quantise_part(CacheFormat format, float fp8_scale, const Values& values, int width,
                   PartAddress target) {
  if (has_scale_plane(format)) {
    return quantise_with_scale_plane(format, values, width, target, SingleThread());
  }
  quantise_inline_part(format, fp8_scale, values, width, target.codes, SingleThread());
}

/// Dequantises value `index` of a stored part of `width` values. Stored scales are used as they
/// are.
LATENTKV_HOST_DEVICE inline float dequantise_value(CacheFormat format, float fp8_scale,
                                                   PartAddress stored, int width, int index) {
  const std::byte* const part = stored.codes;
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
    case CacheFormat::fp8_v4:
    case CacheFormat::fp8_row:
    case CacheFormat::mxfp8:
    case CacheFormat::nvfp4: return dequantise_with_scale_plane(format, stored, width, index);
  }
  return kNan;
}

/// Dequantises a stored part into a host array of `dtype`.
inline void dequantise_part(CacheFormat format, float fp8_scale, PartAddress part, int width,
                            DType dtype, void* values) {
  for (int index = 0; index < width; ++index) {
    store_element(dtype, values, index, dequantise_value(format, fp8_scale, part, width, index));
  }
}

}  // namespace latentkv::detail
