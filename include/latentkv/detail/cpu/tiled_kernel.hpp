// The three phases of a CPU attention call: schedule, attend, and merge the KV splits. TileOps does
// the arithmetic, so this file is independent of the instruction set.
#pragma once

#include <algorithm>
#include <bitset>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "latentkv/detail/cpu/schedule.hpp"
#include "latentkv/detail/cpu/tiles.hpp"
#include "latentkv/detail/kernels/host_backend.hpp"
#include "latentkv/detail/kernels/host_kernel.hpp"

namespace latentkv::detail {

/// Sums over a row's keys that estimate the error of `fast`; all zero in `exact`. p stands for
/// 2^(logit - row_max), and s for the standard deviation of a logit's noise in int16. AmxBf16Probs
/// has its own use for `logit`.
struct RowErrors {
  float* logit;  ///< [rows]: the sum of p * s.
  /// [rows]: the sums of p * s * |value| for each quantisation of the query, added in quadrature.
  float* correlated;
  float* variance;  ///< [rows]: the expected squared error of `acc`, if keys err independently.
  float* skipped;   ///< [rows]: the sum of p * |value| over the keys that `acc` leaves out.
};

/// The online softmax state of a tile's rows over the keys processed so far. Logits are in base 2.
struct SoftmaxState {
  float* row_max;       ///< [rows]: the maximum logit.
  float* row_sum;       ///< [rows]: the sum of 2^(logit - row_max).
  float* acc;           ///< [rows, stride]: the sum of 2^(logit - row_max) * value.
  std::int64_t stride;  ///< Floats between the rows of `acc`.
  RowErrors errors;
};

/// One instruction set's arithmetic on tiles. Immutable; `scratch` is one worker's own.
class TileOps {
 public:
  virtual ~TileOps() = default;

  virtual std::string_view name() const = 0;
  virtual TileLimits limits() const = 0;
  virtual std::size_t scratch_bytes() const = 0;
  virtual SoftmaxState allocate_state(Arena& arena) const = 0;

  virtual void load_queries(const AttentionCall& call, const QTile& tile, Arena scratch) const = 0;
  /// Overwrites `state` with the loaded queries' attention to `keys`. Returns false instead if
  /// `fallback` should do that.
  virtual bool attend(const AttentionCall& call, const QTile& tile, KeyRange keys, Arena scratch,
                      const SoftmaxState& state) const = 0;
  /// Merges one row of `other` into `state`. Merging with an empty state, on either side, gives the
  /// non-empty one bit for bit.
  virtual void merge_row(const SoftmaxState& state, const SoftmaxState& other, int row) const = 0;
  virtual void store_row(const AttentionArgs& args, const QTile& tile, const SoftmaxState& state,
                         int row) const = 0;

  /// Whether a row of the state over all the tile's keys is within the precision's error bound.
  virtual bool is_accurate(const SoftmaxState& state, int row) const = 0;
  /// The f32 arithmetic for rows that are not accurate, or null if all rows are. It takes the same
  /// tiles and states.
  virtual const TileOps* fallback() const = 0;
  /// Whether the fallback computes this tile faster.
  virtual bool prefers_fallback(const QTile& tile) const = 0;
  /// Whether this tile is computed in int16.
  virtual bool quantises(const QTile& tile) const = 0;
};

class TiledKernel final : public HostKernel {
 public:
  TiledKernel(const AttentionShape& shape, const PlanOptions& options, const Executor& executor,
              std::unique_ptr<const TileOps> ops)
      : HostKernel(shape, options, executor), ops_(std::move(ops)) {
    Arena one_state;
    ops_->allocate_state(one_state);
    state_bytes_ = static_cast<std::int64_t>(one_state.bytes());
    const TileOps& fallback = ops_->fallback() == nullptr ? *ops_ : *ops_->fallback();
    scratch_bytes_ =
        static_cast<std::int64_t>(std::max(ops_->scratch_bytes(), fallback.scratch_bytes()));
  }

  std::string_view name() const override { return ops_->name(); }
  int num_phases() const override { return kMergePhase + 1; }

 private:
  static constexpr int kAttendPhase = 1;
  static constexpr int kMergePhase = 2;
  static constexpr int kSegmentKeyTiles = 32;
  /// int16's own error check refuses values that cancel enough to need shorter segments.
  static constexpr int kInt16SegmentKeyTiles = 512;
  static constexpr int kNoSplit = std::numeric_limits<int>::max();

  using RowBitset = std::bitset<kMaxTileRows>;

  struct Workspace {
    Schedule schedule;
    std::byte* scratch;         ///< [max_workers]
    std::byte* unsplit_states;  ///< [max_workers]: for a tile that one worker computes whole.
    std::byte* segment_states;  ///< [max_workers]: for the current segment.
    std::byte* partials;        ///< [max_partials]
  };

  /// One worker's pass over some keys of a tile.
  struct TileContext {
    const TileOps* ops;  ///< Becomes its fallback if it gives up.
    const AttentionCall& call;
    const QTile& tile;
    Arena scratch;
    SoftmaxState segment_state;
    /// The cache format for which `ops->load_queries` was last called.
    std::optional<CacheFormat> loaded_for = {};
  };

