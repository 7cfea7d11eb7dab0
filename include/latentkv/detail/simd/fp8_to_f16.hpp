// Converts FP8 with a CPU's f16 conversion instruction.
//
// Sign-extend an FP8 byte to 16 bits and shift it left by 7. Its sign, exponent and mantissa then
// lie in an f16's fields, except that the f16's top exponent bit holds a second copy of the sign:
//
//     f16:     s e e e e e m m m m m m m m m m
//     fields:  s s e e e e m m m 0 0 0 0 0 0 0
//
// With that bit cleared, the f16 is the value over 256 (E4M3FN) or over 128 (E4M3FNUZ), subnormals
// included.
//
// E4M3FN's NaN is the only value with all seven low bits set, so adding one to the mantissa carries
// into the sign's copy for NaN alone. An XOR with that bit of the sum therefore clears the copy for
// numbers, and sets it for NaN, which completes an f16 NaN.
#pragma once

#include <cstdint>

namespace latentkv::detail {

inline constexpr int kFp8ToF16Shift = 7;
inline constexpr std::int16_t kFp8MantissaLsb = 1 << kFp8ToF16Shift;
inline constexpr std::int16_t kF16TopExponentBit = 0x4000;
/// The fields of E4M3FNUZ's NaN, byte 0x80.
inline constexpr std::int16_t kFnuzNanFields = -128 * kFp8MantissaLsb;

}  // namespace latentkv::detail
