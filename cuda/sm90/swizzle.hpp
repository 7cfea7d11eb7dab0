// Shared memory layouts that wgmma can read, and their descriptors.
#pragma once

#include <cstdint>

#include "gpu/mma.hpp"

namespace latentkv::detail::gpu::sm90 {

inline constexpr int kWarpgroupThreads = 128;
/// A wgmma's M: the query rows of one warpgroup.
inline constexpr int kWarpgroupRows = 64;

inline constexpr int kPanelVecs = 8;
inline constexpr int kPanelColumns = kPanelVecs * kVecValues;
inline constexpr int kPanelRowBytes = kPanelVecs * kVecBytes;
/// A wgmma takes 16 columns of K, so a panel has four such K blocks.
inline constexpr int kPanelBlocks = kPanelColumns / kMmaSize;
/// The swizzle repeats every eight rows.
inline constexpr int kAtomRows = 8;
inline constexpr int kAtomBytes = kAtomRows * kPanelRowBytes;

/// 64 columns of a 16-bit matrix, in the 128-byte swizzle. Must be aligned to `kAtomBytes`.
template <int Rows>
struct Panel {
  Vec16B vecs[Rows][kPanelVecs];

  /// Columns 8 * vec to 8 * vec + 7 of a row.
  constexpr Vec16B* at(unsigned row, unsigned vec) { return &vecs[row][vec ^ row % kAtomRows]; }

  /// The address that `lane` gives ldmatrix or stmatrix for the 16 x 16 block at
  /// [first_row, 16 * block].
  constexpr Vec16B* fragment(unsigned first_row, unsigned block, unsigned lane) {
    return at(first_row + lane % kMmaSize, 2 * block + lane / kMmaSize);
  }
};

/// One K block of 64 rows without a swizzle, as 8 x 8 core matrices.
struct UnswizzledBlock {
  Vec16B vecs[kWarpgroupRows / kAtomRows][2][kAtomRows];
};

/// A wgmma operand in shared memory. The fields count units of 16 bytes.
template <class Gpu>
class Descriptor {
 public:
  /// Q, K or P: K runs along the rows of `panels`, an array of panels.
  template <int Rows>
  static LATENTKV_DEVICE Descriptor k_major(const Panel<Rows>* panels) {
    constexpr int kUnusedLeadingBytes = kVecBytes;
    return {panels, kUnusedLeadingBytes, kAtomBytes, kSwizzle128};
  }

  /// V: K runs down the rows of `panels`, and N across them.
  template <int Rows>
  static LATENTKV_DEVICE Descriptor n_major(const Panel<Rows>* panels) {
    return {panels, sizeof(Panel<Rows>), kAtomBytes, kSwizzle128};
  }

  static LATENTKV_DEVICE Descriptor k_major(const UnswizzledBlock* block) {
    return {block, sizeof(block->vecs[0][0]), sizeof(block->vecs[0]), kNoSwizzle};
  }

  LATENTKV_DEVICE std::uint64_t bits() const { return std::uint64_t{high_} << 32 | low_; }

  /// The operand that starts at `first_row`, a multiple of eight.
  LATENTKV_DEVICE Descriptor from_row(int first_row) const {
    return plus(first_row * kPanelRowBytes);
  }

  /// K block `block` of a K-major operand whose panels have `Rows` rows.
  template <int Rows>
  LATENTKV_DEVICE Descriptor k_block(int block) const {
    constexpr int kPanelBytes = sizeof(Panel<Rows>);
    return plus(block / kPanelBlocks * kPanelBytes + block % kPanelBlocks * 2 * kVecBytes);
  }

 private:
  static constexpr std::uint32_t kAddressMask = 0x3FFFF;
  static constexpr std::uint32_t kNoSwizzle = 0;
  static constexpr std::uint32_t kSwizzle128 = 1U << 30;

  LATENTKV_DEVICE Descriptor(const void* start, std::uint32_t leading_bytes,
                             std::uint32_t stride_bytes, std::uint32_t swizzle)
      : low_((Gpu::shared_offset(start) & kAddressMask) / kVecBytes | leading_bytes / kVecBytes
                                                                          << 16),
        high_(stride_bytes / kVecBytes | swizzle) {}

  LATENTKV_DEVICE Descriptor plus(int bytes) const {
    Descriptor moved = *this;
    moved.low_ += bytes / kVecBytes;
    return moved;
  }

  std::uint32_t low_;   ///< The start address, and the leading byte offset.
  std::uint32_t high_;  ///< The stride byte offset, and the swizzle mode.
};

}  // namespace latentkv::detail::gpu::sm90
