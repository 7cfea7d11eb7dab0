// How far back a step reads.
#pragma once

#include <algorithm>

#include "latentkv/config/attention_fields.hpp"

namespace latentkv::detail {

/// The step after `length` tokens reads from round_down(length, period) - tokens. A period of 0
/// means from position 0.
struct Lookback {
  int period = 0;
  int tokens = 0;

  static constexpr Lookback of_window(int window) {
    return window > 0 ? Lookback{1, window - 1} : Lookback{};
  }

  /// A compressor reads the tokens of its unfinished entry and, with overlap, of the one before.
  static Lookback of_state(const AttentionFields& fields) {
    return {fields.compress_ratio, fields.compressor.overlaps ? fields.compress_ratio : 0};
  }

  constexpr bool is_bounded() const { return period > 0; }

  /// The first position that the step after `length` tokens reads.
  constexpr int first_read(int length) const {
    return is_bounded() ? std::max(length / period * period - tokens, 0) : 0;
  }

  constexpr bool operator==(const Lookback&) const = default;
};

}  // namespace latentkv::detail
