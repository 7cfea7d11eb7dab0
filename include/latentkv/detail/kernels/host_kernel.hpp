// What attention kernels on host memory share: checks, phases and the schedule's fingerprint.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "latentkv/attention/backend.hpp"
#include "latentkv/core/executor.hpp"
#include "latentkv/detail/attention/check_indices.hpp"
#include "latentkv/detail/attention/plan_id.hpp"
#include "latentkv/detail/core/arena.hpp"

namespace latentkv::detail {

/// Phase 0 checks the call and schedules it. It then stores a fingerprint of the schedule's inputs
/// in the workspace. The later phases refuse to run unless that fingerprint matches their call.
class HostKernel : public AttentionKernel {
 public:
  HostKernel(const AttentionShape& shape, const PlanOptions& options, const Executor& executor)
      : shape_(shape), options_(options), executor_(executor) {}

  std::size_t workspace_bytes() const final {
    Arena arena;
    arena.take<Fingerprint>(1);
    reserve(arena);
    return arena.bytes();
  }

  Status run_phase(const AttentionCall& call, int phase, int worker, int workers) const final {
    Arena arena(call.workspace);
    Fingerprint& stored = *arena.take<Fingerprint>(1);
    if (phase == 0) {
      if (worker != 0) return {};
      Status status = prepare(call, stored, arena, workers);
      // The other workers cannot see this status, and must not run under a stale fingerprint.
      if (!status.ok()) stored = kNoSchedule;
      return status;
    }
    if (stored != fingerprint(call.args, workers)) {
      return invalid("phase ", phase,
                     " needs a successful phase 0 for the same call and workspace");
    }
    compute(call, arena, phase, worker, workers);
    return {};
  }

  Status run(const AttentionCall& call, Stream /*stream*/) const final {
    const int workers = std::min(executor_.workers, options_.max_workers);
    Arena arena(call.workspace);
    Fingerprint& stored = *arena.take<Fingerprint>(1);
    LATENTKV_TRY(prepare(call, stored, arena, workers));
    for (int phase = 1; phase < num_phases(); ++phase) {
      for_each_worker(executor_, busy_workers(arena, phase, workers),
                      [&](int worker) { compute(call, arena, phase, worker, workers); });
    }
    return {};
  }

 protected:
  const AttentionShape& shape() const { return shape_; }
  const PlanOptions& options() const { return options_; }

 private:
  using Fingerprint = std::uint64_t;
  static constexpr Fingerprint kNoSchedule = 0;

  /// Allocates from `arena` the arrays that `schedule` and `compute` use, to measure the workspace.
  virtual void reserve(Arena& arena) const = 0;
  virtual void schedule(const AttentionArgs& args, Arena arena, int workers) const = 0;
  /// The number of workers that have work in `phase`. If it is 0 or 1, no thread is woken.
  virtual int busy_workers(Arena arena, int phase, int workers) const = 0;
  virtual void compute(const AttentionCall& call, Arena arena, int phase, int worker,
                       int workers) const = 0;

  Status prepare(const AttentionCall& call, Fingerprint& stored, Arena arena, int workers) const {
    if (!call.indices_checked) LATENTKV_TRY(check_indices(shape_, options_, call.cache, call.args));
    const Fingerprint expected = fingerprint(call.args, workers);
    if (!call.args.reuse_schedule) {
      schedule(call.args, arena, workers);
      stored = expected;
    }
    if (stored == expected) return {};
    return invalid("reuse_schedule is set, but the workspace holds no schedule of this plan ",
                   "for these lengths and ", workers, " workers");
  }

  /// FNV-1a over 64-bit values, not bytes. Never kNoSchedule.
  Fingerprint fingerprint(const AttentionArgs& args, int workers) const {
    constexpr Fingerprint kOffsetBasis = 0xCBF29CE484222325;
    constexpr Fingerprint kPrime = 0x100000001B3;
    Fingerprint hash = kOffsetBasis;
    const auto mix = [&](Fingerprint value) { hash = (hash ^ value) * kPrime; };
    mix(reinterpret_cast<std::uintptr_t>(this));
    mix(number_);
    mix(workers);
    mix(accepts_draft_mask(options_.mask) && !args.mask.drafts.empty());
    std::for_each(args.batch.query_offsets.begin(), args.batch.query_offsets.end(), mix);
    if (options_.mask == MaskKind::sparse) {
      for (const SparseIndices& lists : {SparseIndices::first(args), SparseIndices::extra(args)}) {
        mix(lists.width);
        std::for_each(lists.lengths.begin(), lists.lengths.end(), mix);
      }
    } else {
      std::for_each(args.batch.kv_lengths.begin(), args.batch.kv_lengths.end(), mix);
    }
    if (options_.mask == MaskKind::ranges) {
      for (const KeyRange range : args.mask.ranges) {
        mix(range.begin);
        mix(range.end);
      }
    }
    return hash == kNoSchedule ? kOffsetBasis : hash;
  }

  AttentionShape shape_;
  PlanOptions options_;
  Executor executor_;
  std::int64_t number_ = next_plan_id();
};

}  // namespace latentkv::detail
