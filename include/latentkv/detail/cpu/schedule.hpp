// The split-KV scheduler, which partitions a call's tiles among workers. Independent of the
// instruction set.
//
// As in stream-K, the keys of all tiles are laid end to end and divided into one range of equal
// cost per worker. A tile that spans several workers is computed in KV splits. Each split writes a
// *partial* softmax state, and a later phase merges them. So one long sequence uses every worker,
// and at most workers - 1 tiles need merging.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "latentkv/detail/core/arena.hpp"
#include "latentkv/detail/core/math.hpp"
#include "latentkv/detail/cpu/tiles.hpp"

namespace latentkv::detail {

/// The fixed KV splits of batch-invariant mode. Every row is computed split by split and merged
/// from left to right, by one worker or by several. Splits grow with the position, eight to each
/// doubling, so the number of a sequence's partial states is logarithmic in its length.
struct InvariantSplits {
  static constexpr int kMinSplitKeys = 8 * kTileKeys;
  static constexpr int kDoublingBits = 3;
  static constexpr int kPerDoubling = 1 << kDoublingBits;

  /// The split that holds `position`.
  static constexpr int index(int position) {
    // The split's index if every split had the minimum length.
    const auto uniform_index = static_cast<unsigned>(position / kMinSplitKeys);
    const int doublings =
        std::max(static_cast<int>(std::bit_width(uniform_index)) - (kDoublingBits + 1), 0);
    return doublings * kPerDoubling + static_cast<int>(uniform_index >> doublings);
  }

  static constexpr int start(int index) {
    const int doublings = std::max(index / kPerDoubling - 1, 0);
    return ((index - doublings * kPerDoubling) << doublings) * kMinSplitKeys;
  }
};

/// Where one worker's range ends and the next one's begins.
struct SplitPoint {
  QTileId tile;
  int key = 0;  ///< 0: before the tile. Otherwise a position strictly inside the tile's keys.
  /// For a point inside a tile, the index of the partial state of the KV split that begins here. If
  /// this is the tile's first split point, the split that ends here has index `partial - 1`.
  int partial = 0;
};

/// A tile that is computed in KV splits, and the partial states to merge for it.
struct SplitTile {
  QTileId tile;
  int first_partial = 0;
  int partials = 0;
};

/// Lives in the workspace, so that later layers may reuse it.
struct Schedule {
  struct Counts {
    int workers = 0;  ///< The number of workers that have work.
    int split_tiles = 0;
  };

  Counts* counts;
  SplitPoint* split_points;  ///< [workers + 1]
  SplitTile* split_tiles;

  static Schedule allocate(Arena& arena, int max_workers) {
    return {arena.take<Counts>(1), arena.take<SplitPoint>(max_workers + 1),
            arena.take<SplitTile>(max_workers)};
  }
};

/// How many partial states a plan keeps room for.
constexpr int max_partials(const PlanOptions& options) {
  const int boundaries = options.max_workers - 1;
  if (!options.batch_invariant) return 2 * boundaries;
  // Room to split this many tiles of the maximum length, or more short ones.
  constexpr int kLongTiles = 4;
  const int splits = InvariantSplits::index(options.max_kv_length) + 1;
  return 2 * boundaries + splits * std::min(boundaries, kLongTiles);
}

class Scheduler {
 public:
  Scheduler(const AttentionShape& shape, const PlanOptions& options, const QTiler& tiling,
            TileLimits limits)
      : tiling_(tiling),
        multiply_adds_per_pair_(shape.key_dim() + shape.rope_dim() + shape.value_dim()),
        limits_(limits),
        invariant_(options.batch_invariant),
        max_partials_(max_partials(options)) {}

