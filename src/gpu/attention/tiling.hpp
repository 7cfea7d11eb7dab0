// The compile-time tile sizes and shared memory layout of the MMA kernel.
#pragma once

#include <cstdint>

#include "gpu/attention/key_lookup.hpp"
#include "gpu/attention/row_mask.hpp"
#include "gpu/attention/softmax.hpp"
#include "gpu/mma.hpp"
#include "latentkv/config/attention_shape.hpp"

namespace latentkv::detail::gpu {

/// The widest key and value that a kernel takes; `Value` 0 means that the values alias the keys.
/// Narrower parts are padded with zeros in shared memory.
template <int Key, int Value>
struct Widths {
  static constexpr int kKey = Key;
  static constexpr int kRope = 64;
  static constexpr int kStoredValue = Value;

  static constexpr bool supports(const AttentionShape& shape) {
    const bool whole_blocks = shape.key_dim() % kMmaSize == 0 && shape.rope_dim() % kMmaSize == 0 &&
                              shape.value_dim() % kMmaSize == 0;
    const bool values_fit = shape.values_alias_keys() ? Value == 0 : shape.value_dim() <= Value;
    return whole_blocks && values_fit && shape.key_dim() <= kKey && shape.rope_dim() <= kRope;
  }
};

template <class Gpu, class PartWidths, int Rows, int WarpRows, int Slices, int Keys, int Stages>
struct Tiling : PartWidths {
  using PartWidths::kKey;
  using PartWidths::kRope;
  using PartWidths::kStoredValue;

  static constexpr int kRows = Rows;
  static constexpr int kTileRows = Rows;      ///< Of the schedule's Q tiles. See SubTiled.
  static constexpr int kWarpRows = WarpRows;  ///< Rows of Q and O in one warp's registers.
  static constexpr int kSlices = Slices;      ///< Warps that share rows and divide the columns.
  static constexpr int kKeys = Keys;          ///< Keys in a key tile.
  static constexpr int kStages = Stages;      ///< Pipeline stages. 1 without asynchronous copies.
  static constexpr int kThreads = Rows / WarpRows * Slices * Gpu::kLanes;
  static constexpr int kLanesPerKey = kThreads / Keys;

  // A key tile's row, in 16-bit elements: key, rope, value and padding. The stride is an odd number
  // of 16-byte vectors, so that neighbouring rows start in different banks.
  static constexpr int kPad = kVecBytes / 2;
  static constexpr int kQkDim = kKey + kRope;
  static constexpr int kValue = kStoredValue > 0 ? kStoredValue : kKey;
  static constexpr int kValueColumn = kStoredValue > 0 ? kQkDim : 0;
  static constexpr int kStride = kQkDim + kStoredValue + kPad;
  static constexpr int kParts = kStoredValue > 0 ? 3 : 2;

  static constexpr int first_column(int part) { return part == 0 ? 0 : kKey + (part - 1) * kRope; }
  static constexpr int columns(int part) {
    return part == 0 ? kKey : (part == 1 ? kRope : kStoredValue);
  }

  /// The start of shared memory. The key tiles follow.
  struct alignas(kVecBytes) Shared {
    /// Each slice's partial logits. Keys are in WarpMma's lane order within each block of 16.
    float logits[Slices][Keys / kMmaSize][Rows][kMmaSize];
    std::uint16_t probs[Rows][Keys + kPad];
    // Per-thread state, kept here to save registers.
    KeyLookup lookup;
    RowMask masks[Rows];
    RowSoftmax<Gpu> softmaxes[Rows][kLanesPerRow];

    float query_scales[Rows];  ///< Used only where f16 queries are scaled up.
    float rescales[Rows];
    float output_scales[Rows];
    std::int32_t key_valid[Stages][Keys];
  };

  static constexpr int kTileElements = Keys * kStride;
  static constexpr int shared_bytes(int tiles) {
    return static_cast<int>(sizeof(Shared)) + tiles * kTileElements * 2;
  }
  /// A format with a residual (cache_codecs.hpp) takes two tiles.
  static constexpr int kMaxSharedBytes = shared_bytes(max(Stages, 2));

  static LATENTKV_DEVICE Shared& shared() {
    return *reinterpret_cast<Shared*>(Gpu::shared_memory());
  }
  static LATENTKV_DEVICE std::uint16_t* tile(int index) {
    return reinterpret_cast<std::uint16_t*>(&shared() + 1) + std::ptrdiff_t{index} * kTileElements;
  }

  static constexpr const std::uint16_t* block_at(const std::uint16_t* tile, int row, int column) {
    const int offset = row * kStride + column;
    return tile + offset;
  }

  static_assert(kQkDim % (Slices * kMmaSize) == 0 && kValue % (Slices * kMmaSize) == 0);
  static_assert(Keys <= 32 && kLanesPerKey >= 8 && Rows % Keys == 0);
};

/// `Base` on a schedule whose Q tiles have `TileRows` rows, which it takes in several sub-tiles.
/// This lets it stand in for a kernel with larger tiles.
template <class Base, int TileRows>
struct SubTiled : Base {
  static constexpr int kTileRows = TileRows;
};

using Latent512 = Widths<512, 0>;
using Latent256 = Widths<256, 0>;
using HeadDim128 = Widths<128, 128>;
using HeadDim256 = Widths<256, 256>;

}  // namespace latentkv::detail::gpu
