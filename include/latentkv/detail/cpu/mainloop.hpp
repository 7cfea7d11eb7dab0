// The FlashAttention mainloop over one tile of query rows: QK, online softmax and PV for each key
// tile. It takes every shape, cache format, mask, precision and instruction set. Only
// gqa_mainloop.hpp has another loop, for one memory-bound case.
//
// The `Gemms` parameter is a view of a worker's scratch memory, and provides:
//
//   keys_per_tile()
//   kApproximate      whether a row's result may need to be computed again
//   kComputesInF32    whether its products are those of `exact`
//   kQuantises        whether it quantises its operands to int16
//   Scope             sets the thread up for the GEMMs while it lives
//   load_queries(shape, call, tile)   unless kQuantises
//   qk(step)          writes logits()
//   logits()          [keys, kLogitsStride]; the softmax overwrites it with the probabilities
//   pv(step, state)   adds the probabilities times the values to the accumulators
//
// The GEMMs of `fast` set kApproximate, and also provide:
//
//   set_skip_budget(share, rows)                starts a range that has this share of the keys
//   prepare_probs(first_row, keys, ...)         readies kLanes rows for PV, and adds their error
//   is_accurate(shape, state, row)              whether the row's error is within the bound
//
// Those that do not compute in f32 also provide:
//
//   few_rows_threshold(shape, in_place)         up to which the few-row GEMMs are faster
//   is_too_small(shape, tile)                   whether f32 is faster for the tile
//   should_fall_back(state, rows)               whether f32 should take over
//
// Those that set kQuantises also provide:
//
//   quantise_queries(shape, call, tile, seed)   rounds the queries differently for each seed
//   should_requantise(state, rows)              whether their rounding error is adding up
//   flush_query_errors(errors, rows)            completes the estimate for one rounding
//   flag_noisy_keys(tile_mask, rows, errors)    completes the key tile's estimate
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "latentkv/detail/cpu/kernel_traits.hpp"
#include "latentkv/detail/cpu/key_tile.hpp"
#include "latentkv/detail/cpu/softmax.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

struct NoScope {};

/// What the GEMMs need for one key tile.
struct KeyTileArgs {
  const CacheView& cache;
  const QTile& tile;
  const KeyTile& key_tile;
  const KeyTileMask& mask;
  const KeyTile& next;
  Prefetcher& prefetcher;  ///< For `next`. GEMMs that use it advance it at an even pace.
};

template <class Gemms>
class Mainloop {
 public:
  Mainloop(const Gemms& gemms, const AttentionShape& shape, const PlanOptions& options,
           const AttentionCall& call, const QTile& tile, const SoftmaxState& state)
      : gemms_(gemms),
        shape_(shape),
        value_vec_pairs_(ceil_div(shape.value_dim(), kVecPairLanes)),
        mask_(options.mask),
        batch_invariant_(options.batch_invariant),
        call_(call),
        tile_(tile),
        state_(state) {}

  /// Adds `keys` to the state, which must be clear if the GEMMs are approximate. Returns false, and
  /// leaves the state undefined, if f32 would give accurate rows sooner.
  [[gnu::noinline]] bool attend(KeyRange keys) const {
    const int tile_keys = gemms_.keys_per_tile();
    const int first_start = keys.begin / tile_keys * tile_keys;
    if constexpr (Gemms::kQuantises) quantise_queries(first_start, keys);
    if constexpr (Gemms::kApproximate) init_pv_skipping(keys);

    Prefetcher prefetcher(call_.cache, tile_.kv_heads);
    std::array<KeyTile, 2> key_tiles;
    KeyTile* key_tile = &key_tiles[0];
    KeyTile* next = &key_tiles[1];
    key_tile->locate(call_, mask_, tile_, first_start, tile_keys, keys);
    [[maybe_unused]] int tiles_done = 0;
    [[maybe_unused]] QueryRounding rounding;
    for (; key_tile->start < keys.end; std::swap(key_tile, next)) {
      next->locate(call_, mask_, tile_, key_tile->start + tile_keys, tile_keys, keys);
      if constexpr (Gemms::kQuantises) {
        if (key_tile->start > first_start) requantise_if_due(key_tile->start, keys, rounding);
      }
      const KeyTileMask tile_mask(mask_, call_.args, tile_, *key_tile);
      if (tile_mask.any() == 0) continue;
      prefetcher.start(*next);
      const KeyTileArgs step{call_.cache, tile_, *key_tile, tile_mask, *next, prefetcher};
      gemms_.qk(step);
      softmax(tile_mask);
      gemms_.pv(step, state_);
      if constexpr (!Gemms::kComputesInF32) {
        constexpr int kTilesBetweenChecks = 8;
        const bool checks = !batch_invariant_ && tiles_done++ % kTilesBetweenChecks == 0;
        if (checks && gemms_.should_fall_back(state_, tile_.rows)) return false;
      }
    }
    if constexpr (Gemms::kQuantises) gemms_.flush_query_errors(state_.errors, tile_.rows);
    return true;
  }

 private:
  /// In batch-invariant mode, the queries are quantised anew in each *period* of this many keys.
  static constexpr int kPeriodKeys = 8 * kTileKeys;
  static constexpr int kMinRoundingTiles = 2;

