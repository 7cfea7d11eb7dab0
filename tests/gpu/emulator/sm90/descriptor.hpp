// What a wgmma's shared memory descriptor means, for 16-bit elements. wgmma_descriptors_test.cpp
// compares this with CuTe.
#pragma once

#include <cstdint>

namespace latentkv::emulator::sm90 {

class Descriptor {
 public:
  explicit constexpr Descriptor(std::uint64_t bits)
      : bits_(bits),
        start_(field(bits, 0)),
        leading_bytes_(field(bits, 16)),
        stride_bytes_(field(bits, 32)),
        row_bytes_(bits >> 62 == 0 ? kCoreRowBytes : 256 >> (bits >> 62)) {}

  /// Whether the unused bits and the base offset are zero, and the matrix starts in the first 128
  /// bytes of its swizzle pattern. CuTe makes no other descriptors.
  constexpr bool is_supported() const {
    constexpr std::uint64_t kUsedBits = 0xC000'3FFF'3FFF'3FFF;
    return (bits_ & ~kUsedBits) == 0 && swizzle(start_) == start_;
  }

  /// The shared address of the element at `mn` along M or N, and at `k` along K.
  constexpr int address(bool mn_major, int mn, int k) const {
    return swizzle(start_ + (mn_major ? mn_major_offset(mn, k) : k_major_offset(mn, k)));
  }

 private:
  static constexpr int kCoreRowBytes = 16;

  static constexpr int field(std::uint64_t bits, int first_bit) {
    return static_cast<int>(bits >> first_bit & 0x3FFF) * kCoreRowBytes;
  }

  constexpr bool is_swizzled() const { return row_bytes_ != kCoreRowBytes; }

  constexpr int swizzle(int address) const {
    return address ^ (address >> 3 & (row_bytes_ - kCoreRowBytes));
  }

  constexpr int k_major_offset(int mn, int k) const {
    const int row = mn / 8 * stride_bytes_ + mn % 8 * row_bytes_;
    return row + k / 8 * (is_swizzled() ? kCoreRowBytes : leading_bytes_) + k % 8 * 2;
  }

  constexpr int mn_major_offset(int mn, int k) const {
    const int mn_step = is_swizzled() ? leading_bytes_ : stride_bytes_;
    const int k_step = is_swizzled() ? stride_bytes_ : leading_bytes_;
    const int row = k / 8 * k_step + k % 8 * row_bytes_;
    return row + mn * 2 / row_bytes_ * mn_step + mn * 2 % row_bytes_;
  }

  std::uint64_t bits_;
  int start_;
  int leading_bytes_;
  int stride_bytes_;
  int row_bytes_;  ///< The swizzle's width, or 16 without one.
};

}  // namespace latentkv::emulator::sm90
