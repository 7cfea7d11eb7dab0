// Loads from global memory at any alignment.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/primitives.hpp"

namespace latentkv::detail::gpu {

/// Little-endian loads at any alignment, in as few accesses as the alignment allows.
template <class Gpu>
struct Unaligned {
  static LATENTKV_DEVICE std::uint32_t half(const std::byte* bytes) {
    if (is_aligned(bytes, 2)) return load_as<std::uint16_t>(bytes);
    return load_as<std::uint8_t>(bytes) | load_as<std::uint8_t>(bytes + 1) << 8;
  }

  static LATENTKV_DEVICE std::uint32_t word(const std::byte* bytes) {
    if (is_aligned(bytes, 4)) return load_as<std::uint32_t>(bytes);
    return half(bytes) | half(bytes + 2) << 16;
  }

  static LATENTKV_DEVICE Vec16B vec(const std::byte* bytes) {
    if (is_aligned(bytes, kVecBytes)) return Gpu::load(reinterpret_cast<const Vec16B*>(bytes));
    // One word at a time, shifted in. Unrolling this loop would need many more registers.
    Vec16B words{};
    LATENTKV_GPU_NO_UNROLL
    for (int offset = 0; offset < kVecBytes; offset += 4) {
      words = {{words[1], words[2], words[3], word(bytes + offset)}};
    }
    return words;
  }

 private:
  template <class T>
  static LATENTKV_DEVICE std::uint32_t load_as(const std::byte* bytes) {
    return Gpu::load(reinterpret_cast<const T*>(bytes));
  }
};

}  // namespace latentkv::detail::gpu
