// The measure in which errors against the reference are stated.
#pragma once

#include <cmath>
#include <cstddef>
#include <span>

#include "latentkv/core/dtype.hpp"

namespace latentkv::conformance {

/// |found - expected| / |expected| in the L2 norm. NaN if either holds one; 0 if both are all zero.
inline double relative_error(std::span<const float> found, std::span<const float> expected) {
  if (found.size() != expected.size()) return detail::kNan;
  double difference = 0;
  double size = 0;
  for (std::size_t index = 0; index < found.size(); ++index) {
    const double value = expected[index];
    difference += (found[index] - value) * (found[index] - value);
    size += value * value;
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

}  // namespace latentkv::conformance
