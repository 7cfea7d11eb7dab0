// Element types, and their scalar conversions to and from f32.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string_view>

#include "latentkv/detail/core/host_device.hpp"

namespace latentkv {

static_assert(std::endian::native == std::endian::little, "stored formats are little-endian");

enum class DType {
  f32,
  f16,
  bf16,
  fp8_e4m3,      ///< E4M3FN: largest value 448, NaN at 0x7F and 0xFF.
  fp8_e4m3fnuz,  ///< AMD's E4M3FNUZ: largest value 240, NaN at 0x80, no negative zero.
};

constexpr int dtype_bytes(DType type) {
  if (type == DType::f32) return 4;
  return type == DType::f16 || type == DType::bf16 ? 2 : 1;
}

constexpr std::string_view to_string(DType type) {
  switch (type) {
    case DType::f32: return "f32";
    case DType::f16: return "f16";
    case DType::bf16: return "bf16";
    case DType::fp8_e4m3: return "fp8_e4m3";
    case DType::fp8_e4m3fnuz: return "fp8_e4m3fnuz";
  }
  return "unknown";
}

namespace detail {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr int kF32MantissaBits = 23;
inline constexpr int kF32Bias = 127;
inline constexpr std::uint32_t kF32MagnitudeMask = 0x7FFFFFFF;
inline constexpr std::uint32_t kF32InfinityBits = 0x7F800000;

/// 2^exponent, for exponents from -126 to 127.
constexpr float power_of_two(int exponent) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(exponent + kF32Bias) << kF32MantissaBits);
}

/// Tests the bits, so that it also works in an engine built with -ffast-math.
constexpr bool is_nan(float value) {
  return (std::bit_cast<std::uint32_t>(value) & kF32MagnitudeMask) > kF32InfinityBits;
}

/// Converts the magnitude of a float type with fewer bits than f32. The caller handles signs and
/// special values.
template <int MantissaBits, int Bias>
struct Minifloat {
  static constexpr int kDroppedBits = kF32MantissaBits - MantissaBits;
  static constexpr std::uint32_t kRebias = std::uint32_t{kF32Bias - Bias} << MantissaBits;
  static constexpr float kMinNormal = power_of_two(1 - Bias);
  static constexpr float kMinSubnormal = power_of_two(1 - Bias - MantissaBits);

  static constexpr float to_float(std::uint32_t code) {
    if (code < (1U << MantissaBits)) return static_cast<float>(code) * kMinSubnormal;
    return std::bit_cast<float>((code + kRebias) << kDroppedBits);
  }

  /// Rounds |value| to nearest, ties to even. Beyond the type's range the code keeps growing.
  static constexpr std::uint32_t from_float(float value) {
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(value) & kF32MagnitudeMask;
    const float magnitude = std::bit_cast<float>(bits);
    if (magnitude < kMinNormal) {
      // The ULP of this number is the smallest subnormal, so adding it rounds the magnitude to a
      // whole code.
      constexpr float kRoundingMagic = kMinSubnormal * power_of_two(kF32MantissaBits);
      return std::bit_cast<std::uint32_t>(magnitude + kRoundingMagic) -
             std::bit_cast<std::uint32_t>(kRoundingMagic);
    }
    const std::uint32_t below_half = (1U << (kDroppedBits - 1)) - 1;
    const std::uint32_t odd = (bits >> kDroppedBits) & 1U;
    return ((bits + below_half + odd) >> kDroppedBits) - kRebias;
  }
};

using F16Magnitude = Minifloat<10, 15>;
using E4m3Magnitude = Minifloat<3, 7>;
using E4m3FnuzMagnitude = Minifloat<3, 8>;

constexpr std::uint32_t sign_of(float value) {
  return std::bit_cast<std::uint32_t>(value) >> 31;
}

constexpr float f16_to_float(std::uint16_t code) {
  constexpr std::uint32_t kInfinityCode = 0x7C00;
  const std::uint32_t bits = code & 0x7FFFU;
  if (bits > kInfinityCode) return kNan;
  const float magnitude = bits == kInfinityCode ? kInfinity : F16Magnitude::to_float(bits);
  return (code & 0x8000U) != 0 ? -magnitude : magnitude;
}

/// Overflows to infinity, as IEEE 754 does.
constexpr std::uint16_t float_to_f16(float value) {
  constexpr std::uint32_t kInfinityCode = 0x7C00;
  constexpr std::uint32_t kNanCode = 0x7E00;
  const std::uint32_t bits =
      is_nan(value) ? kNanCode : std::min(F16Magnitude::from_float(value), kInfinityCode);
  return static_cast<std::uint16_t>(sign_of(value) << 15 | bits);
}

