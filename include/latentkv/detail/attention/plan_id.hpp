// Tells plans apart in the fingerprints of their schedules.
#pragma once

#include <atomic>
#include <cstdint>

namespace latentkv::detail {

/// An address is not enough, because a new plan may be allocated at a destroyed plan's.
inline std::int64_t next_plan_id() {
  static std::atomic<std::int64_t> plans = 0;
  return ++plans;
}

}  // namespace latentkv::detail
