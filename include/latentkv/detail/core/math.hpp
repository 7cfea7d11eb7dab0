// Integer arithmetic on sizes.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <type_traits>

namespace latentkv::detail {

/// Requires value >= 0 and divisor > 0. Cannot overflow.
template <class T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// The product of the factors, or nothing if one is negative or the product overflows int64.
constexpr std::optional<std::int64_t> checked_product(std::initializer_list<std::int64_t> factors) {
  std::int64_t product = 1;
  for (const std::int64_t factor : factors) {
    if (factor < 0) return std::nullopt;
    if (factor != 0 && product > std::numeric_limits<std::int64_t>::max() / factor) {
      return std::nullopt;
    }
    product *= factor;
  }
  return product;
}

}  // namespace latentkv::detail
