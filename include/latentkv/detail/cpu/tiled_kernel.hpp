// The phases of a CPU attention call, over a TileEngine that does the arithmetic. Knows no vectors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <string_view>
#include <utility>

#include "latentkv/detail/cpu/schedule.hpp"
#include "latentkv/detail/cpu/tiles.hpp"
#include "latentkv/detail/kernels/host_backend.hpp"
#include "latentkv/detail/kernels/host_kernel.hpp"

namespace latentkv::detail {

/// The online softmax of a tile's rows over the keys met so far. Logits are in base 2.
struct TileState {
  float* largest;       ///< [rows]: the largest logit.
  float* total;         ///< [rows]: the sum of 2^(logit - largest).
  float* sums;          ///< [rows, stride]: the values, weighted likewise.
  std::int64_t stride;  ///< Of `sums`.
};

/// One instruction set's arithmetic on tiles. Immutable; `scratch` is one worker's own.
class TileEngine {
 public:
  virtual ~TileEngine() = default;

  virtual std::string_view name() const = 0;
  virtual TileLimits limits() const = 0;
  virtual std::size_t scratch_bytes() const = 0;
  virtual TileState take_state(Arena& arena) const = 0;

  virtual void load_queries(const AttentionArgs& args, const Tile& tile, Arena scratch) const = 0;
  /// Overwrites `state` with the loaded queries' attention to `keys`.
  virtual void attend(const AttentionCall& call, const Tile& tile, KeyRange keys, Arena scratch,
                      const TileState& state) const = 0;
  /// Adds `later` into `state`. An empty state on either side leaves the other's bits as they are.
  virtual void fold(const TileState& state, const TileState& later, int row) const = 0;
  virtual void store_row(const AttentionArgs& args, const Tile& tile, const TileState& state,
                         int row) const = 0;
};

class TiledKernel final : public HostKernel {
 public:
  TiledKernel(const AttentionShape& shape, const PlanOptions& options, const Executor& executor,
              std::unique_ptr<const TileEngine> engine)
      : HostKernel(shape, options, executor), engine_(std::move(engine)) {
    Arena one_state;
    engine_->take_state(one_state);
    state_bytes_ = static_cast<std::int64_t>(one_state.bytes());
    scratch_bytes_ = static_cast<std::int64_t>(engine_->scratch_bytes());
  }

  std::string_view name() const override { return engine_->name(); }
  int num_phases() const override { return kJoinPhase + 1; }

 private:
  static constexpr int kAttendPhase = 1;
  static constexpr int kJoinPhase = 2;
  static constexpr int kExactBlocks = 32;
  static constexpr int kFastBlocks = 512;
  static constexpr int kNoCut = std::numeric_limits<int>::max();

  struct Workspace {
    Schedule schedule;
    std::byte* scratch;       ///< [max_workers]
    std::byte* own_states;    ///< [max_workers]: for a tile that one worker computes whole.
    std::byte* piece_states;  ///< [max_workers]: for the piece at hand.
    std::byte* partials;      ///< [max_partials]
  };

  Workspace carve(Arena& arena) const {
    const int workers = options().max_workers;
    return {Schedule::take(arena, workers), arena.take<std::byte>(workers * scratch_bytes_),
            arena.take<std::byte>(workers * state_bytes_),
            arena.take<std::byte>(workers * state_bytes_),
            arena.take<std::byte>(max_partials(options()) * state_bytes_)};
  }

  static Arena element(std::byte* array, int index, std::int64_t bytes) {
    return Arena({array + index * bytes, static_cast<std::size_t>(bytes)});
  }

  TileState state_at(std::byte* states, int index) const {
    Arena arena = element(states, index, state_bytes_);
    return engine_->take_state(arena);
  }

  Tiling tiling_of(const AttentionArgs& args) const {
    return {shape(), options().mask, engine_->limits(), args};
  }

  void reserve(Arena& arena) const override { carve(arena); }

  void schedule(const AttentionArgs& args, Arena arena, int workers) const override {
    const Tiling tiling = tiling_of(args);
    Scheduler(shape(), options(), tiling, engine_->limits().row_multiple)
        .write(carve(arena).schedule, workers);
  }

  int busy_workers(Arena arena, int phase, int /*workers*/) const override {
    const Schedule::Counts counts = *carve(arena).schedule.counts;
    return phase == kJoinPhase && counts.joins == 0 ? 0 : counts.workers;
  }

