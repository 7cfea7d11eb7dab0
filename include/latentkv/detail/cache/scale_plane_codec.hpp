// The scalar definition of every format that has a BlockScaling. The writers choose their scales as
// vLLM's do.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cache/codec_math.hpp"
#include "latentkv/detail/cache/part.hpp"

namespace latentkv::detail {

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

/// A block's scale, which its stored type holds exactly.
constexpr float block_scale(CacheFormat format, float absmax) {
  constexpr float kMinAbsmax = 1e-4F;
  const BlockScaling scaling = block_scaling(format);
  const float max_code = scaling.codes == CodeType::e2m1 ? kE2m1Max : kE4m3Max;
  if (scaling.scales != ScaleType::e4m3) {
    return power_of_two_scale((absmax > kMinAbsmax ? absmax : kMinAbsmax) / max_code);
  }
  const float scale = absmax / max_code;
  constexpr float kMinScale = E4m3Magnitude::kMinSubnormal;
  return e4m3_to_float(float_to_e4m3(scale > kMinScale ? scale : kMinScale));
}

LATENTKV_HOST_DEVICE inline void store_scale(CacheFormat format, std::byte* scales, int block,
                                             float scale) {
  const ScaleType type = block_scaling(format).scales;
  if (type == ScaleType::f32) return write_unaligned(scales, block, scale);
  const auto exponent =
      static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(scale) >> kF32MantissaBits);
  write_unaligned(scales, block, type == ScaleType::e4m3 ? float_to_e4m3(scale) : exponent);
}

LATENTKV_HOST_DEVICE inline float load_scale(CacheFormat format, const std::byte* scales,
                                             int block) {
  const ScaleType type = block_scaling(format).scales;
  if (type == ScaleType::f32) return read_unaligned<float>(scales, block);
  const auto code = read_unaligned<std::uint8_t>(scales, block);
  return type == ScaleType::e4m3 ? e4m3_to_float(code) : e8m0_to_float(code);
}

/// Each thread writes two neighbouring values, which in E2M1 share a byte. There, a NaN makes its
/// block's scale NaN. `format` may also be bf16, for the rope part of such a row.
template <class Values, class ThreadGroup>
LATENTKV_HOST_DEVICE void quantise_with_scale_plane(CacheFormat format, const Values& values,
                                                    int width, PartAddress target,
                                                    const ThreadGroup& group) {
  const bool is_rope = format == CacheFormat::bf16;
  const bool is_e2m1 = block_scaling(format).codes == CodeType::e2m1;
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
        } else if (is_e2m1) {
          nibbles |= float_to_e2m1(value / scale) << 4 * (index - pair);
          if (is_nan(value)) ++nans;
        } else {
          write_unaligned(target.codes, index, float_to_e4m3(value / scale));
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
  if (block_scaling(format).codes == CodeType::e4m3) {
    return load_element(DType::fp8_e4m3, stored.codes, index) * scale;
  }
  const auto pair = read_unaligned<std::uint8_t>(stored.codes, index / 2);
  return e2m1_to_float(pair >> 4 * (index % 2) & 0xFU) * scale;
}

}  // namespace latentkv::detail
