// The limits and reductions that the quantisers of all cache formats share.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "latentkv/core/dtype.hpp"

namespace latentkv::detail {

inline constexpr float kF16Max = 65504.0F;
inline constexpr float kBf16Max = bf16_to_float(0x7F7F);
inline constexpr float kE4m3Max = 448.0F;
inline constexpr float kQ8Max = 127.0F;
inline constexpr float kF32MinNormal = std::numeric_limits<float>::min();

/// Values to quantise, in an array of any element type. The quantisers also accept any other type
/// with this `operator[]`.
struct SourceRow {
  const void* data;
  DType dtype;

  LATENTKV_HOST_DEVICE float operator[](int index) const {
    return load_element(dtype, data, index);
  }
};

/// The maximum of |values[i]| over [begin, end), ignoring NaN. The whole group calls it together.
template <class Values, class ThreadGroup>
LATENTKV_HOST_DEVICE float abs_max(const Values& values, int begin, int end,
                                   const ThreadGroup& group) {
  float absmax = 0.0F;
  for (int index = begin + group.rank(); index < end; index += group.size()) {
    absmax = std::max(absmax, std::abs(values[index]));
  }
  return group.max(absmax);
}

/// Clamps to [-limit, limit]. NaN passes through.
constexpr float saturate(float value, float limit) {
  if (value < -limit) return -limit;
  return value > limit ? limit : value;
}

/// The smallest power of two that is at least `scale`, which is positive and normal, but no more
/// than an E4M3 code can be multiplied by.
constexpr float power_of_two_scale(float scale) {
  constexpr float kMaxScale = power_of_two(119);  // 448 * 2^120 overflows f32.
  constexpr std::uint32_t kMantissaMask = (1U << kF32MantissaBits) - 1;
  const auto bits = std::bit_cast<std::uint32_t>(scale < kMaxScale ? scale : kMaxScale);
  return std::bit_cast<float>((bits + kMantissaMask) & ~kMantissaMask);
}

}  // namespace latentkv::detail
