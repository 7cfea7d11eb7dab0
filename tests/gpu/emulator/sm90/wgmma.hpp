// wgmma.m64nNk16. Each warp computes its own 16 rows, from its rows of A and all of B.
//
// The product is computed at once and kept aside, because any change to an operand before the wait
// is a fault. Until that wait, the accumulator's registers hold NaN.
#pragma once

#include <cstdint>

#include "emulator/emulator.hpp"
#include "latentkv/core/dtype.hpp"

namespace latentkv::emulator::sm90 {

/// What all threads of the warpgroup must agree on.
struct WgmmaInstruction {
  DType type;
  bool transposed_b;
  int columns;
  std::uint64_t a;  ///< Zero if A is in registers.
  std::uint64_t b;
  bool accumulate;

  bool operator==(const WgmmaInstruction&) const = default;
};

struct WgmmaOperands {
  WgmmaInstruction instruction;
  float* acc;
  const std::uint32_t* a_words;  ///< Four words, or null if A is in shared memory.
  bool watches_a;                ///< Whether the wait checks that those words are unchanged.
  Site site;
};

void reset_wgmmas();
void check_wgmmas_at_exit();

void wgmma_fence(Site site);
void wgmma(WgmmaOperands operands);
void wgmma_commit(Site site);
void wgmma_wait(int newest_groups, Site site);

}  // namespace latentkv::emulator::sm90
