// One attention call, set up to be timed repeatedly and then checked.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "conformance/problem.hpp"

namespace latentkv::benchmark {

/// The sizes of a benchmark. The default widths are DeepSeek's.
struct Workload {
  int heads = 16;
  int context = 4096;
  int queries = 1;
  int batch = 1;
  /// If positive, the sequences' lengths run evenly from this to `context`, in shuffled order.
  int min_context = 0;
  /// If positive, causal expanded attention over this many tokens instead of a decode step.
  int prefill = 0;
  /// If positive, each query attends to this many random slots.
  int sparse = 0;
  int latent = 512;
  int rope = 64;
  int page_size = 64;
  CacheFormat format = CacheFormat::f16;
  Precision precision = Precision::fast;
  bool batch_invariant = false;
  /// If positive, GQA with this many KV heads of width 128 instead of MLA.
  int kv_heads = 0;
  /// If positive, the logits are peaked instead of random, and the sink leads the tail by this
  /// much.
  int sink_lead = 0;
  /// If positive, each query also attends to this many random slots of a second cache.
  int extra = 0;
  std::optional<CacheFormat> extra_format;  ///< By default, `format`.
  bool bf16_queries = false;                ///< On a CPU, in place of f32. The output stays f32.
};

Result<conformance::ProblemSpec> describe(const Workload& workload);

class TimedAttention {
 public:
  /// On a GPU, the queries and the output have the kernel's compute type.
  static Result<TimedAttention> create(conformance::ProblemSpec spec, const BackendPtr& backend);

  const Plan& plan() const { return plan_; }
  /// The cache and the arguments point into the back end's memory.
  const CacheView& cache() const { return call_.cache; }
  const AttentionArgs& args() const { return call_.args; }
  /// FLOPs of one call: two for each multiply-add of QK and PV.
  double operations() const;
  /// Bytes of cache that one call has to read.
  double cache_bytes() const;

  /// Runs one whole call, including validation and scheduling.
  Status run(Stream stream = {}) {
    return plan_.attend(cache(), args(), workspace_.span(), stream);
  }

  /// The last run's relative L2 error against the reference, over up to 16 heads of up to 8 tokens
  /// spread over the batch.
  Result<double> sampled_error();

 private:
  TimedAttention(std::unique_ptr<conformance::Problem> problem, Plan plan,
                 conformance::PreparedCall call, Buffer workspace);

  std::unique_ptr<conformance::Problem> problem_;
  Plan plan_;
  conformance::PreparedCall call_;
  Buffer workspace_;
};

/// `values` must not be empty.
double median(std::vector<double> values);

/// Seconds on a steady clock.
double now();

}  // namespace latentkv::benchmark
