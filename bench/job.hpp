// Something that compare.py times. It holds jobs as opaque pointers.
#pragma once

namespace bench {

class Job {
 public:
  virtual ~Job() = default;

  /// False if it failed.
  virtual bool run() = 0;
  /// Operations or bytes of one run, where the job knows them.
  virtual double amount() const { return 0; }
};

}  // namespace bench
