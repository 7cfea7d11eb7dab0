// How the examples compare a result with a reference.
#pragma once

#include <cmath>
#include <cstddef>
#include <limits>
#include <span>

namespace example {

/// |actual - expected| / |expected| in the L2 norm. Returns 0 for equal arrays, and NaN if the
/// sizes differ or either array holds a NaN.
inline double relative_error(std::span<const float> actual, std::span<const float> expected) {
  if (actual.size() != expected.size()) return std::numeric_limits<double>::quiet_NaN();
  double squared_error = 0;
  double squared_norm = 0;
  for (std::size_t index = 0; index < actual.size(); ++index) {
    const double value = expected[index];
    const double error = actual[index] - value;
    squared_error += error * error;
    squared_norm += value * value;
  }
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
}

}  // namespace example
