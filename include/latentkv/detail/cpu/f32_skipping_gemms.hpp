// The GEMMs of `fast` where int16 is no faster than f32: those of `exact`, without the PV of
// negligible key tiles. mainloop.hpp describes the interface.
#pragma once

#include <algorithm>
#include <cmath>
#include <string_view>

#include "latentkv/detail/cpu/f32_gemms.hpp"
#include "latentkv/detail/cpu/pv_skipping.hpp"
#include "latentkv/detail/simd/flush_to_zero.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class Widths>
class F32SkippingGemms : public F32Gemms<Widths> {
 public:
  using Base = F32Gemms<Widths>;
  static constexpr std::string_view kName = LATENTKV_STRING(LATENTKV_ISA) "-f32skip";
  static constexpr bool kApproximate = true;

  F32SkippingGemms(const AttentionShape& shape, int max_rows, Arena& arena)
      : Base(shape, max_rows, arena),
        skipper_(arena.take<BlockSkipper>(1)),
        key_tile_(arena.take<KeyTileState>(1)) {}

  void set_skip_budget(float share, int rows) const { skipper_->start_range(share, rows); }

  void qk(const KeyTileArgs& step) const {
    skipper_->start_key_tile();
    key_tile_->has_value_norms = false;
    Base::qk(step);
  }

  void prepare_probs(int first_row, KeyRange keys, const SoftmaxUpdate& update,
                     const RowErrors& errors) const {
    // The bound's terms may underflow or overflow where the products do not.
    const FlushToZero flush(true);
    key_tile_->is_skipped[first_row / kLanes] = try_to_skip(first_row, keys, update, errors);
  }

  /// Multiplies each run of blocks that are not skipped.
  void pv(const KeyTileArgs& step, const SoftmaxState& state) const {
    const int rows = step.tile.rows;
    for (int first = 0, end = 0; first < rows; first = end + kLanes) {
      end = first;
      while (end < rows && !key_tile_->is_skipped[end / kLanes]) {
        end += kLanes;
      }
      if (end > first) Base::pv_rows(step, state, first, std::min(end, rows));
    }
  }

  static bool is_accurate(const AttentionShape& shape, const SoftmaxState& state, int row) {
    if (state.errors.skipped[row] == 0.0F) return true;
    const float norm = accumulator_norm(state, row, shape.value_dim());
    return is_skipping_within_bound(state.errors, row, norm);
  }

 private:
  struct KeyTileState {
    bool is_skipped[kMaxTileRows / kLanes];  ///< For each block of kLanes rows.
    bool has_value_norms;
    float value_norms[kTileKeys];
  };

  /// Not inlined, so that the compiler cannot move its arithmetic out of the caller's FlushToZero.
  [[gnu::noinline]] bool try_to_skip(int first_row, KeyRange keys, const SoftmaxUpdate& update,
                                     const RowErrors& errors) const {
    return skipper_->try_to_skip(Base::logits() + first_row, first_row, keys, update, errors,
                                 /*value_scale=*/1, [&] { return value_norms(keys); });
  }

  /// Upper bounds on the L2 norms of the values of `keys`, which must be the same for each call.
  const float* value_norms(KeyRange keys) const {
    // More than the norm of any value whose squares underflow.
    constexpr float kMinNorm = 1e-15F;
    constexpr int kAtOnce = 4;
    static_assert(kMicroTileKeys % kAtOnce == 0);
    float* const norms = key_tile_->value_norms;
    if (key_tile_->has_value_norms) return norms;
    key_tile_->has_value_norms = true;
    for (int first = keys.begin / kAtOnce * kAtOnce; first < keys.end; first += kAtOnce) {
      VecPair squares[kAtOnce] = {};
      for (int vec_pair = 0; vec_pair < Base::value_vec_pairs(); ++vec_pair) {
        LATENTKV_UNROLL
        for (int index = 0; index < kAtOnce; ++index) {
          const VecPair values = load_vec_pair(Base::packed_values(first + index, vec_pair));
          squares[index] = add_squares(values, squares[index]);
        }
      }
      LATENTKV_UNROLL
      for (int index = 0; index < kAtOnce; ++index) {
        const float sum = reduce_add(squares[index].low + squares[index].high);
        norms[first + index] = std::sqrt(sum) + kMinNorm;
      }
    }
    return norms;
  }

  BlockSkipper* skipper_;
  KeyTileState* key_tile_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
