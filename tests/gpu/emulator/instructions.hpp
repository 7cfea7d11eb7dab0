// The instructions that a warp shares, each computed from all its lanes' registers.
#pragma once

#include <cstdint>
#include <span>

#include "emulator/emulator.hpp"
#include "latentkv/core/dtype.hpp"

namespace latentkv::emulator {

struct ShuffleOperands {
  std::uint32_t value;
  int mask;
  std::uint32_t result = 0;
};
void run_shuffle(std::span<void* const> lanes);

struct LdmatrixOperands {
  const std::byte* row;  ///< 16 bytes.
  bool transposed;
  std::uint32_t* result;  ///< 4 words.
};
void run_ldmatrix(std::span<void* const> lanes);

struct MmaOperands {
  DType type;
  const std::uint32_t* a;
  const std::uint32_t* b;
  float* c;
  Site site;
};
void run_mma(std::span<void* const> lanes);
void run_mfma(std::span<void* const> lanes);
void run_wmma(std::span<void* const> lanes);
void run_rdna4_wmma(std::span<void* const> lanes);

}  // namespace latentkv::emulator