  void write(const Schedule& schedule, int workers) {
    double total_cost = 0;
    for (QTileId id = tiling_.first(); workers > 1 && id < tiling_.end(); id = tiling_.next(id)) {
      total_cost += cost(tiling_.tile(id));
    }
    workers = static_cast<int>(std::clamp<double>(total_cost / kMinWorkPerWorker, 1, workers));
    *schedule.counts = {.workers = workers};
    schedule.split_points[0] = {tiling_.first()};

    int worker = 1;
    double done = 0;
    for (QTileId id = tiling_.first(); worker < workers && id < tiling_.end();
         id = tiling_.next(id)) {
      const QTile tile = tiling_.tile(id);
      for (; worker < workers; ++worker) {
        const double fraction = (total_cost * worker / workers - done) / cost(tile);
        if (!place_split_point(schedule, worker, id, tile.keys, fraction)) break;
      }
      done += cost(tile);
    }
    std::fill(schedule.split_points + worker, schedule.split_points + workers + 1,
              SplitPoint{tiling_.end()});
  }

 private:
  /// In multiply-adds: about the cost of waking a thread and merging its result.
  static constexpr double kMinWorkPerWorker = 5e5;
  /// Loading a key costs as much as computing this many rows against it.
  static constexpr int kKeyLoadCostInRows = 4;
  /// Loading a tile's queries and storing its outputs costs as much as this many keys.
  static constexpr int kTileOverheadInKeys = 12;

  /// The estimated cost of a tile, in multiply-adds.
  double cost(const QTile& tile) const {
    const bool few = tile.rows_per_kv_head() <= limits_.few_rows_threshold;
    const int rows = few ? tile.rows : round_up(tile.rows, limits_.row_multiple);
    const double keys = tile.keys.end - tile.keys.begin + kTileOverheadInKeys;
    return keys * (rows + kKeyLoadCostInRows * tile.kv_heads) * multiply_adds_per_pair_;
  }

  /// The nearest position at which a KV split may begin.
  int nearest_split_start(int position) const {
    if (!invariant_) return (position + kTileKeys / 2) / kTileKeys * kTileKeys;
    const int split = InvariantSplits::index(position);
    const int below = InvariantSplits::start(split);
    const int above = InvariantSplits::start(split + 1);
    return position - below < above - position ? below : above;
  }

  /// Begins `worker`'s range at `fraction` of the tile. Returns false if the range has to begin
  /// after the tile.
  bool place_split_point(const Schedule& schedule, int worker, QTileId id, KeyRange keys,
                         double fraction) {
    if (fraction >= 1) return false;
    const int wanted =
        keys.begin + static_cast<int>(std::max(fraction, 0.0) * (keys.end - keys.begin));
    const int key = wanted == keys.begin ? keys.begin : nearest_split_start(wanted);
    if (key <= keys.begin) {
      schedule.split_points[worker] = {id};
      return true;
    }
    if (key >= keys.end) return false;

    const SplitPoint& previous = schedule.split_points[worker - 1];
    if (previous.tile == id && previous.key > 0) {
      const int splits = splits_between(previous.key, key);
      schedule.split_points[worker] = {id, key, previous.partial + splits};
      if (!invariant_) {
        reserve_partials(schedule.split_tiles[schedule.counts->split_tiles - 1], splits);
      }
      return true;
    }
    const int partials = 1 + splits_between(key, keys.end);
    if (used_partials_ + partials > max_partials_) return false;
    SplitTile& split_tile = schedule.split_tiles[schedule.counts->split_tiles++];
    split_tile = {id, used_partials_, 0};
    reserve_partials(split_tile, partials);
    schedule.split_points[worker] = {id, key, split_tile.first_partial + 1};
    return true;
  }

  /// How many partial states one worker writes for keys [begin, end). `begin` is a split point.
  int splits_between(int begin, int end) const {
    if (begin == end) return 0;
    return invariant_ ? InvariantSplits::index(end - 1) - InvariantSplits::index(begin) + 1 : 1;
  }

  void reserve_partials(SplitTile& split_tile, int partials) {
    split_tile.partials += partials;
    used_partials_ += partials;
  }

  const QTiler& tiling_;
  int multiply_adds_per_pair_;
  TileLimits limits_;
  bool invariant_;
  int max_partials_;
  int used_partials_ = 0;
};

}  // namespace latentkv::detail
