// Seeded random numbers that are the same with every compiler and standard library.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

#include "latentkv/layer/dummy_weights.hpp"

namespace latentkv::conformance {

/// SplitMix64.
class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(seed) {}

  /// Returns an independent generator for each list of coordinates.
  static Random at(std::initializer_list<std::int64_t> coordinates) {
    Random random(0);
    for (const std::int64_t coordinate : coordinates) {
      random = Random(random.bits() ^ static_cast<std::uint64_t>(coordinate));
    }
    return random;
  }

  std::uint64_t bits() { return detail::random_bits(seed_, drawn_++); }

  /// Uniform in [low, high].
  int between(int low, int high) { return low + static_cast<int>(bits() % (high - low + 1)); }
  bool one_in(int count) { return bits() % count == 0; }
  /// Uniform in [0, 1).
  float uniform() { return static_cast<float>(bits() >> 40) * 0x1p-24F; }

  /// Approximately normal, with mean 0 and variance 1: the sum of four 16-bit uniform numbers.
  float normal() {
    constexpr int kMean = 2 * 0xFFFF;
    constexpr float kDeviation = 37837.2F;  // 65536 / sqrt(3)
    const std::uint64_t draw = bits();
    int sum = 0;
    for (int shift = 0; shift < 64; shift += 16) {
      sum += static_cast<int>((draw >> shift) & 0xFFFF);
    }
    return static_cast<float>(sum - kMean) / kDeviation;
  }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

  template <class T>
  void shuffle(std::vector<T>& items) {
    for (std::size_t count = items.size(); count > 1; --count) {
      std::swap(items[count - 1], items[bits() % count]);
    }
  }

 private:
  std::uint64_t seed_;
  std::uint64_t drawn_ = 0;
};

}  // namespace latentkv::conformance