constexpr float bf16_to_float(std::uint16_t code) {
  return std::bit_cast<float>(std::uint32_t{code} << 16);
}

constexpr std::uint16_t float_to_bf16(float value) {
  constexpr std::uint16_t kNanCode = 0x7FC0;
  if (is_nan(value)) return kNanCode;
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t odd = (bits >> 16) & 1U;
  return static_cast<std::uint16_t>((bits + 0x7FFFU + odd) >> 16);
}

constexpr float e4m3_to_float(std::uint8_t code) {
  const std::uint32_t bits = code & 0x7FU;
  if (bits == 0x7F) return kNan;
  const float magnitude = E4m3Magnitude::to_float(bits);
  return (code & 0x80U) != 0 ? -magnitude : magnitude;
}

/// Saturates at +-448.
constexpr std::uint8_t float_to_e4m3(float value) {
  const std::uint32_t bits =
      is_nan(value) ? 0x7FU : std::min(E4m3Magnitude::from_float(value), 0x7EU);
  return static_cast<std::uint8_t>(sign_of(value) << 7 | bits);
}

constexpr float e4m3fnuz_to_float(std::uint8_t code) {
  if (code == 0x80) return kNan;
  const float magnitude = E4m3FnuzMagnitude::to_float(code & 0x7FU);
  return (code & 0x80U) != 0 ? -magnitude : magnitude;
}

/// Saturates at +-240.
constexpr std::uint8_t float_to_e4m3fnuz(float value) {
  if (is_nan(value)) return 0x80;
  const std::uint32_t bits = std::min(E4m3FnuzMagnitude::from_float(value), 0x7FU);
  return static_cast<std::uint8_t>(bits == 0 ? 0 : sign_of(value) << 7 | bits);
}

/// 2^(code - 127). The type has no sign, no zero and no infinity.
constexpr float e8m0_to_float(std::uint8_t code) {
  if (code == 0xFF) return kNan;
  if (code == 0) return power_of_two(1 - kF32Bias) / 2;
  return power_of_two(code - kF32Bias);
}

/// Element `index` of an array of T at any alignment.
template <class T>
LATENTKV_HOST_DEVICE T read_unaligned(const void* data, std::int64_t index = 0) {
#ifdef __CUDA_ARCH__
  // An NVIDIA GPU copies byte by byte unless it knows the alignment.
  if (reinterpret_cast<std::uintptr_t>(data) % sizeof(T) == 0) {
    return static_cast<const T*>(data)[index];
  }
#endif
  T value;
  __builtin_memcpy(&value, static_cast<const std::byte*>(data) + index * std::int64_t{sizeof(T)},
                   sizeof(T));
  return value;
}

template <class T>
LATENTKV_HOST_DEVICE void write_unaligned(void* data, std::int64_t index, T value) {
#ifdef __CUDA_ARCH__
  if (reinterpret_cast<std::uintptr_t>(data) % sizeof(T) == 0) {
    static_cast<T*>(data)[index] = value;
    return;
  }
#endif
  __builtin_memcpy(static_cast<std::byte*>(data) + index * std::int64_t{sizeof(T)}, &value,
                   sizeof(T));
}

}  // namespace detail

/// Element `index` of a host array of `type`, at any alignment.
LATENTKV_HOST_DEVICE inline float load_element(DType type, const void* data, std::int64_t index) {
  using namespace detail;
  switch (type) {
    case DType::f32: return read_unaligned<float>(data, index);
    case DType::f16: return f16_to_float(read_unaligned<std::uint16_t>(data, index));
    case DType::bf16: return bf16_to_float(read_unaligned<std::uint16_t>(data, index));
    case DType::fp8_e4m3: return e4m3_to_float(read_unaligned<std::uint8_t>(data, index));
    case DType::fp8_e4m3fnuz: return e4m3fnuz_to_float(read_unaligned<std::uint8_t>(data, index));
  }
  return kNan;
}

/// Rounds `value` to nearest even and stores it. The 8-bit types saturate.
LATENTKV_HOST_DEVICE inline void store_element(DType type, void* data, std::int64_t index,
                                               float value) {
  using namespace detail;
  switch (type) {
    case DType::f32: return write_unaligned(data, index, value);
    case DType::f16: return write_unaligned(data, index, float_to_f16(value));
    case DType::bf16: return write_unaligned(data, index, float_to_bf16(value));
    case DType::fp8_e4m3: return write_unaligned(data, index, float_to_e4m3(value));
    case DType::fp8_e4m3fnuz: return write_unaligned(data, index, float_to_e4m3fnuz(value));
  }
}

}  // namespace latentkv
