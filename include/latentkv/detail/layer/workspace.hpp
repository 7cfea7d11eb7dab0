// Checking and partitioning the layers' workspaces.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "latentkv/core/status.hpp"
#include "latentkv/detail/attention/check_arguments.hpp"
#include "latentkv/detail/core/arena.hpp"
#include "latentkv/detail/layer/rows.hpp"

namespace latentkv::detail {

/// Bounds a capacity so that no workspace size can overflow.
inline Status check_workspace_rows(std::string_view field, std::int64_t rows, std::int64_t width) {
  constexpr std::int64_t kMaxValues = std::int64_t{1} << 50;
  return check_range(field, rows, 1, kMaxValues / width);
}

/// Allocates rows for `capacity` tokens, and returns the first `tokens` of them.
inline Rows take_rows(Arena& arena, int capacity, int tokens, int heads, int width,
                      DType type = DType::f32) {
  void* const data =
      arena.take<std::byte>(std::int64_t{capacity} * heads * width * dtype_bytes(type));
  return {OutputView::dense(data, type, heads, width), tokens, heads, width};
}

inline std::span<std::byte> take_bytes(Arena& arena, std::size_t bytes) {
  std::byte* const memory = arena.take<std::byte>(static_cast<std::int64_t>(bytes));
  return {memory, memory == nullptr ? 0 : bytes};
}

}  // namespace latentkv::detail
