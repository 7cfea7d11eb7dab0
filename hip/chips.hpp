// Which kernels an AMD chip gets. Both the compiler's pass for a chip and the host ask here.
#pragma once

#include <algorithm>
#include <string_view>

#include "gpu/primitives.hpp"

namespace latentkv::detail::gpu {

/// Whether `is_wanted` accepts any chip of `targets`, a list such as "gfx90a:xnack- gfx1100".
template <class Predicate>
constexpr bool any_chip(std::string_view targets, const Predicate& is_wanted) {
  while (!targets.empty()) {
    const std::string_view target = targets.substr(0, targets.find(' '));
    if (is_wanted(target.substr(0, target.find(':')))) return true;
    targets.remove_prefix(std::min(target.size() + 1, targets.size()));
  }
  return false;
}

constexpr bool has_chip(std::string_view targets, std::string_view chip) {
  return any_chip(targets, [chip](std::string_view listed) { return listed == chip; });
}

/// Chips are named one by one, as a prefix does not tell the lane layout: gfx1170 lacks gfx1100's
/// WMMA, and gfx1250 lacks gfx1200's.
constexpr Arch arch_of(std::string_view chip) {
  if (has_chip("gfx90a gfx942 gfx950", chip)) return Arch::cdna;
  if (has_chip("gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153", chip)) {
    return Arch::rdna3;
  }
  return has_chip("gfx1200 gfx1201", chip) ? Arch::rdna4 : Arch::generic;
}

constexpr bool has_arch(std::string_view targets, Arch arch) {
  return any_chip(targets, [arch](std::string_view chip) { return arch_of(chip) == arch; });
}

}  // namespace latentkv::detail::gpu
