// The online softmax of one query row, and the row's epilogue.
#pragma once

#include <cstdint>

#include "gpu/attention/schedule.hpp"

namespace latentkv::detail::gpu {

/// Neighbouring lanes that share a row's keys.
inline constexpr int kLanesPerRow = 4;

struct OutputRow {
  void* data;
  DType type;
};

/// Where a row is stored: in the caller's output, or in the block's partial output.
LATENTKV_DEVICE OutputRow output_row(const AttentionParams& params, const Schedule& schedule,
                                     const KvSplit& split, int row) {
  if (split.partial_row >= 0) {
    return {schedule.partial_outputs + (split.partial_row + row) * params.value_dim, DType::f32};
  }
  const QueryRow query = split.tile.row(row, split.kv_head, params.group_size);
  return {params.output.at(query.token, query.head), params.output.dtype};
}

/// For a row that has seen all its keys. Returns the factor by which the attention sink scales the
/// output. The thread with `stores` also writes the log-sum-exp.
template <class Gpu>
LATENTKV_DEVICE float row_epilogue(const AttentionParams& params, QueryRow query, float lse,
                                   bool stores) {
  if (stores && params.lse.data != nullptr) {
    Gpu::store(static_cast<float*>(params.lse.at(query.token, query.head)), lse * kLn2);
  }
  if (params.sinks == nullptr || lse == -kInfinity) return 1;
  return 1 / (1 + Gpu::exp2(Gpu::load(params.sinks + query.head) * kLog2E - lse));
}

/// Each of a row's `kLanesPerRow` lanes holds one. Whole warps must call `advance` and `epilogue`.
template <class Gpu>
class alignas(8) RowSoftmax {
 public:
  RowSoftmax() = default;
  constexpr RowSoftmax(float row_max, float row_sum) : row_max_(row_max), row_sum_(row_sum) {}

  /// Replaces this lane's logits (-infinity where masked) with unnormalised probabilities of at
  /// most 2^`max_offset`. Returns the factor that rescales the accumulator: exactly 1 if the row
  /// max is unchanged.
  template <int Count>
  LATENTKV_DEVICE float advance(float (&logits)[Count], float max_offset) {
    float tile_max = -kInfinity;
    LATENTKV_GPU_UNROLL
    for (const float logit : logits) {
      tile_max = max(tile_max, logit);
    }
    const float new_max = max(row_max_, warp_reduce_max<Gpu, kLanesPerRow>(tile_max) - max_offset);
    const float rescale = new_max == row_max_ ? 1 : Gpu::exp2(row_max_ - new_max);
    row_max_ = new_max;

    const float finite_max = new_max == -kInfinity ? 0 : new_max;
    float sum = 0;
    LATENTKV_GPU_UNROLL
    for (float& logit : logits) {
      logit = Gpu::exp2(logit - finite_max);
      sum += logit;
    }
    row_sum_ = row_sum_ * rescale + sum;
    return rescale;
  }

  /// Stores the row's log-sum-exp, and returns the factor that turns its accumulator into output.
  LATENTKV_DEVICE float epilogue(const AttentionParams& params, const Schedule& schedule,
                                 const KvSplit& split, int row) const {
    const float row_sum = warp_reduce_sum<Gpu, kLanesPerRow>(row_sum_);
    if (row >= split.tile.rows) return 0;
    const float lse = row_sum == 0 ? -kInfinity : row_max_ + Gpu::log2(row_sum);
    const float factor = row_sum == 0 ? 0 : params.output_scale / row_sum;
    const bool stores = Gpu::reload(Gpu::thread()) % kLanesPerRow == 0;
    if (split.partial_row < 0) {
      return factor * row_epilogue<Gpu>(params,
                                        split.tile.row(row, split.kv_head, params.group_size), lse,
                                        stores);
    }
    if (stores) Gpu::store(schedule.partial_lses + split.partial_row + row, lse);
    return factor;
  }

 private:
  float row_max_ = -kInfinity;  ///< Minus `max_offset`. P is 2^(logit - row_max_).
  float row_sum_ = 0;           ///< The sum of this lane's P.
};

}  // namespace latentkv::detail::gpu
