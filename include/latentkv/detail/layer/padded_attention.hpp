// How a layer calls a Plan. The layer checks the call once, before the step's first write. On a
// device the batch is padded to the token count that host code knows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "latentkv/attention/plan.hpp"
#include "latentkv/detail/layer/private_operations.hpp"

namespace latentkv::detail {

/// Holds references, so it must not outlive the back end or the plan.
struct PaddedAttention {
  const Backend& backend;
  const Plan& plan;

  /// Makes the checks that read no array, except for those of the query and output views.
  Status check_sizes(const CacheView& cache, const AttentionArgs& args) const {
    LATENTKV_TRY(check_layout("cache.layout", cache.layout, plan.layout()));
    LATENTKV_TRY(check_cache(cache));
    LATENTKV_TRY(check_batch_sizes(plan.options(), args));
    return check_extra_keys(plan.shape(), plan.options(), cache, args);
  }

  /// Checks a call whose views have `shape` and `tokens` rows. Index arrays are read only if they
  /// are in host memory. `max_tokens` may exceed the plan's capacity, for a call made in slices.
  Status check(const AttentionShape& shape, const CacheView& cache, const AttentionArgs& args,
               int tokens, int max_tokens) const {
    PlanOptions options = plan.options();
    options.max_query_tokens = max_tokens;
    LATENTKV_TRY(check_sizes(cache, args));
    if (args.batch.num_sequences() == 0) return {};
    if (!backend.is_device()) {
      LATENTKV_TRY(check_indices(shape, options, cache, args));
      return check_range("tokens", tokens, args.batch.query_offsets.back(), kMaxCount);
    }
    LATENTKV_TRY(
        check_range("tokens (the plan's max_query_tokens bounds it)", tokens, 0, max_tokens));
    if (tokens == 0) return {};
    LATENTKV_TRY(check_query_views(shape, args, tokens));
    LATENTKV_TRY(check_mask(args.mask, tokens));
    return check_table(args.batch.page_table);
  }

  /// Refuses a table that the back end cannot reach.
  Status check_table(const PageTableView& table) const {
    LATENTKV_TRY(check_array("page_table.pages", table.pages(), 0));
    return check_array("page_table.offsets", table.offsets(), 0);
  }

  /// Runs a checked call whose output is contiguous. On a device, `offsets` [sequences + 1] is
  /// scratch, and the output of a token outside the batch becomes zero.
  Status attend(const CacheView& cache, AttentionArgs args, int tokens, std::int32_t* offsets,
                std::span<std::byte> workspace, Stream stream) const {
    const PrivateOperations operations{backend, stream};
    if (backend.is_device()) {
      LATENTKV_TRY(operations.pad_batch({.query_offsets = args.batch.query_offsets,
                                         .clamped_offsets = offsets,
                                         .tokens = tokens,
                                         .rows = args.output}));
      args.batch.query_offsets = {offsets, args.batch.query_offsets.size()};
    }
    return operations.attend_checked(plan, cache, args, workspace);
  }

 private:
  template <class T>
  Status check_array(std::string_view name, std::span<const T> array, std::int64_t needed) const {
    LATENTKV_TRY(check_size(name, array.size(), needed));
    return array.empty() ? Status() : PrivateOperations{backend}.check_address(name, array.data());
  }

  Status check_mask(const MaskData& mask, std::int64_t tokens) const {
    if (takes_drafts(plan.options().mask) && !mask.drafts.empty()) {
      LATENTKV_TRY(check_array("mask.drafts", mask.drafts, tokens));
    }
    switch (plan.options().mask) {
      case MaskKind::ranges: return check_array("mask.ranges", mask.ranges, tokens);
      case MaskKind::tree: return check_array("mask.tree", mask.tree, tokens);
      case MaskKind::sparse:
        LATENTKV_TRY(check_array("mask.sparse_lengths", mask.sparse_lengths,
                                 mask.sparse_lengths.empty() ? 0 : tokens));
        return check_array("mask.sparse_slots", mask.sparse_slots, tokens * mask.sparse_width);
      default: return {};
    }
  }
};

}  // namespace latentkv::detail
