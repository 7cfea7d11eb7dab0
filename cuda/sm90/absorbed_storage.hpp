// The sizes and the shared memory of the absorbed kernel (absorbed_kernel.hpp).
#pragma once

#include <cstdint>

#include "arguments.hpp"
#include "softmax.hpp"

namespace latentkv::detail::gpu::sm90 {

/// A KV split, as the QK warpgroup announces it to the block.
struct QueuedSplit {
  struct alignas(kVecBytes) Header {
    int tile;  ///< An index into the schedule's Q tiles, or -1 after the block's last split.
    int first_key;
    int end_key;
    int partial_row;

    LATENTKV_DEVICE KvSplit with(const QTile& q_tile) const {
      return {q_tile, /*kv_head=*/0, first_key, end_key, partial_row};
    }
  };

  Header header;
  KeyLookup lookup;
};

/// This fills nearly all of the 227 KiB that a block can have.
struct AbsorbedStorage {
  static constexpr int kRows = kWarpgroupRows;  ///< Query rows, and keys in a key tile.
  static constexpr int kLatent = 512;
  static constexpr int kLatentPanels = kLatent / kPanelColumns;
  static constexpr int kStages = 3;
  /// The QK warpgroup announces splits two ahead, while PV may still be two behind.
  static constexpr int kQueueLength = 5;
  static constexpr int kQkThreads = kWarpgroupThreads;
  static constexpr int kPvThreads = 2 * kWarpgroupThreads;
  static constexpr int kQuads = kQkThreads / kLanesPerRow;

  /// A split's queries, or one of its key tiles.
  struct Stage {
    Panel<kRows> latent[kLatentPanels];
    Panel<kRows> rope;  ///< Once QK has read a key tile's rope, P takes its place.
  };

  Stage stages[kStages];
  // The part of Q that is not held in registers.
  Panel<kRows> query_rope;
  UnswizzledBlock query_tail;  ///< The last 16 latent columns.

  QueuedSplit queue[kQueueLength];
  Vector<float, kThreadRows> output_scales[2][kQuads];  ///< For even and odd splits.
  KeyBits<kRows> valid_keys[kStages];
  std::uint64_t full_barriers[kStages];  ///< mbarriers: the loader has filled the stage.
  std::uint64_t qk_done[kStages];        ///< mbarriers: QK has taken the queries, or has stored P.
  SchedulerState next_work;              ///< The first split that is not queued yet.
  Rescales rescales[kStages][kQuads];

  template <class Gpu>
  static LATENTKV_DEVICE AbsorbedStorage& get() {
    return *reinterpret_cast<AbsorbedStorage*>(Gpu::shared_memory());
  }

  /// The queue entry of the block's `number`-th split.
  constexpr QueuedSplit& queued(unsigned number) { return queue[number % kQueueLength]; }
};

static_assert(sizeof(AbsorbedStorage) <= 227 << 10);

}  // namespace latentkv::detail::gpu::sm90
