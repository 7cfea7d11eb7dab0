// Loads a KV split's key tiles into shared memory, ahead of their use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/key_lookup.hpp"
#include "gpu/attention/row_loader.hpp"
#include "gpu/attention/schedule.hpp"

namespace latentkv::detail::gpu {

/// Rows that need no conversion (`can_copy`) are loaded while earlier tiles are computed: through a
/// multi-stage cp.async pipeline on NVIDIA, and through registers on AMD. Other rows are converted
/// just before their use, while the next tile's rows are prefetched into L2.
template <class Gpu, class Tiling, DType Type>
class KeyLoader {
 public:
  /// No thread may still be reading the key tiles. A barrier must precede the first `next`.
  LATENTKV_DEVICE KeyLoader(const AttentionParams& params, const KvSplit& split, bool can_copy)
      : params_(params),
        direct_(can_copy),
        kv_head_(split.kv_head),
        position_(split.first_key + Row().index()) {
    KeyLookup lookup = KeyLookup::of(params, split.tile);
    lookup.keys.end = min(lookup.keys.end, split.end_key);
    if (Gpu::reload(Gpu::thread()) == 0) Gpu::store(&Tiling::shared().lookup, lookup);
    entry_ = lookup.entry<Gpu>(params, next_cache(), position_);
    if (!can_copy) return;
    if constexpr (kMultistage) {
      LATENTKV_GPU_NO_UNROLL
      for (int stage = 0; stage < Tiling::kStages - 1; ++stage) {
        start_copies(lookup, stage);
      }
    } else {
      start_loads(lookup);
    }
  }

  /// The stage whose tile stays free until the first `next`.
  LATENTKV_DEVICE int free_stage() const { return stage_; }

  /// Returns the stage that holds the next key tile. Includes a barrier, after which no thread
  /// reads the previous tile.
  LATENTKV_DEVICE int next() {
    if constexpr (kMultistage) {
      if (direct_) return next_stage();
    }
    Gpu::barrier();
    if (kMultistage || !direct_) {
      convert();
    } else {
      Row().template store<Tiling::kParts>(vecs_, Tiling::tile(0));
      set_key_exists(0, key_exists_);
    }
    Gpu::barrier();
    if (!kMultistage && direct_) start_loads(stored_lookup());
    return 0;
  }

 private:
  using Row = RowLoader<Gpu, Tiling, Type>;
  static constexpr bool kMultistage = Tiling::kStages > 1;

  static LATENTKV_DEVICE KeyLookup stored_lookup() { return Gpu::load(&Tiling::shared().lookup); }

  /// The cache of the next tile to load.
  LATENTKV_DEVICE const KvCacheParams& next_cache() const {
    return Gpu::reload(params_).template cache_at<Gpu>(position_);
  }

  /// Returns the location in `cache` of this thread's key in the next tile to load, and looks up
  /// the one after.
  LATENTKV_DEVICE KeyLocation next_location(const KeyLookup& lookup, const KvCacheParams& cache) {
    const KeyLocation location = KeyLocation::of(params_, cache, entry_, position_);
    position_ += Tiling::kKeys;
    entry_ = lookup.entry<Gpu>(params_, next_cache(), position_);
    return location;
  }

  LATENTKV_DEVICE typename Row::Sources next_sources(const KeyLookup& lookup) {
    const KvCacheParams& cache = next_cache();
    const KeyLocation location = next_location(lookup, cache);
    typename Row::Sources sources{.exist = location.exists()};
    LATENTKV_GPU_UNROLL
    for (int part = 0; part < Tiling::kParts; ++part) {
      sources.rows[part] = location.address(cache, part, kv_head_);
    }
    return sources;
  }

  static LATENTKV_DEVICE void set_key_exists(int stage, bool exists) {
    const Row row{};
    if (row.lane() == 0)
      Gpu::store(&Tiling::shared().key_valid[stage][row.index()], exists ? 1 : 0);
  }

  /// Past the last tile an empty group is committed, as `cp_async_wait` counts groups.
  LATENTKV_DEVICE void start_copies(const KeyLookup& lookup, int stage) {
    const int first_key = position_ / Tiling::kKeys * Tiling::kKeys;
    if (first_key < lookup.keys.end) {
      const typename Row::Sources sources = next_sources(lookup);
      Row().copy_async(params_, sources, Tiling::tile(stage));
      set_key_exists(stage, sources.exist);
    }
    Gpu::cp_async_commit();
  }

  LATENTKV_DEVICE int next_stage() {
    Gpu::template cp_async_wait<Tiling::kStages - 2>();
    Gpu::barrier();
    start_copies(stored_lookup(), stage_);
    stage_ = stage_ == Tiling::kStages - 1 ? 0 : stage_ + 1;
    return stage_;
  }

  LATENTKV_DEVICE void start_loads(const KeyLookup& lookup) {
    const typename Row::Sources sources = next_sources(lookup);
    Row().template load<Tiling::kParts>(params_, sources, vecs_);
    key_exists_ = sources.exist;
  }

  LATENTKV_DEVICE void convert() {
    const KvCacheParams& cache = next_cache();
    const KeyLocation location = next_location(stored_lookup(), cache);
    set_key_exists(0, location.exists());
    prefetch(next_cache());
    LATENTKV_GPU_NO_UNROLL
    for (int part = 0; part < Tiling::kParts; ++part) {
      Row().convert_key(cache.parts[part], location.row(cache, part, kv_head_), part,
                        Tiling::tile(0));
    }
  }

  LATENTKV_DEVICE void prefetch(const KvCacheParams& cache) const {
    constexpr int kLineBytes = 128;
    const KeyLocation location = KeyLocation::of(params_, cache, entry_, position_);
    const std::byte* const scales = location.row(cache, key_part, 0).scales;
    if (scales != nullptr && Row().lane() == 0) Gpu::prefetch(scales);
    LATENTKV_GPU_NO_UNROLL
    for (int part = 0; part < Tiling::kParts && location.exists(); ++part) {
      // A part may start anywhere in a cache line, so its last byte may lie in one more line.
      const int last = part_bytes(cache.parts[part].format, cache.parts[part].width) - 1;
      for (int byte = Row().lane() * kLineBytes; last >= 0 && byte < last + kLineBytes;
           byte += Row::kLanes * kLineBytes) {
        Gpu::prefetch(location.address(cache, part, kv_head_) + min(byte, last));
      }
    }
  }

  const AttentionParams& params_;
  bool direct_;
  int kv_head_;
  int position_;
  int entry_ = -1;                                 ///< The table entry of `position_`.
  int stage_ = direct_ ? Tiling::kStages - 1 : 0;  ///< The stage being computed on.
  typename Row::Vecs vecs_{};
  bool key_exists_ = false;
};

}  // namespace latentkv::detail::gpu
