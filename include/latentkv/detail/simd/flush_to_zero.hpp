// Flushes subnormal results to zero on x86, where Intel CPUs take over a hundred cycles for each.
#pragma once

namespace latentkv::detail {

/// If `enable` is set, sets the mode for the calling thread, and restores the thread's control and
/// status register when it goes out of scope. Does nothing on other CPUs.
class FlushToZero {
 public:
  explicit FlushToZero(bool enable) : enabled_(enable) {
    if (!enabled_) return;
    saved_ = read_control();
    write_control(saved_ | kFlushToZeroBit);
  }
  ~FlushToZero() {
    if (enabled_) write_control(saved_);
  }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

 private:
  static constexpr unsigned kFlushToZeroBit = 0x8000;

#if defined(__x86_64__)
  static unsigned read_control() {
    return __builtin_ia32_stmxcsr();
  }
  static void write_control(unsigned bits) {
    __builtin_ia32_ldmxcsr(bits);
  }
#else
  static unsigned read_control() {
    return 0;
  }
  static void write_control(unsigned /*bits*/) {}
#endif

  bool enabled_;
  unsigned saved_ = 0;
};

}  // namespace latentkv::detail
