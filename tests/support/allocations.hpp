// Counts allocations. Add support/allocations.cpp to the sources of the test that uses it.
#pragma once

#include <cstdint>

namespace latentkv::testing {

/// The number of calls, on any thread, to operator new and (with glibc and no sanitizer) to malloc.
std::int64_t allocation_count();

/// Makes operator new throw once, after `successes` more calls. A negative count cancels that.
void fail_allocation_after(std::int64_t successes);

}  // namespace latentkv::testing