  Workspace partition(Arena& arena) const {
    const int workers = options().max_workers;
    return {Schedule::allocate(arena, workers), arena.take<std::byte>(workers * scratch_bytes_),
            arena.take<std::byte>(workers * state_bytes_),
            arena.take<std::byte>(workers * state_bytes_),
            arena.take<std::byte>(max_partials(options()) * state_bytes_)};
  }

  static Arena element(std::byte* array, int index, std::int64_t bytes) {
    return Arena({array + index * bytes, static_cast<std::size_t>(bytes)});
  }

  SoftmaxState state_at(std::byte* states, int index) const {
    Arena arena = element(states, index, state_bytes_);
    return ops_->allocate_state(arena);
  }

  QTiler tiling_of(const AttentionArgs& args) const {
    return {shape(), options().mask, ops_->limits(), args, first_extra_key(args)};
  }

  /// The position of the extra cache's first key: the mask's width, rounded up to a key tile, or to
  /// a KV split in batch-invariant mode.
  int first_extra_key(const AttentionArgs& args) const {
    if (!args.extra) return kNoSplit;
    const int width = args.mask.sparse_width;
    return options().batch_invariant ? InvariantSplits::start(InvariantSplits::index(width - 1) + 1)
                                     : round_up(width, kTileKeys);
  }

  void reserve(Arena& arena) const override { partition(arena); }

  void schedule(const AttentionArgs& args, Arena arena, int workers) const override {
    const QTiler tiling = tiling_of(args);
    Scheduler(shape(), options(), tiling, ops_->limits()).write(partition(arena).schedule, workers);
  }

  int busy_workers(Arena arena, int phase, int /*workers*/) const override {
    const Schedule::Counts counts = *partition(arena).schedule.counts;
    return phase == kMergePhase && counts.split_tiles == 0 ? 0 : counts.workers;
  }

  void compute(const AttentionCall& call, Arena arena, int phase, int worker,
               int /*workers*/) const override {
    const Workspace workspace = partition(arena);
    if (worker >= workspace.schedule.counts->workers) return;
    if (phase == kAttendPhase) attend_phase(call, workspace, worker);
    if (phase == kMergePhase) merge_phase(call, workspace, worker);
  }

  void attend_phase(const AttentionCall& call, const Workspace& workspace, int worker) const {
    const QTiler tiling = tiling_of(call.args);
    const SplitPoint& from = workspace.schedule.split_points[worker];
    const SplitPoint& to = workspace.schedule.split_points[worker + 1];
    for (QTileId id = from.tile; id <= to.tile && id < tiling.end(); id = tiling.next(id)) {
      const KeyRange range{id == from.tile ? from.key : 0, id == to.tile ? to.key : kNoSplit};
      if (range.begin == range.end) continue;
      const QTile tile = tiling.tile(id);
      const KeyRange keys{std::max(range.begin, tile.keys.begin),
                          std::min(range.end, tile.keys.end)};
      TileContext run{ops_->prefers_fallback(tile) ? ops_->fallback() : ops_.get(), call, tile,
                      element(workspace.scratch, worker, scratch_bytes_),
                      state_at(workspace.segment_states, worker)};

      if (range.begin > 0) {
        attend_splits(run, keys, workspace, from.partial);
      } else if (range.end != kNoSplit) {
        attend_segments(run, keys, state_at(workspace.partials, to.partial - 1));
      } else {
        const SoftmaxState state = state_at(workspace.unsplit_states, worker);
        attend_segments(run, keys, state);
        RowBitset inaccurate;
        for (int row = 0; row < tile.rows; ++row) {
          inaccurate[row] = !store_if_accurate(call.args, tile, state, row);
        }
        recompute_rows(call, workspace, worker, tile, inaccurate);
      }
    }
  }

  static KeyRange invariant_split(int begin, int end) {
    return {begin, std::min(end, InvariantSplits::start(InvariantSplits::index(begin) + 1))};
  }

  /// The next segment: keys of one cache that share an accumulator. Long ranges are summed in
  /// segments, because small terms are lost when added to a large f32 accumulator.
  KeyRange next_segment(const TileContext& run, int begin, int end) const {
    if (options().batch_invariant) return invariant_split(begin, end);
    const int first_extra = first_extra_key(run.call.args);
    if (begin < first_extra) end = std::min(end, first_extra);
    const int key_tiles = run.ops->quantises(run.tile) ? kInt16SegmentKeyTiles : kSegmentKeyTiles;
    return {begin, std::min(end, (begin / kTileKeys + key_tiles) * kTileKeys)};
  }

  static bool attend_in_cache(TileContext& run, const AttentionCall& call, const QTile& tile,
                              KeyRange keys, const SoftmaxState& state) {
    const CacheFormat format = call.cache.layout.format();
    if (std::exchange(run.loaded_for, format) != format) {
      run.ops->load_queries(call, tile, run.scratch);
    }
    return run.ops->attend(call, tile, keys, run.scratch, state);
  }

