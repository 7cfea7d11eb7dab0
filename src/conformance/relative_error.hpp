// The metric for errors against the reference.
#pragma once

#include <cmath>
#include <cstddef>
#include <span>

#include "latentkv/core/dtype.hpp"

namespace latentkv::conformance {

/// |found - expected| / |expected| in the L2 norm. NaN if either holds one; 0 if both are all zero.
inline double relative_error(std::span<const float> found, std::span<const float> expected) {
  if (found.size() != expected.size()) return detail::kNan;
  double squared_error = 0;
  double squared_norm = 0;
  for (std::size_t index = 0; index < found.size(); ++index) {
    const double value = expected[index];
    squared_error += (found[index] - value) * (found[index] - value);
    squared_norm += value * value;
  }
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
}

}  // namespace latentkv::conformance
