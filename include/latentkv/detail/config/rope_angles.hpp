// The RoPE cosines, sines and query scale of one position, on the host and on GPUs.
#pragma once

#include <cmath>
#include <cstdint>

#include "latentkv/detail/core/host_device.hpp"

namespace latentkv::detail {

/// `angle` less whole turns, in units of pi. Exact to about 1e-16 for angles below 2^50.
LATENTKV_HOST_DEVICE inline double reduced_angle_over_pi(double angle) {
  constexpr double kPi = 0x1.921fb54442d18p+1;
  constexpr double kPiRemainder = 0x1.1a62633145c07p-53;  // What a double lacks of pi.
  const double whole = 2 * std::rint(angle / (2 * kPi));
  return std::fma(-whole, kPiRemainder, std::fma(-whole, kPi, angle)) / kPi;
}

/// A view of a RopeTable's frequencies.
struct RopeAngles {
  /// [2, pairs] radians per position: for the short context, then for the long context. The two
  /// rows differ under LongRoPE only.
  const double* frequencies = nullptr;
  int pairs = 0;
  int original_context = 0;
  double scale = 1;

  /// Writes one pair's entries in a row [2, pairs] of cosines and sines.
  LATENTKV_HOST_DEVICE void fill(std::int64_t position, std::int64_t prompt_length, int pair,
                                 float* cos_sin) const {
    const bool is_long = position >= original_context || prompt_length > original_context;
    const double angle = static_cast<double>(position) * frequencies[is_long ? pairs + pair : pair];
#ifdef __CUDA_ARCH__
    // CUDA's cos and sin keep an array in local memory, for large angles.
    const double cosine = cospi(reduced_angle_over_pi(angle));
    const double sine = sinpi(reduced_angle_over_pi(angle));
#else
    const double cosine = std::cos(angle);
    const double sine = std::sin(angle);
#endif
    cos_sin[pair] = static_cast<float>(scale * cosine);
    cos_sin[pairs + pair] = static_cast<float>(scale * sine);
  }
};

/// Llama 4's factor for the query at `position`, where `context` is the training length.
LATENTKV_HOST_DEVICE inline double position_scale(double beta, int context, std::int64_t position) {
  const std::int64_t whole_contexts = position / context;
  return 1 + beta * std::log1p(static_cast<double>(whole_contexts));
}

}  // namespace latentkv::detail
