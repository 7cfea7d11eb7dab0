// The factors that rescale each state's output when one row of several attention states is merged.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "latentkv/attention/operations.hpp"
#include "latentkv/core/dtype.hpp"

namespace latentkv::detail {

/// The factor that rescales an output when a sink logit joins the softmax denominator.
inline double sink_rescale(double lse, double sink) {
  return 1.0 / (1.0 + std::exp(sink - lse));
}

class MergeScales {
 public:
  MergeScales(const MergeArgs& args, int token, int head) : token_(token), head_(head) {
    double max_lse = lse_;
    for (const AttentionState& state : args.states) {
      if (!is_empty(state)) max_lse = std::max(max_lse, lse_of(state));
    }
    double sum = 0.0;
    for (const AttentionState& state : args.states) {
      if (!is_empty(state)) sum += std::exp(lse_of(state) - max_lse);
    }
    lse_ = max_lse + std::log(sum);
    if (!args.sinks.empty()) sink_rescale_ = sink_rescale(lse_, args.sinks[head]);
  }

  bool is_empty(const AttentionState& state) const {
    return std::abs(lse_of(state)) > std::numeric_limits<float>::max();
  }

  /// The factor for the output of `state`, which must not be empty.
  double scale(const AttentionState& state) const {
    return std::exp(lse_of(state) - lse_) * sink_rescale_;
  }

  /// Call this last: it may overwrite a state's own log-sum-exp.
  void store_lse(const OutputView& lse) const {
    if (lse.data == nullptr) return;
    store_element(DType::f32, lse.at(token_, head_), 0, static_cast<float>(lse_));
  }

 private:
  double lse_of(const AttentionState& state) const {
    return load_element(DType::f32, state.lse.at(token_, head_), 0);
  }

  int token_;
  int head_;
  double lse_ = -std::numeric_limits<double>::infinity();
  double sink_rescale_ = 1.0;
};

}  // namespace latentkv::detail
