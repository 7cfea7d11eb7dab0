// Reserving ahead, so that a change which must not fail halfway allocates nothing.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace latentkv::detail {

/// Makes room for `size` elements. Unlike `reserve`, it grows geometrically.
template <class T>
void reserve_for(std::vector<T>& vector, std::size_t size) {
  if (size > vector.capacity()) vector.reserve(std::max(size, 2 * vector.capacity()));
}

}  // namespace latentkv::detail
