// Code that works on one row is written once over a *team*: the threads that share the row. On the
// host that is one thread, and on a GPU the lanes of a wave.
#pragma once

namespace latentkv::detail {

/// The host's team. Member `rank()` takes columns rank(), rank() + size() and so on. All members
/// call `max` and `sum` together, and all get the result.
struct OneThread {
  constexpr int rank() const { return 0; }
  constexpr int size() const { return 1; }
  constexpr float max(float value) const { return value; }
  constexpr double sum(double value) const { return value; }
};

}  // namespace latentkv::detail
