// One of the three parts of a cached token, with all that is needed to read or write it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/cache/view.hpp"

namespace latentkv::detail {

struct CachePart {
  CachePlane plane;
  CacheFormat format;
  float fp8_scale;
  int heads;
  int width;  ///< 0 if the layout lacks this part.

  static CachePart key(const CacheView& cache) {
    const RowLayout& layout = cache.layout;
    return {cache.key, layout.format(), cache.fp8_scale, layout.num_kv_heads(), layout.key_dim()};
  }

  static CachePart rope(const CacheView& cache) {
    const RowLayout& layout = cache.layout;
    return {cache.rope, rope_format(layout.format()), cache.fp8_scale, 1, layout.rope_dim()};
  }

  static CachePart value(const CacheView& cache) {
    const RowLayout& layout = cache.layout;
    return {cache.value, layout.format(), cache.fp8_value_scale, layout.num_kv_heads(),
            layout.stored_value_dim()};
  }

  LATENTKV_HOST_DEVICE std::byte* at(std::int64_t slot, int page_size, int head) const {
    return plane.at(slot / page_size, slot % page_size, head);
  }
};

}  // namespace latentkv::detail
