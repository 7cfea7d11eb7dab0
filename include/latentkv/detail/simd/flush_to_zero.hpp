// Flushes subnormal results to zero on x86, where Intel CPUs take over a hundred cycles for each.
#pragma once

#include "latentkv/detail/simd/simd.hpp"

#if LATENTKV_HAS_INT16_GEMM

#include <xmmintrin.h>

namespace latentkv::detail {

/// Sets the mode for the calling thread, and restores the thread's control and status register when
/// it goes out of scope.
class FlushToZero {
 public:
  FlushToZero() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved_); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

 private:
  unsigned saved_;
};

}  // namespace latentkv::detail

#endif
