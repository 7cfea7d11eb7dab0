// One query row's running softmax, and where its result goes.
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

/// In the caller's output, or in the block's partial state.
LATENTKV_DEVICE OutputRow output_row(const Call& call, const Schedule& schedule, const Piece& piece,
                                     int row) {
  if (piece.partial_row >= 0) {
    return {schedule.partial_outputs + (piece.partial_row + row) * call.value_dim, DType::f32};
  }
  const QueryRow query = piece.tile.row(row, piece.kv_head, call.group);
  return {call.output.at(query.token, query.head), call.output.dtype};
}

/// For a row that has seen all its keys: the share of the softmax that its sink leaves them. The
/// thread with `stores` also writes the caller's log-sum-exp.
template <class Gpu>
LATENTKV_DEVICE float conclude_row(const Call& call, QueryRow query, float lse, bool stores) {
  if (stores && call.lse.data != nullptr) {
    Gpu::store(static_cast<float*>(call.lse.at(query.token, query.head)), lse * kLn2);
  }
  if (call.sinks == nullptr || lse == -kInfinity) return 1;
  return 1 / (1 + Gpu::exp2(Gpu::load(call.sinks + query.head) * kLog2E - lse));
}

/// Held by each of a row's `kLanesPerRow` lanes. Whole warps must call `advance` and `finish`.
template <class Gpu>
class alignas(8) RowSoftmax {
 public:
  /// Turns this lane's logits, -infinity where masked, into weights of at most 2^`headroom`.
  /// Returns the factor for what was summed before: exactly 1 if the row's maximum stays.
  template <int Count>
  LATENTKV_DEVICE float advance(float (&logits)[Count], float headroom) {
    float largest = -kInfinity;
    LATENTKV_GPU_UNROLL
    for (const float logit : logits) {
      largest = most(largest, logit);
    }
    const float reference =
        most(reference_, largest_of_lanes<Gpu, kLanesPerRow>(largest) - headroom);
    const float decay = reference == reference_ ? 1 : Gpu::exp2(reference_ - reference);
    reference_ = reference;

    const float finite_reference = reference == -kInfinity ? 0 : reference;
    float sum = 0;
    LATENTKV_GPU_UNROLL
    for (float& logit : logits) {
      logit = Gpu::exp2(logit - finite_reference);
      sum += logit;
    }
    total_ = total_ * decay + sum;
    return decay;
  }

  /// Stores the row's log-sum-exp, and returns the factor that makes its sums the output.
  LATENTKV_DEVICE float finish(const Call& call, const Schedule& schedule, const Piece& piece,
                               int row) const {
    const float total = sum_of_lanes<Gpu, kLanesPerRow>(total_);
    if (row >= piece.tile.rows) return 0;
    const float lse = total == 0 ? -kInfinity : reference_ + Gpu::log2(total);
    const float factor = total == 0 ? 0 : call.output_scale / total;
    const bool stores = Gpu::thread() % kLanesPerRow == 0;
    if (piece.partial_row < 0) {
      return factor *
             conclude_row<Gpu>(call, piece.tile.row(row, piece.kv_head, call.group), lse, stores);
    }
    if (stores) Gpu::store(schedule.partial_lses + piece.partial_row + row, lse);
    return factor;
  }

 private:
  float reference_ = -kInfinity;  ///< A weight is 2^(logit - reference).
  float total_ = 0;               ///< Of this lane's weights.
};

}  // namespace latentkv::detail::gpu
