// The metric in which tolerances are stated.
#pragma once

#include <cmath>
#include <cstddef>
#include <limits>
#include <span>

namespace latentkv::testing {

/// Relative L2 error. Returns NaN, which fails every bound, if the sizes differ or both are all
/// zero.
inline double relative_error(std::span<const float> found, std::span<const float> expected) {
  if (found.size() != expected.size()) return std::numeric_limits<double>::quiet_NaN();
  double error = 0;
  double size = 0;
  for (std::size_t index = 0; index < found.size(); ++index) {
    error += std::pow(static_cast<double>(found[index]) - expected[index], 2);
    size += std::pow(expected[index], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace latentkv::testing
