// The RoPE cosines, sines and query scale of one position, on the host and on GPUs.
#pragma once

#include <cmath>
#include <cstdint>

#include "latentkv/detail/core/host_device.hpp"

namespace latentkv::detail {

/// A view of a RopeTable's frequencies.
struct RopeAngles {
  /// [2, pairs] radians per position: for the short context, then for the long context. The two
  /// rows differ under LongRoPE only.
  const double* frequencies = nullptr;
  int pairs = 0;
  int short_context = 0;
  double scale = 1;

  /// Writes one pair's entries in a row [2, pairs] of cosines and sines.
  LATENTKV_HOST_DEVICE void fill(std::int64_t position, std::int64_t prompt_length, int pair,
                                 float* cos_sin) const {
    const bool is_long = position >= short_context || prompt_length > short_context;
    const double angle = static_cast<double>(position) * frequencies[is_long ? pairs + pair : pair];
    cos_sin[pair] = static_cast<float>(scale * std::cos(angle));
    cos_sin[pairs + pair] = static_cast<float>(scale * std::sin(angle));
  }
};

/// Llama 4's factor for the query at `position`, where `context` is the training length.
LATENTKV_HOST_DEVICE inline double position_scale(double beta, int context, std::int64_t position) {
  const std::int64_t whole_contexts = position / context;
  return 1 + beta * std::log1p(static_cast<double>(whole_contexts));
}

}  // namespace latentkv::detail
