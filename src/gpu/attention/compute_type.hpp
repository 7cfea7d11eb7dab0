// The 16-bit type in which the matrix kernel multiplies.
#pragma once

#include "latentkv/cache/format.hpp"
#include "latentkv/core/dtype.hpp"

namespace latentkv::detail::gpu {

constexpr bool is_16_bit_float(CacheFormat format) {
  return format == CacheFormat::f16 || format == CacheFormat::bf16;
}

/// The cache's own type where it has one. Otherwise f16 for f16 queries, and for others bf16, which
/// cannot overflow.
constexpr DType compute_type(CacheFormat format, DType queries) {
  if (format == CacheFormat::bf16 || format == CacheFormat::fp8_block) return DType::bf16;
  return format == CacheFormat::f16 || queries == DType::f16 ? DType::f16 : DType::bf16;
}

}  // namespace latentkv::detail::gpu
