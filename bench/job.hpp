// The interface of everything that compare.py times. Python holds jobs as opaque pointers.
#pragma once

namespace bench {

class Job {
 public:
  virtual ~Job() = default;

  /// Returns false on failure.
  virtual bool run() = 0;
  /// FLOPs or bytes of one run, or 0 if the job does not count them.
  virtual double work() const { return 0; }
};

}  // namespace bench
