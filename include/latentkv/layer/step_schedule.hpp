// One schedule for all the layers of a step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "latentkv/detail/layer/shared_schedule.hpp"

namespace latentkv {
namespace detail {
class LayerCommon;
}

/// On a GPU, a layer spends two launches on RoPE's tables and attention's schedule. Given the same
/// `LayerArgs::schedule`, only a step's first layer of each kind does, and the others reuse them.
/// On a CPU it changes nothing. Like a workspace, it serves one call at a time.
///
/// Host code cannot see a GPU's arrays change in place, so `LayerArgs::ticket` must number the
/// step. A layer reuses a schedule only if it directly follows the layer added before it, with the
/// same ticket, stream and index arrays.
class StepSchedule {
 public:
  /// Admits an MlaLayer, GqaLayer or SharedRowLayer, and its copies; `forward` refuses any other.
  /// Add layers in the order in which they run.
  /// Allocates back end memory for the first layer of each kind.
  template <class Layer>
  Status add(const Layer& layer) {
    return layer.common_.join(*this, layer.plan());
  }

  /// Makes the next layer of each kind schedule again.
  void reset() {
    for (const std::unique_ptr<detail::SharedSchedule>& shared : kinds_) {
      shared->has_tables = false;
    }
  }

 private:
  friend class detail::LayerCommon;

  struct Member {
    std::int64_t layer;              ///< The layer's number.
    detail::SharedSchedule* shared;  ///< Null on a CPU.
  };

  Member* find(std::int64_t layer) {
    const auto is_layer = [layer](const Member& member) { return member.layer == layer; };
    const auto found = std::find_if(members_.begin(), members_.end(), is_layer);
    return found == members_.end() ? nullptr : &*found;
  }

  Result<detail::SharedSchedule*> find_or_add(const detail::LayerKind& kind, const Plan& plan,
                                              std::size_t table_bytes) {
    for (const std::unique_ptr<detail::SharedSchedule>& shared : kinds_) {
      if (shared->kind == kind) return shared.get();
    }
    LATENTKV_ASSIGN(const Buffer tables, kind.backend->allocate(table_bytes));
    LATENTKV_ASSIGN(const Buffer workspace, kind.backend->allocate(plan.workspace_bytes()));
    kinds_.push_back(std::make_unique<detail::SharedSchedule>(
        detail::SharedSchedule{kind, tables, workspace, {plan, workspace.span()}}));
    return kinds_.back().get();
  }

  /// Returns what `layer` shares, with `has_tables` cleared unless they are this step's.
  Result<detail::SharedSchedule*> enter(std::int64_t layer, const CacheView& cache,
                                        const LayerArgs& args, Stream stream) {
    Member* const member = find(layer);
    if (member == nullptr) {
      return detail::invalid("the layer has not been added to args.schedule");
    }
    if (args.ticket.open_step == nullptr) {
      return detail::invalid("args.schedule needs args.ticket (in C, open_step and step), ",
                             "to tell when the index arrays have changed");
    }
    // A layer out of turn starts a new pass, such as a graph's capture after a warm-up.
    const std::ptrdiff_t index = member - members_.data();
    if (index != next_member_) reset();
    next_member_ = index + 1;

    detail::SharedSchedule* const shared = member->shared;
    if (shared == nullptr) return shared;
    const detail::StepIdentity step(cache, args, stream);
    if (!shared->has_tables || shared->step != step) {
      shared->has_tables = false;
      shared->attention.has_schedule = false;
      shared->step = step;
    }
    return shared;
  }

  std::vector<std::unique_ptr<detail::SharedSchedule>> kinds_;
  std::vector<Member> members_;
  std::ptrdiff_t next_member_ = 0;  ///< The index after that of the last layer that ran.
};

}  // namespace latentkv
