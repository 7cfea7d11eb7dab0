// Random inputs that are the same with every compiler and standard library.
#pragma once

#include <cstdint>

namespace example {

/// Approximately normal values with mean 0 and variance 1, from a fixed seed.
class NormalGenerator {
 public:
  /// Sums four uniform 16-bit integers, then centres and scales the sum.
  float operator()() {
    constexpr int kMean = 2 * 0xFFFF;
    constexpr float kDeviation = 37837.2F;  // 65536 / sqrt(3)
    std::uint64_t bits = next_bits();
    int sum = 0;
    for (int term = 0; term < 4; ++term, bits >>= 16) {
      sum += static_cast<int>(bits & 0xFFFF);
    }
    return static_cast<float>(sum - kMean) / kDeviation;
  }

 private:
  /// SplitMix64.
  std::uint64_t next_bits() {
    state_ += 0x9E3779B97F4A7C15;
    std::uint64_t bits = state_;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

  std::uint64_t state_ = 0;
};

}  // namespace example
