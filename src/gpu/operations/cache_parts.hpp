// A cache as the operations' kernels address it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device.hpp"
#include "latentkv/detail/cache/part.hpp"

namespace latentkv::detail::gpu {

/// A token's row consists of head rows: each head's key, the rope key, and each head's value.
struct CacheParts {
  static constexpr int kCount = 3;

  struct HeadRow {
    int part;
    int head;
  };

  static CacheParts of(const CacheView& cache) {
    CacheParts all{{CachePart::key(cache), CachePart::rope(cache), CachePart::value(cache)},
                   cache.num_slots(),
                   cache.page_size};
    for (CachePart& part : all.parts) {
      if (part.width == 0) part = {};
    }
    return all;
  }

  constexpr int num_head_rows() const { return parts[0].heads + parts[1].heads + parts[2].heads; }

  constexpr HeadRow head_row(int index) const {
    if (index < parts[0].heads) return {0, index};
    index -= parts[0].heads;
    return index < parts[1].heads ? HeadRow{1, index} : HeadRow{2, index - parts[1].heads};
  }

  constexpr bool holds(std::int64_t slot) const { return slot >= 0 && slot < num_slots; }

  LATENTKV_HOST_DEVICE PartAddress at(std::int64_t slot, HeadRow head_row) const {
    return parts[head_row.part].at(slot, page_size, head_row.head);
  }

  template <class Api>
  Status check_accessible(const Device<Api>& device) const {
    return device.check_accessible({{"cache.key", parts[0].plane.data},
                                    {"cache.rope", parts[1].plane.data},
                                    {"cache.value", parts[2].plane.data},
                                    {"cache.scales", parts[0].scales.data}});
  }

  /// The address of `view`, or null if the layout lacks the part that it belongs to.
  template <class View>
  const void* if_present(int part, const View& view) const {
    return parts[part].heads > 0 ? view.data : nullptr;
  }

  CachePart parts[kCount];  ///< Key, rope and value. One that the layout lacks has no heads.
  std::int64_t num_slots;
  int page_size;
};

}  // namespace latentkv::detail::gpu
