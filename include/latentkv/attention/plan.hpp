// A plan: the kernel chosen for one shape, format, mask kind and set of capacities.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "latentkv/attention/backend.hpp"
#include "latentkv/attention/problem.hpp"
#include "latentkv/detail/attention/check_arguments.hpp"
#include "latentkv/detail/attention/check_indices.hpp"

namespace latentkv {
namespace detail {
class LayerOps;
}

/// Immutable, and cheap to copy. Any number of threads may share one; concurrent calls need
/// separate workspaces. After `create`, no successful call allocates or locks.
class Plan {
 public:
  static Result<Plan> create(const BackendPtr& backend, const AttentionShape& shape,
                             PlanOptions options) {
    if (backend == nullptr) return detail::invalid("backend is null");
    LATENTKV_TRY(detail::check_plan_options(options));
    LATENTKV_ASSIGN(const RowLayout layout, RowLayout::create(shape, options.cache_format));
    LATENTKV_TRY(detail::check_extra_format(shape, options));
    if (options.max_workers == 0) options.max_workers = backend->threads();
    LATENTKV_ASSIGN(auto kernel, backend->make_kernel(shape, options));
    return Plan(shape, options, layout, std::move(kernel));
  }

  const AttentionShape& shape() const { return shape_; }
  const PlanOptions& options() const { return options_; }
  /// The layout that a cache must have.
  const RowLayout& layout() const { return layout_; }
  /// A name such as "avx2-f32-512+64".
  std::string_view kernel_name() const { return kernel_->name(); }
  /// The size of a call's workspace. On a CPU it may have any alignment and any contents.
  std::size_t workspace_bytes() const { return kernel_->workspace_bytes(); }

  /// Checks every size and index of a call whose index arrays are in host memory, and names the
  /// first bad one. CPU back ends make the same checks in `attend` and in phase 0.
  Status validate(const CacheView& cache, const AttentionArgs& args) const {
    LATENTKV_TRY(check_sizes(cache, args));
    return detail::check_indices(shape_, options_, cache, args);
  }

  /// Runs all phases on the back end's threads.
  Status attend(const CacheView& cache, const AttentionArgs& args, std::span<std::byte> workspace,
                Stream stream = {}) const {
    LATENTKV_TRY(check_call(cache, args, workspace));
    return kernel_->run({cache, args, workspace}, stream);
  }

  /// For an engine with its own threads: for each phase in turn, every worker in [0, workers) calls
  /// `run_phase` with the same arguments, and then all meet at the engine's barrier. Phase 0 checks
  /// the call and writes the schedule; if it fails, the later phases fail too and write nothing.
  int num_phases() const { return kernel_->num_phases(); }

  Status run_phase(int phase, int worker, int workers, const CacheView& cache,
                   const AttentionArgs& args, std::span<std::byte> workspace) const {
    LATENTKV_TRY(detail::check_range("phase", phase, 0, num_phases() - 1));
    LATENTKV_TRY(detail::check_range("workers (the plan's max_workers bounds it)", workers, 1,
                                     options_.max_workers));
    LATENTKV_TRY(detail::check_range("worker", worker, 0, workers - 1));
    LATENTKV_TRY(check_call(cache, args, workspace));
    return kernel_->run_phase({cache, args, workspace}, phase, worker, workers);
  }

 private:
  friend class detail::LayerOps;

  Plan(const AttentionShape& shape, const PlanOptions& options, const RowLayout& layout,
       std::shared_ptr<const detail::AttentionKernel> kernel)
      : shape_(shape), options_(options), layout_(layout), kernel_(std::move(kernel)) {}

  DType query_type() const { return kernel_->query_type(); }

  /// `attend` without the checks, for a layer that has already made them.
  Status attend_unchecked(const CacheView& cache, const AttentionArgs& args,
                          std::span<std::byte> workspace, Stream stream) const {
    return kernel_->run({cache, args, workspace, /*indices_checked=*/true}, stream);
  }

  Status check_sizes(const CacheView& cache, const AttentionArgs& args) const {
    LATENTKV_TRY(detail::check_layout("cache.layout", cache.layout, layout_));
    LATENTKV_TRY(detail::check_cache(cache));
    LATENTKV_TRY(detail::check_batch_sizes(options_, args));
    return detail::check_extra_keys(shape_, options_, cache, args);
  }

  Status check_call(const CacheView& cache, const AttentionArgs& args,
                    std::span<std::byte> workspace) const {
    LATENTKV_TRY(detail::check_workspace(workspace, workspace_bytes()));
    return check_sizes(cache, args);
  }

  AttentionShape shape_;
  PlanOptions options_;
  RowLayout layout_;
  std::shared_ptr<const detail::AttentionKernel> kernel_;
};

}  // namespace latentkv
