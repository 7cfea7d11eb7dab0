// The index arrays of one step through a PagedCache, in the back end's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/attention/layer_args.hpp"
#include "latentkv/detail/attention/cache_spec.hpp"

namespace latentkv {
namespace detail {

class StepBuilder;

/// A step's arrays for one page group.
struct GroupIndices {
  PageTableView table;
  std::span<const std::int64_t> slots;  ///< [tokens]
};

}  // namespace detail

/// Points into the cache, and is valid until its next `begin_step`; after that, layers refuse it.
/// Tokens are numbered sequence after sequence.
class CacheStep {
 public:
  int tokens() const { return static_cast<int>(common_.positions.size()); }

  /// The arguments of attention module `module`, which must exist, for the rows `views()[module]`.
  /// Its layer takes `input` and writes `output`. An engine with its own layers reads the batch,
  /// positions and slots.
  LayerArgs args(std::size_t module, InputView input = {}, OutputView output = {}) const {
    const detail::ModuleArrays& own = modules_[module];
    LayerArgs args = common_;
    args.batch.page_table = indices_of(own.rows).table;
    args.slots = indices_of(own.rows).slots;
    args.input = input;
    args.output = output;
    if (own.index_keys) args.index_cache = views_[*own.index_keys];
    if (own.entries && own.state) {
      args.compressed = {views_[*own.entries], indices_of(*own.entries).table, views_[*own.state],
                         indices_of(*own.state).table};
    }
    return args;
  }

 private:
  friend class detail::StepBuilder;

  CacheStep() = default;

  const detail::GroupIndices& indices_of(std::size_t array) const {
    return groups_[arrays_[array].group];
  }

  LayerArgs common_;
  std::span<const detail::GroupIndices> groups_;
  std::span<const detail::ModuleArrays> modules_;
  std::span<const detail::CacheTensorSpec> arrays_;
  std::span<const CacheView> views_;
};

}  // namespace latentkv
