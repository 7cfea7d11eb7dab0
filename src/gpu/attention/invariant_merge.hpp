// How a batch-invariant plan merges partial outputs. The attention kernels and the combine kernel
// must get the same bits from these functions, so every multiply-add is an explicit FMA, which
// leaves the compiler no choice.
#pragma once

#include <cmath>
#include <cstdint>

#include "gpu/attention/params.hpp"

namespace latentkv::detail::gpu {

/// The softmax state of a row over some KV splits. The values that go with it are the sum of the
/// splits' outputs, each times 2^(lse - max_lse).
struct MergeState {
  float max_lse = -kInfinity;
  float sum = 0;  ///< Adds up 2^(lse - max_lse) over the splits.

  static constexpr MergeState of_split(float lse) { return {lse, 1}; }
  LATENTKV_DEVICE bool is_empty() const { return max_lse == -kInfinity; }
};

/// The factors by which a merge rescales the values of two states.
struct MergeScales {
  float earlier;
  float later;

  /// An empty state changes no bit of the other, not even the sign of a zero.
  LATENTKV_DEVICE float apply(float earlier_value, float later_value) const {
    if (later == 0) return earlier_value;
    if (earlier == 0) return later_value;
    return fmaf(earlier_value, earlier, later_value * later);
  }
};

/// Merges `later` into `state`.
template <class Gpu>
LATENTKV_DEVICE MergeScales merge_into(MergeState& state, MergeState later) {
  if (later.is_empty()) return {1, 0};
  if (state.is_empty()) {
    state = later;
    return {0, 1};
  }
  const float max_lse = max(state.max_lse, later.max_lse);
  const MergeScales scales{Gpu::exp2(state.max_lse - max_lse), Gpu::exp2(later.max_lse - max_lse)};
  state = {max_lse, scales.apply(state.sum, later.sum)};
  return scales;
}

/// For a row whose splits are all merged. Returns the factor that turns its values into output, the
/// attention sink included. The thread with `stores` also writes the log-sum-exp.
template <class Gpu>
LATENTKV_DEVICE float merged_row_epilogue(const AttentionParams& params, QueryRow query,
                                          MergeState total, bool stores) {
  if (stores && params.lse.data != nullptr) {
    const float lse = total.is_empty() ? -kInfinity : total.max_lse + Gpu::log2(total.sum);
    Gpu::store(static_cast<float*>(params.lse.at(query.token, query.head)), lse * kLn2);
  }
  if (total.is_empty()) return 0;
  if (params.sinks == nullptr) return 1 / total.sum;
  const float sink = Gpu::load(params.sinks + query.head);
  return 1 / (total.sum + Gpu::exp2(fmaf(sink, kLog2E, -total.max_lse)));
}

/// What the values of one row are multiplied by after a KV split.
struct alignas(kVecBytes) RowMergeScales {
  MergeScales segment;  ///< Merges the split into its segment.
  MergeScales total;    ///< Merges a finished segment into the total.
  float output;         ///< Turns the finished total into output.
  float padding[3];
};

}  // namespace latentkv::detail::gpu
