// A back end as the layers use it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <utility>

#include "latentkv/attention/plan.hpp"
#include "latentkv/detail/attention/layer_backend.hpp"

namespace latentkv::detail {

/// A plan, with a workspace that keeps its schedule from one layer to the next.
struct ScheduledPlan {
  Plan plan;
  std::span<std::byte> workspace;
  bool has_schedule = false;
};

/// Runs operations on one stream, with a layer's options. Its constructor decides between a CPU and
/// a device for all of a layer's steps. Cheap to copy; the back end must outlive it.
class LayerOps {
 public:
  LayerOps(const Backend& backend, const PlanOptions& options)
      : backend_(static_cast<const LayerBackend*>(&backend)),
        device_(backend.is_device() ? static_cast<const DeviceLayerBackend*>(&backend) : nullptr),
        activation_type_(device_ != nullptr ? options.activation_type : DType::f32),
        batch_invariant_(options.batch_invariant) {}

  LayerOps on(Stream stream) const {
    LayerOps ops = *this;
    ops.stream_ = stream;
    return ops;
  }

  const LayerBackend& backend() const { return *backend_; }
  /// Null for a CPU, where host code can read a step's index arrays.
  const DeviceLayerBackend* device() const { return device_; }
  Stream stream() const { return stream_; }
  DType activation_type() const { return activation_type_; }
  bool batch_invariant() const { return batch_invariant_; }

  /// The type to which `plan` rounds f32 queries.
  static DType query_type(const Plan& plan) { return plan.query_type(); }

  Status run(FusedOps ops) const {
    ops.compute_type = activation_type_;
    ops.batch_invariant = batch_invariant_;
    return device_ != nullptr ? device_->run_fused(ops, stream_)
                              : backend_->run_unfused(ops, stream_);
  }

  /// The products are independent of each other.
  Status multiply(std::initializer_list<ProductArgs> products) const {
    return run({.products = {products.begin(), products.size()}});
  }

  Status transform(const TransformArgs& args) const {
    return args.tokens == 0 ? Status() : backend_->transform_rows(args, stream_);
  }

  /// On a device a call has `tokens` rows, whatever its offsets say. This points `args` to
  /// `offsets` [sequences + 1], and returns the operation that fills them and that zeroes the
  /// contiguous output outside the batch. A CPU needs no padding.
  PaddingArgs pad(AttentionArgs& args, int tokens, std::int32_t* offsets) const {
    if (device_ == nullptr) return {};
    const std::span<const std::int32_t> given = args.batch.query_offsets;
    args.batch.query_offsets = {offsets, given.size()};
    return {given, offsets, tokens, args.output};
  }

  /// `Plan::attend` for a call that has been checked. `shared`, unless null, has an equal plan that
  /// runs instead, and that schedules only if no layer of this step has.
  Status attend(const Plan& plan, const CacheView& cache, AttentionArgs args,
                std::span<std::byte> workspace, ScheduledPlan* shared) const {
    args.reuse_schedule = shared != nullptr && std::exchange(shared->has_schedule, false);
    if (shared == nullptr) return plan.attend_unchecked(cache, args, workspace, stream_);
    LATENTKV_TRY(shared->plan.attend_unchecked(cache, args, shared->workspace, stream_));
    shared->has_schedule = true;
    return {};
  }

 private:
  const LayerBackend* backend_;
  const DeviceLayerBackend* device_;
  DType activation_type_;
  bool batch_invariant_;
  Stream stream_;
};

}  // namespace latentkv::detail
