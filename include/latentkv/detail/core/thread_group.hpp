// Row operations are written once over a thread group: the threads that share the row, as in CUDA's
// cooperative groups. On the host the group is one thread, and on a GPU it is a warp.
#pragma once

namespace latentkv::detail {

/// The thread group of host code. In any group, thread `rank()` takes columns rank(), rank() +
/// size() and so on. `max` and `sum` are all-reduces: every thread calls them, and every thread
/// gets the result.
struct SingleThread {
  constexpr int rank() const { return 0; }
  constexpr int size() const { return 1; }
  constexpr float max(float value) const { return value; }
  constexpr double sum(double value) const { return value; }
};

}  // namespace latentkv::detail
