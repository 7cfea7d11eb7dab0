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
/// A schedule is made again when a layer that has used it comes back, and when the stream, a
/// PagedCache's step, or the address or size of an index array differs. Host code cannot see a
/// GPU's arrays change in place: call `reset` if they do and the next layer has not run since they
/// last did.
class StepSchedule {
 public:
  /// Admits an MlaLayer, GqaLayer or SharedRowLayer, and its copies; `forward` refuses any other.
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
    std::int64_t generation = 0;     ///< The last one that the layer used.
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

  /// Returns what `layer` shares for `step`, with `has_tables` cleared unless it is that step's.
  Result<detail::SharedSchedule*> enter(std::int64_t layer, const detail::StepIdentity& step) {
    Member* const member = find(layer);
    if (member == nullptr) {
      return detail::invalid("the layer has not been added to args.schedule");
    }
    detail::SharedSchedule* const shared = member->shared;
    if (shared == nullptr) return shared;
    // A layer runs once in a step, so its return means a new one.
    if (!shared->has_tables || shared->step != step || member->generation == shared->generation) {
      shared->has_tables = false;
      shared->attention.has_schedule = false;
      shared->step = step;
      ++shared->generation;
    }
    member->generation = shared->generation;
    return shared;
  }

  std::vector<std::unique_ptr<detail::SharedSchedule>> kinds_;
  std::vector<Member> members_;
};

}  // namespace latentkv
