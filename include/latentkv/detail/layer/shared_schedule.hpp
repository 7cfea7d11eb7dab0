// The token tables and the attention schedule that the layers of one kind share during a step.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "latentkv/attention/layer_args.hpp"
#include "latentkv/config/attention_fields.hpp"
#include "latentkv/detail/layer/layer_ops.hpp"

namespace latentkv::detail {

/// All of a layer that its token tables and its plan depend on.
struct LayerKind {
  BackendPtr backend;
  AttentionFields fields;
  PlanOptions options;
  std::vector<float> rope_alpha;

  bool operator==(const LayerKind&) const = default;
};

/// All that host code knows of a step's index arrays: where they are, and how long.
class StepIdentity {
 public:
  StepIdentity() = default;

  StepIdentity(const CacheView& cache, const LayerArgs& args, Stream stream) {
    const PageTableView& table = args.batch.page_table;
    const MaskData& mask = args.mask;
    arrays_ = {extent_of(args.batch.query_offsets),
               extent_of(args.batch.kv_lengths),
               extent_of(table.pages()),
               extent_of(table.offsets()),
               extent_of(args.positions),
               extent_of(args.prompt_lengths),
               extent_of(mask.ranges),
               extent_of(mask.tree),
               extent_of(mask.sparse_slots),
               extent_of(mask.sparse_lengths),
               extent_of(mask.drafts)};
    pointers_ = {stream.handle, args.ticket.open_step};
    scalars_ = {args.ticket.step, static_cast<int>(table.kind()), table.row_stride(),
                cache.page_size, mask.sparse_width};
  }

  bool operator==(const StepIdentity&) const = default;

 private:
  struct Extent {
    const void* data;
    std::size_t size;

    bool operator==(const Extent&) const = default;
  };

  template <class T>
  static Extent extent_of(std::span<T> array) {
    return {array.data(), array.size()};
  }

  std::array<Extent, 11> arrays_{};
  std::array<const void*, 2> pointers_{};
  std::array<std::int64_t, 5> scalars_{};
};

struct SharedSchedule {
  LayerKind kind;
  Buffer tables;          ///< Holds a TokenTables.
  Buffer plan_workspace;  ///< What `attention.workspace` points to.
  ScheduledPlan attention;

  bool has_tables = false;
  StepIdentity step;
};

}  // namespace latentkv::detail
