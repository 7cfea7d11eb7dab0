// Sharing a call's tiles among workers. Knows no vectors.
//
// The tiles' keys are laid end to end and cut into shares of equal cost. A tile with a cut inside
// is computed in pieces, each into a *partial* state, which a later phase joins. So one long
// sequence uses every worker, and at most workers - 1 tiles need joining.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "latentkv/detail/core/arena.hpp"
#include "latentkv/detail/core/math.hpp"
#include "latentkv/detail/cpu/tiles.hpp"

namespace latentkv::detail {

/// The fixed pieces of batch-invariant mode. Every row is computed split by split and folded from
/// the left, by one worker or by several. Splits grow with the position, eight to each doubling, so
/// the partial states of a sequence number only the logarithm of its length.
struct InvariantSplits {
  static constexpr int kUnitKeys = 8 * kBlockKeys;
  static constexpr int kDoublingBits = 3;
  static constexpr int kPerDoubling = 1 << kDoublingBits;

  /// The split that holds `position`.
  static constexpr int index(int position) {
    const auto unit = static_cast<unsigned>(position / kUnitKeys);
    const int doublings = std::max(static_cast<int>(std::bit_width(unit)) - (kDoublingBits + 1), 0);
    return doublings * kPerDoubling + static_cast<int>(unit >> doublings);
  }

  static constexpr int start(int index) {
    const int doublings = std::max(index / kPerDoubling - 1, 0);
    return ((index - doublings * kPerDoubling) << doublings) * kUnitKeys;
  }
};

/// Where one worker's share ends and the next one's begins.
struct Cut {
  TileId tile;
  int key = 0;  ///< 0: before the tile. Otherwise a position strictly inside the tile's keys.
  /// For a cut inside a tile, the partial state of the piece that begins here. If this is the
  /// tile's first cut, the piece that ends here has the state before it.
  int partial = 0;
};

/// A tile that was computed in pieces.
struct Join {
  TileId tile;
  int first_partial = 0;
  int partials = 0;
};

/// Lives in the workspace, so that later layers may reuse it.
struct Schedule {
  struct Counts {
    int workers = 0;  ///< Those that have a share.
    int joins = 0;
  };

  Counts* counts;
  Cut* cuts;  ///< [workers + 1]
  Join* joins;

  static Schedule take(Arena& arena, int max_workers) {
    return {arena.take<Counts>(1), arena.take<Cut>(max_workers + 1), arena.take<Join>(max_workers)};
  }
};

/// How many partial states a plan keeps room for.
constexpr int max_partials(const PlanOptions& options) {
  const int cuts = options.max_workers - 1;
  if (!options.batch_invariant) return 2 * cuts;
  // Room to cut this many tiles of the greatest length, or more short ones.
  constexpr int kLongTiles = 4;
  const int splits = InvariantSplits::index(options.max_kv_length) + 1;
  return 2 * cuts + splits * std::min(cuts, kLongTiles);
}

class Scheduler {
 public:
  Scheduler(const AttentionShape& shape, const PlanOptions& options, const Tiling& tiling,
            int row_multiple)
      : tiling_(tiling),
        products_per_pair_(shape.key_dim() + shape.rope_dim() + shape.value_dim()),
        row_multiple_(row_multiple),
        invariant_(options.batch_invariant),
        max_partials_(max_partials(options)) {}

  void write(const Schedule& schedule, int workers) {
    double total = 0;
    for (TileId id = tiling_.first(); workers > 1 && id < tiling_.end(); id = tiling_.next(id)) {
      total += cost(tiling_.tile(id));
    }
    workers = static_cast<int>(std::clamp<double>(total / kSmallestShare, 1, workers));
    *schedule.counts = {.workers = workers};
    schedule.cuts[0] = {tiling_.first()};

    int worker = 1;
    double done = 0;
    for (TileId id = tiling_.first(); worker < workers && id < tiling_.end();
         id = tiling_.next(id)) {
      const Tile tile = tiling_.tile(id);
      for (; worker < workers; ++worker) {
        const double fraction = (total * worker / workers - done) / cost(tile);
        if (!place_cut(schedule, worker, id, tile.keys, fraction)) break;
      }
      done += cost(tile);
    }
    std::fill(schedule.cuts + worker, schedule.cuts + workers + 1, Cut{tiling_.end()});
  }

 private:
  // Costs count multiply-adds.
  static constexpr double kSmallestShare = 5e5;  ///< About what waking a thread and joining costs.
  static constexpr int kLoadingInRows = 4;       ///< Loading a key costs as much as this many rows.
  static constexpr int kSetUpInKeys = 12;  ///< Likewise a tile's queries and outputs, in keys.

  double cost(const Tile& tile) const {
    const int rows = tile.rows <= kLoadingInRows ? tile.rows : round_up(tile.rows, row_multiple_);
    const double keys = tile.keys.end - tile.keys.begin + kSetUpInKeys;
    return keys * (rows + kLoadingInRows) * products_per_pair_;
  }

  /// The nearest position at which a piece may begin.
  int snap(int position) const {
    if (!invariant_) return (position + kBlockKeys / 2) / kBlockKeys * kBlockKeys;
    const int split = InvariantSplits::index(position);
    const int below = InvariantSplits::start(split);
    const int above = InvariantSplits::start(split + 1);
    return position - below < above - position ? below : above;
  }

  /// Begins `worker`'s share at `fraction` of the tile. False if it has to begin after the tile.
  bool place_cut(const Schedule& schedule, int worker, TileId id, KeyRange keys, double fraction) {
    if (fraction >= 1) return false;
    const int wanted =
        keys.begin + static_cast<int>(std::max(fraction, 0.0) * (keys.end - keys.begin));
    const int key = wanted == keys.begin ? keys.begin : snap(wanted);
    if (key <= keys.begin) {
      schedule.cuts[worker] = {id};
      return true;
    }
    if (key >= keys.end) return false;

    const Cut& previous = schedule.cuts[worker - 1];
    if (previous.tile == id && previous.key > 0) {
      const int pieces = pieces_between(previous.key, key);
      schedule.cuts[worker] = {id, key, previous.partial + pieces};
      if (!invariant_) claim(schedule.joins[schedule.counts->joins - 1], pieces);
      return true;
    }
    const int partials = 1 + pieces_between(key, keys.end);
    if (used_partials_ + partials > max_partials_) return false;
    Join& join = schedule.joins[schedule.counts->joins++];
    join = {id, used_partials_, 0};
    claim(join, partials);
    schedule.cuts[worker] = {id, key, join.first_partial + 1};
    return true;
  }

  /// The partial states that one worker writes for keys [begin, end), which begin at a cut.
  int pieces_between(int begin, int end) const {
    if (begin == end) return 0;
    return invariant_ ? InvariantSplits::index(end - 1) - InvariantSplits::index(begin) + 1 : 1;
  }

  void claim(Join& join, int partials) {
    join.partials += partials;
    used_partials_ += partials;
  }

  const Tiling& tiling_;
  int products_per_pair_;
  int row_multiple_;
  bool invariant_;
  int max_partials_;
  int used_partials_ = 0;
};

}  // namespace latentkv::detail
