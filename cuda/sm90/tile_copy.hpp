// Copies rows of Q, K or V into swizzled panels. The copies are cp.async and not TMA, so that any
// page size and sparse lists cost the same, and a key that does not exist is filled with zeros.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "swizzle.hpp"

namespace latentkv::detail::gpu::sm90 {

/// Bit k says whether key k of a tile exists.
template <int Keys>
using KeyBits = Vector<std::uint32_t, Keys / 32>;

/// One thread's share when `Threads` threads copy a tile of `Rows` rows. Eight neighbouring lanes
/// copy 128 bytes of one row, and a warp has consecutive rows.
template <class Gpu, int Rows, int Threads>
class TileCopy {
 public:
  /// The rows that this thread takes part in.
  static constexpr int kPasses = Rows * kPanelVecs / Threads;

  /// `first_thread` is the first of the copying threads in the block.
  LATENTKV_DEVICE explicit TileCopy(int first_thread)
      : thread_(Gpu::reload(Gpu::thread()) - first_thread) {}

  LATENTKV_DEVICE unsigned vec() const { return thread_ % kPanelVecs; }
  LATENTKV_DEVICE int row(int pass) const {
    return static_cast<int>(warp() * kWarpRows + row_in_warp(pass));
  }

  /// Copies this thread's vector of `Panels` panels from a row of 16-bit values. Writes zeros,
  /// without reading `source`, unless the row `exists`.
  template <int Panels>
  LATENTKV_DEVICE void copy(Panel<Rows>* panels, int pass, const void* source, bool exists) const {
    const Vec16B* const first = static_cast<const Vec16B*>(source) + vec();
    LATENTKV_GPU_UNROLL
    for (std::ptrdiff_t panel = 0; panel < Panels; ++panel) {
      Gpu::copy_async(panels[panel].at(row(pass), vec()), first + panel * kPanelVecs, exists);
    }
  }

  /// Eight lanes copy the same rows, so each can compute the address of one pass's row. This
  /// returns the `address` that was computed for `pass`. Every lane of the warp must call it.
  LATENTKV_DEVICE const void* address_from(int pass, const void* address) const {
    const auto bits = reinterpret_cast<std::uint64_t>(address);
    const int mask = static_cast<int>(vec()) ^ pass;
    const std::uint64_t low = Gpu::shuffle_xor(static_cast<std::uint32_t>(bits), mask);
    const std::uint64_t high = Gpu::shuffle_xor(static_cast<std::uint32_t>(bits >> 32), mask);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle moves only integers.
    return reinterpret_cast<const void*>(high << 32 | low);
  }

  /// The bit of this thread's row among its warp's rows.
  LATENTKV_DEVICE std::uint32_t key_bit(int pass) const { return 1U << row_in_warp(pass); }

  /// Shifts `warp_bits` and not the bit, which would take a register for each pass.
  LATENTKV_DEVICE bool has_key_bit(std::uint32_t warp_bits, int pass) const {
    return ((warp_bits >> row_in_warp(0)) & (1U << pass * kRowsPerIter)) != 0;
  }

  /// Stores the `key_bit`s of all the warp's existing keys.
  LATENTKV_DEVICE void store_key_bits(KeyBits<Rows>* target, std::uint32_t warp_bits) const {
    if (lane() != 0) return;
    Gpu::store(reinterpret_cast<WarpBits*>(target) + warp(), static_cast<WarpBits>(warp_bits));
  }

 private:
  static constexpr int kRowsPerIter = Gpu::kLanes / kPanelVecs;
  static constexpr int kWarpRows = kRowsPerIter * kPasses;
  using WarpBits =
      std::conditional_t<kWarpRows == 8, std::uint8_t,
                         std::conditional_t<kWarpRows == 16, std::uint16_t, std::uint32_t>>;
  static_assert(8 * sizeof(WarpBits) == kWarpRows);

  LATENTKV_DEVICE unsigned warp() const { return thread_ / Gpu::kLanes; }
  LATENTKV_DEVICE unsigned lane() const { return thread_ % Gpu::kLanes; }
  LATENTKV_DEVICE unsigned row_in_warp(int pass) const {
    return pass * kRowsPerIter + lane() / kPanelVecs;
  }

  unsigned thread_;
};

}  // namespace latentkv::detail::gpu::sm90