  void compute(const AttentionCall& call, Arena arena, int phase, int worker,
               int /*workers*/) const override {
    const Workspace workspace = carve(arena);
    if (worker >= workspace.schedule.counts->workers) return;
    if (phase == kAttendPhase) attend_share(call, workspace, worker);
    if (phase == kJoinPhase) join_share(call.args, workspace, worker);
  }

  void attend_share(const AttentionCall& call, const Workspace& workspace, int worker) const {
    const Tiling tiling = tiling_of(call.args);
    const Cut& from = workspace.schedule.cuts[worker];
    const Cut& to = workspace.schedule.cuts[worker + 1];
    for (TileId id = from.tile; id <= to.tile && id < tiling.end(); id = tiling.next(id)) {
      const KeyRange share{id == from.tile ? from.key : 0, id == to.tile ? to.key : kNoCut};
      if (share.begin == share.end) continue;
      const Tile tile = tiling.tile(id);
      const KeyRange keys{std::max(share.begin, tile.keys.begin),
                          std::min(share.end, tile.keys.end)};
      engine_->load_queries(call.args, tile, element(workspace.scratch, worker, scratch_bytes_));

      if (share.begin > 0) {
        attend_apart(call, workspace, worker, tile, keys, from.partial);
      } else if (share.end != kNoCut) {
        attend_folded(call, workspace, worker, tile, keys,
                      state_at(workspace.partials, to.partial - 1));
      } else {
        const TileState state = state_at(workspace.own_states, worker);
        attend_folded(call, workspace, worker, tile, keys, state);
        for (int row = 0; row < tile.rows; ++row) {
          engine_->store_row(call.args, tile, state, row);
        }
      }
    }
  }

  static KeyRange invariant_split(int begin, int end) {
    return {begin, std::min(end, InvariantSplits::start(InvariantSplits::index(begin) + 1))};
  }

  /// The keys from `begin` that are summed into one state. Beside a dominant key, a block's weight
  /// can be too small to change an f32 sum, so long runs are summed in pieces.
  KeyRange piece_from(int begin, int end) const {
    if (options().batch_invariant) return invariant_split(begin, end);
    const int blocks = options().precision == Precision::exact ? kExactBlocks : kFastBlocks;
    return {begin, std::min(end, (begin / kBlockKeys + blocks) * kBlockKeys)};
  }

  /// Sums the keys piece by piece, folding each into `state`.
  void attend_folded(const AttentionCall& call, const Workspace& workspace, int worker,
                     const Tile& tile, KeyRange keys, const TileState& state) const {
    const Arena scratch = element(workspace.scratch, worker, scratch_bytes_);
    KeyRange piece = piece_from(keys.begin, keys.end);
    engine_->attend(call, tile, piece, scratch, state);
    while (piece.end < keys.end) {
      piece = piece_from(piece.end, keys.end);
      const TileState later = state_at(workspace.piece_states, worker);
      engine_->attend(call, tile, piece, scratch, later);
      for (int row = 0; row < tile.rows; ++row) {
        engine_->fold(state, later, row);
      }
    }
  }

  /// For keys after a cut. Invariant splits may be folded only after those before them, so each
  /// gets a partial state of its own.
  void attend_apart(const AttentionCall& call, const Workspace& workspace, int worker,
                    const Tile& tile, KeyRange keys, int partial) const {
    for (KeyRange part{0, keys.begin}; part.end < keys.end; ++partial) {
      part = options().batch_invariant ? invariant_split(part.end, keys.end) : keys;
      attend_folded(call, workspace, worker, tile, part, state_at(workspace.partials, partial));
    }
  }

  void join_share(const AttentionArgs& args, const Workspace& workspace, int worker) const {
    const Schedule& schedule = workspace.schedule;
    for (const Join& join : std::span(schedule.joins, schedule.counts->joins)) {
      const Tile tile = tiling_of(args).tile(join.tile);
      const TileState state = state_at(workspace.partials, join.first_partial);
      const Share rows = Share::of(tile.rows, worker, schedule.counts->workers);
      for (int row = static_cast<int>(rows.begin); row < rows.end; ++row) {
        for (int piece = 1; piece < join.partials; ++piece) {
          engine_->fold(state, state_at(workspace.partials, join.first_partial + piece), row);
        }
        engine_->store_row(args, tile, state, row);
      }
    }
  }

  std::unique_ptr<const TileEngine> engine_;
  std::int64_t state_bytes_ = 0;
  std::int64_t scratch_bytes_ = 0;
};

}  // namespace latentkv::detail
