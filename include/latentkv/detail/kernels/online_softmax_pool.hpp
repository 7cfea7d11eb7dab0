// A softmax-weighted average over a stream of values, for the host and for GPUs.
#pragma once

#include <cmath>

#include "latentkv/core/dtype.hpp"

namespace latentkv::detail {

class OnlineSoftmaxPool {
 public:
  LATENTKV_HOST_DEVICE void add(float logit, float value) {
    if (logit == -kInfinity) return;
    const bool is_new_max = logit > max_;
    const float ratio = std::exp(is_new_max ? max_ - logit : logit - max_);
    sum_ = is_new_max ? sum_ * ratio + 1 : sum_ + ratio;
    acc_ = is_new_max ? acc_ * ratio + value : acc_ + ratio * value;
    if (is_new_max) max_ = logit;
  }

  /// 0 if nothing was added.
  constexpr float result() const { return sum_ == 0 ? 0 : acc_ / sum_; }

 private:
  float max_ = -kInfinity;
  float sum_ = 0;
  float acc_ = 0;
};

}  // namespace latentkv::detail
