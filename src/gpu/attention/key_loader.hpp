// Brings a piece's keys into shared memory, a step at a time and ahead of their use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/key_lookup.hpp"
#include "gpu/attention/row_loader.hpp"
#include "gpu/attention/schedule.hpp"

namespace latentkv::detail::gpu {

/// Rows that need no conversion (`direct`) travel while earlier steps are computed: in a ring of
/// asynchronous copies on NVIDIA, and through registers on AMD. Other rows are converted when their
/// step comes, and meanwhile the next step's are drawn into L2.
template <class Gpu, class Tiling, DType Type>
class KeyFeed {
 public:
  /// The tiles must be free. A barrier must follow before the first `next`.
  LATENTKV_DEVICE KeyFeed(const Call& call, const Piece& piece, bool direct)
      : call_(call),
        direct_(direct),
        kv_head_(piece.kv_head),
        position_(piece.first_key + Row().index()) {
    KeyFinder finder = KeyFinder::of(call, piece.tile);
    finder.keys.end = least(finder.keys.end, piece.end_key);
    if (Gpu::thread() == 0) Gpu::store(&Tiling::shared().finder, finder);
    entry_ = finder.entry<Gpu>(call, position_);
    if (!direct) return;
    if constexpr (kHasRing) {
      LATENTKV_GPU_NO_UNROLL
      for (int stage = 0; stage < Tiling::kStages - 1; ++stage) {
        start_copies(finder, stage);
      }
    } else {
      start_loads(finder);
    }
  }

  /// The stage whose tile stays free until the first `next`.
  LATENTKV_DEVICE int spare_stage() const { return stage_; }

  /// Returns the stage that holds the next step. Every thread has finished with the step before.
  LATENTKV_DEVICE int next() {
    if constexpr (kHasRing) {
      if (direct_) return next_in_ring();
    }
    Gpu::barrier();
    if (kHasRing || !direct_) {
      convert();
    } else {
      Row().template store<Tiling::kParts>(units_, Tiling::tile(0));
      mark(0, units_exist_);
    }
    Gpu::barrier();
    if (!kHasRing && direct_) start_loads(stored_finder());
    return 0;
  }

 private:
  using Row = TileRow<Gpu, Tiling, Type>;
  static constexpr bool kHasRing = Tiling::kStages > 1;

  static LATENTKV_DEVICE KeyFinder stored_finder() { return Gpu::load(&Tiling::shared().finder); }

  /// This thread's key in the next step that has not been started.
  LATENTKV_DEVICE KeyPlace take_key(const KeyFinder& finder) {
    const KeyPlace place = KeyPlace::of(call_, entry_, position_);
    position_ += Tiling::kKeys;
    entry_ = finder.entry<Gpu>(call_, position_);
    return place;
  }

  LATENTKV_DEVICE typename Row::Sources sources(KeyPlace place) const {
    typename Row::Sources sources{.exist = place.exists()};
    LATENTKV_GPU_UNROLL
    for (int part = 0; part < Tiling::kParts; ++part) {
      sources.rows[part] = place.address(call_, part, kv_head_);
    }
    return sources;
  }

  static LATENTKV_DEVICE void mark(int stage, bool exists) {
    const Row row;
    if (row.lane() == 0)
      Gpu::store(&Tiling::shared().key_exists[stage][row.index()], exists ? 1 : 0);
  }

  /// Beyond the last step the group is empty, which keeps the count that `wait_copies` relies on.
  LATENTKV_DEVICE void start_copies(const KeyFinder& finder, int stage) {
    const int first_key = position_ / Tiling::kKeys * Tiling::kKeys;
    if (first_key < finder.keys.end) {
      const KeyPlace place = take_key(finder);
      Row().copy_async(call_, sources(place), Tiling::tile(stage));
      mark(stage, place.exists());
    }
    Gpu::commit_copies();
  }

  LATENTKV_DEVICE int next_in_ring() {
    Gpu::template wait_copies<Tiling::kStages - 2>();
    Gpu::barrier();
    start_copies(stored_finder(), stage_);
    stage_ = stage_ == Tiling::kStages - 1 ? 0 : stage_ + 1;
    return stage_;
  }

  LATENTKV_DEVICE void start_loads(const KeyFinder& finder) {
    const KeyPlace place = take_key(finder);
    Row().template load<Tiling::kParts>(call_, sources(place), units_);
    units_exist_ = place.exists();
  }

  LATENTKV_DEVICE void convert() {
    const Call& call = Gpu::anew(call_);
    const KeyPlace place = take_key(stored_finder());
    mark(0, place.exists());
    prefetch(call, KeyPlace::of(call, entry_, position_));
    LATENTKV_GPU_NO_UNROLL
    for (int part = 0; part < Tiling::kParts; ++part) {
      Row().convert_key(call, place.row(call, part, kv_head_), part, Tiling::tile(0));
    }
  }

  LATENTKV_DEVICE void prefetch(const Call& call, KeyPlace place) const {
    constexpr int kLineBytes = 128;
    LATENTKV_GPU_NO_UNROLL
    for (int part = 0; part < Tiling::kParts && place.exists(); ++part) {
      // A part need not start on a line, so its last byte may lie in one more.
      const int last = part_bytes(call.parts[part].format, call.parts[part].width) - 1;
      for (int byte = Row().lane() * kLineBytes; last >= 0 && byte < last + kLineBytes;
           byte += Row::kLanes * kLineBytes) {
        Gpu::prefetch(place.address(call, part, kv_head_) + least(byte, last));
      }
    }
  }

  const Call& call_;
  bool direct_;
  int kv_head_;
  int position_;
  int entry_ = -1;                                 ///< Of `position_`.
  int stage_ = direct_ ? Tiling::kStages - 1 : 0;  ///< The one in use.
  typename Row::Units units_{};
  bool units_exist_ = false;
};

}  // namespace latentkv::detail::gpu