  /// In key tiles: how long the queries' rounding has been in use, and when its error is checked.
  struct QueryRounding {
    int age = 0;
    int next_check = kMinRoundingTiles;
  };

  int period_of(int tile_start) const {
    return (tile_start + gemms_.keys_per_tile() - 1) / kPeriodKeys;
  }

  /// Seeds the dither with the position of the first key, so that KV splits err independently. In
  /// batch-invariant mode it takes the period's, since the other rows decide where `keys` begins.
  void quantise_queries(int tile_start, KeyRange keys) const {
    const int position =
        batch_invariant_ ? period_of(tile_start) * kPeriodKeys : std::max(tile_start, keys.begin);
    constexpr int kExtraCacheBit = 1 << 30;
    const int seed = tile_.in_extra_cache ? position | kExtraCacheBit : position;
    gemms_.quantise_queries(shape_, call_, tile_, seed);
  }

  /// A query's rounding error is the same for every key, so it averages out over a long context
  /// only if the query is rounded differently from time to time.
  void requantise_if_due(int tile_start, KeyRange keys, QueryRounding& rounding) const {
    if (batch_invariant_) {
      if (period_of(tile_start) == period_of(tile_start - gemms_.keys_per_tile())) return;
    } else {
      if (++rounding.age < rounding.next_check || keys.end - tile_start < kTileKeys) return;
      // A check reads every accumulator, so checks are rarer while the error grows slowly.
      if (!gemms_.should_requantise(state_, tile_.rows)) {
        rounding.next_check += std::max(kMinRoundingTiles, rounding.age / 2);
        return;
      }
      rounding = {0, std::max(kMinRoundingTiles, rounding.age * 3 / 4)};
    }
    gemms_.flush_query_errors(state_.errors, tile_.rows);
    quantise_queries(tile_start, keys);
  }

  void softmax(const KeyTileMask& tile_mask) const {
    // The other GEMMs' PV reads every row's probabilities of all keys that any row sees.
    constexpr bool kByRowBlock = !Gemms::kComputesInF32 && !Gemms::kQuantises;
    for (int row = 0; row < tile_.rows; row += kLanes) {
      const KeyBits visible = kByRowBlock ? tile_mask.any(row, kLanes) : tile_mask.any();
      if (visible == 0) continue;
      const KeyRange keys = bounding_range(visible, 2);
      tile_mask.apply(gemms_.logits(), row, keys);
      [[maybe_unused]] const SoftmaxUpdate update =
          update_softmax(gemms_.logits(), keys, state_, row, tile_.rows - row, value_vec_pairs_);
      if constexpr (Gemms::kApproximate) gemms_.prepare_probs(row, keys, update, state_.errors);
    }
    if constexpr (Gemms::kQuantises) gemms_.flag_noisy_keys(tile_mask, tile_.rows, state_.errors);
  }

  /// PV can be skipped only once the row max is large. The largest logits are usually at the sink
  /// and the latest keys, so a long range seeds the row max from those first.
  void init_pv_skipping(KeyRange keys) const {
    constexpr int kMinKeysToProbe = 16 * kTileKeys;
    const KeyRange all = tile_.keys;
    const int count = keys.end - keys.begin;
    // The share depends on the other rows and on the workers, so it would break batch invariance.
    if (batch_invariant_ || count <= 0) return gemms_.set_skip_budget(0.0F, tile_.rows);
    const float share = static_cast<float>(count) / static_cast<float>(all.end - all.begin);
    gemms_.set_skip_budget(share, tile_.rows);
    if (count < kMinKeysToProbe) return;
    if (keys.begin > all.begin) seed_row_max({all.begin, all.begin + kMicroTileKeys});
    seed_row_max({all.end - kMicroTileKeys, all.end});
    const float* const variances = state_.errors.variance;
    if (std::all_of(variances, variances + tile_.rows, [](float sum) { return sum < kInfinity; })) {
      // The probe's keys are counted again later, so its errors are cleared with its sums.
      if constexpr (Gemms::kQuantises) gemms_.flush_query_errors(state_.errors, tile_.rows);
      return clear_sums(state_, tile_.rows);
    }
    // A noisy key may have left a max far above every true logit.
    clear_state(state_, tile_.rows);
    gemms_.set_skip_budget(share, tile_.rows);
  }

  /// Runs QK and the softmax on one micro-tile of keys, for the maxima that they leave.
  void seed_row_max(KeyRange keys) const {
    KeyTile key_tile;
    key_tile.locate(call_, mask_, tile_, keys.begin, kMicroTileKeys, keys);
    const KeyTileMask tile_mask(mask_, call_.args, tile_, key_tile);
    if (tile_mask.any() == 0) return;
    Prefetcher idle(call_.cache, tile_.kv_heads);
    gemms_.qk({call_.cache, tile_, key_tile, tile_mask, key_tile, idle});
    softmax(tile_mask);
  }

  const Gemms& gemms_;
  const AttentionShape& shape_;
  int value_vec_pairs_;
  MaskKind mask_;
  bool batch_invariant_;
  const AttentionCall& call_;
  const QTile& tile_;
  const SoftmaxState& state_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
