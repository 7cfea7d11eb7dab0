// One of the three parts of a cached token, with all that is needed to read or write it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/cache/view.hpp"

namespace latentkv::detail {

/// Where one head's part of one token lies.
struct PartAddress {
  std::byte* codes = nullptr;   ///< Null stands for a token that does not exist.
  std::byte* scales = nullptr;  ///< Null unless the format has a scale plane.
};

struct CachePart {
  CachePlane plane;
  CacheFormat format;
  float fp8_scale;
  int heads;
  int width;               ///< 0 if the layout lacks this part.
  CachePlane scales = {};  ///< All zeros unless the format has a scale plane.

  static CachePart key(const CacheView& cache) {
    const RowLayout& layout = cache.layout;
    return {cache.key,        layout.format(),
            cache.fp8_scale,  layout.num_kv_heads(),
            layout.key_dim(), layout.scale_bytes() > 0 ? cache.scales : CachePlane{}};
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

  LATENTKV_HOST_DEVICE PartAddress in_page(std::int64_t page, std::int64_t token, int head) const {
    return {plane.at(page, token, head), scales.at(page, token)};
  }

  LATENTKV_HOST_DEVICE PartAddress at(std::int64_t slot, int page_size, int head) const {
    return in_page(slot / page_size, slot % page_size, head);
  }
};

}  // namespace latentkv::detail