  /// TileOps knows of one cache, so it gets each list of slots as a call of its own.
  bool attend_segment(TileContext& run, KeyRange keys, const SoftmaxState& state) const {
    const AttentionCall& call = run.call;
    if (!call.args.extra) return attend_in_cache(run, call, run.tile, keys, state);
    const int first_extra = first_extra_key(call.args);
    const bool is_extra = keys.begin >= first_extra;
    const SparseIndices lists =
        is_extra ? SparseIndices::extra(call.args) : SparseIndices::first(call.args);
    AttentionArgs args = call.args;
    args.mask = lists.as_mask();
    QTile tile = run.tile;
    tile.keys = {0, lists.length(tile.first_token)};
    const int offset = is_extra ? first_extra : 0;
    tile.in_extra_cache = is_extra;
    return attend_in_cache(run, {is_extra ? call.args.extra->cache : call.cache, args}, tile,
                           {keys.begin - offset, std::min(keys.end - offset, tile.keys.end)},
                           state);
  }

  /// Attends to the keys segment by segment, and merges each segment into `state`.
  void attend_segments(TileContext& run, KeyRange keys, const SoftmaxState& state) const {
    const auto attend_from = [&](int begin, const SoftmaxState& target) {
      while (true) {
        const KeyRange segment = next_segment(run, begin, keys.end);
        if (attend_segment(run, segment, target)) return segment.end;
        run.ops = run.ops->fallback();
        run.loaded_for.reset();
      }
    };
    for (int done = attend_from(keys.begin, state); done < keys.end;) {
      done = attend_from(done, run.segment_state);
      for (int row = 0; row < run.tile.rows; ++row) {
        run.ops->merge_row(state, run.segment_state, row);
      }
    }
  }

  /// Attends to the keys after a split point. Batch-invariant splits must be merged in order, so
  /// each gets a partial state of its own.
  void attend_splits(TileContext& run, KeyRange keys, const Workspace& workspace,
                     int partial) const {
    for (KeyRange split{0, keys.begin}; split.end < keys.end; ++partial) {
      split = options().batch_invariant ? invariant_split(split.end, keys.end) : keys;
      attend_segments(run, split, state_at(workspace.partials, partial));
    }
  }

  void merge_phase(const AttentionCall& call, const Workspace& workspace, int worker) const {
    const Schedule& schedule = workspace.schedule;
    for (const SplitTile& split_tile :
         std::span(schedule.split_tiles, schedule.counts->split_tiles)) {
      const QTile tile = tiling_of(call.args).tile(split_tile.tile);
      const SoftmaxState state = state_at(workspace.partials, split_tile.first_partial);
      const WorkRange rows = WorkRange::of(tile.rows, worker, schedule.counts->workers);
      RowBitset inaccurate;
      for (int row = static_cast<int>(rows.begin); row < rows.end; ++row) {
        for (int split = 1; split < split_tile.partials; ++split) {
          ops_->merge_row(state, state_at(workspace.partials, split_tile.first_partial + split),
                          row);
        }
        inaccurate[row] = !store_if_accurate(call.args, tile, state, row);
      }
      recompute_rows(call, workspace, worker, tile, inaccurate);
    }
  }

  bool store_if_accurate(const AttentionArgs& args, const QTile& tile, const SoftmaxState& state,
                         int row) const {
    // A tile that spans KV heads is in f32, though a NaN in it would fail the check.
    if (tile.kv_heads == 1 && !ops_->is_accurate(state, row)) return false;
    ops_->store_row(args, tile, state, row);
    return true;
  }

  /// Computes `rows` of the tile over all their keys in f32, and stores them. Rows that lie close
  /// together share one pass over the keys. Overwrites the worker's scratch and unsplit state.
  void recompute_rows(const AttentionCall& call, const Workspace& workspace, int worker,
                      const QTile& tile, const RowBitset& rows) const {
    if (rows.none()) return;
    const TileOps& ops = *ops_->fallback();
    const int max_gap = ops.limits().row_multiple;
    const SoftmaxState state = state_at(workspace.unsplit_states, worker);
    for (int first = 0; first < tile.rows; ++first) {
      if (!rows[first]) continue;
      int last = first;
      for (int row = first; row < tile.rows && row <= last + max_gap; ++row) {
        if (rows[row]) last = row;
      }
      const QTile slice = tile.slice(first, last + 1 - first);
      TileContext run{&ops, call, slice, element(workspace.scratch, worker, scratch_bytes_),
                      state_at(workspace.segment_states, worker)};
      attend_segments(run, slice.keys, state);
      for (int row = first; row <= last; ++row) {
        if (rows[row]) ops.store_row(call.args, slice, state, row - first);
      }
      first = last;
    }
  }

  std::unique_ptr<const TileOps> ops_;
  std::int64_t state_bytes_ = 0;
  std::int64_t scratch_bytes_ = 0;
};

}  // namespace latentkv::detail
