// Division by a number that is fixed for a launch. A GPU has no instruction for it.
#pragma once

#include <bit>
#include <cstdint>

namespace latentkv::detail::gpu {

/// Granlund and Montgomery's method, exact for every 32-bit dividend: multiply by the 33-bit
/// ceil(2^(32 + shift) / value), whose top bit is implied.
class FastDivmod {
 public:
  /// `value` is from 1 to 2^31.
  constexpr explicit FastDivmod(std::uint32_t value)
      : value_(value), shift_(static_cast<std::uint32_t>(std::bit_width(value - 1))) {
    const std::uint64_t excess = (std::uint64_t{1} << shift_) - value;
    multiplier_ = static_cast<std::uint32_t>((excess << 32) / value + 1);
  }

  constexpr std::uint32_t value() const { return value_; }

  constexpr std::uint32_t quotient(std::uint32_t dividend) const {
    const std::uint64_t high = std::uint64_t{dividend} * multiplier_ >> 32;
    return static_cast<std::uint32_t>((high + dividend) >> shift_);
  }

  constexpr std::uint32_t remainder(std::uint32_t dividend) const {
    return dividend - quotient(dividend) * value_;
  }

 private:
  std::uint32_t value_;
  std::uint32_t shift_;
  std::uint32_t multiplier_ = 0;
};

}  // namespace latentkv::detail::gpu
