// The sizes and the shared memory of the prefill kernel (prefill_kernel.hpp).
#pragma once

#include <cstdint>

#include "arguments.hpp"
#include "tile_copy.hpp"

namespace latentkv::detail::gpu::sm90 {

/// A KV split, as the producer hands it to the consumers. A tile of 0 rows marks the end of the
/// work.
struct alignas(kVecBytes) AlignedKvSplit {
  KvSplit split;
};

/// `QkDim` is the width of a key with its rope part. `QRegBlocks` K blocks of Q stay in registers,
/// which saves shared memory bandwidth.
template <int QkDim, int Value, int Keys, int QRegBlocks>
struct PrefillTiling {
  static constexpr int kQkDim = QkDim;
  static constexpr int kValue = Value;
  static constexpr int kKeys = Keys;
  static constexpr int kQRegBlocks = QRegBlocks;
  static constexpr int kConsumers = 2;  ///< Warpgroups.
  static constexpr int kRows = kConsumers * kWarpgroupRows;
  static constexpr int kStages = 2;
  static constexpr int kQkPanels = QkDim / kPanelColumns;
  static constexpr int kValuePanels = Value / kPanelColumns;

  /// The mbarriers of one buffer.
  struct Barriers {
    std::uint64_t full;
    std::uint64_t empty;
  };

  struct Storage {
    Panel<kRows> queries[kQkPanels];
    Panel<Keys> keys[kStages][kQkPanels];
    Panel<Keys> values[kStages][kValuePanels];
    /// For even and odd splits. Each arrives with its queries, but is read until its epilogue.
    AlignedKvSplit splits[2];
    KeyBits<Keys> valid_keys[kStages];  ///< Guarded like `keys`.
    Barriers query_barriers;
    Barriers key_barriers[kStages];
    Barriers value_barriers[kStages];
  };

  template <class Gpu>
  static LATENTKV_DEVICE Storage& storage() {
    return *reinterpret_cast<Storage*>(Gpu::shared_memory());
  }

  /// A rope part, if there is one, must fill the last panel.
  static constexpr bool supports(const AttentionShape& shape) {
    const bool rope_fits = shape.rope_dim() == 0 || shape.rope_dim() == kPanelColumns;
    return !shape.values_alias_keys() && rope_fits && shape.key_dim() + shape.rope_dim() == QkDim &&
           shape.value_dim() == Value;
  }
};

using Prefill128 = PrefillTiling<128, 128, /*Keys=*/128, /*QRegBlocks=*/8>;
using Prefill192 = PrefillTiling<192, 128, /*Keys=*/128, /*QRegBlocks=*/8>;
using Prefill256 = PrefillTiling<256, 256, /*Keys=*/64, /*QRegBlocks=*/0>;

}  // namespace latentkv::detail::gpu::sm90
