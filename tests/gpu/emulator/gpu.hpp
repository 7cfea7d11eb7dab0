// The primitives of src/gpu/primitives.hpp, on the emulator.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "emulator/grid.hpp"
#include "emulator/instructions.hpp"
#include "gpu/mma.hpp"

namespace latentkv::emulator {

template <Arch Kind>
struct EmulatedGpu {
  template <int Words>
  using Operand = detail::gpu::Operand<Words>;
  using Float4 = detail::gpu::Float4;

  static constexpr Arch kArch = Kind;
  static constexpr int kLanes = Kind == Arch::cdna ? 64 : 32;

  static int thread() { return grid::thread(); }
  static int block() { return grid::block(); }
  static int blocks() { return grid::blocks(); }
  static std::byte* shared_memory() { return grid::shared_memory(); }
  static void barrier(Site site = Site::here()) { grid::barrier(site); }

  template <class T>
  static T shuffle_xor(T value, int mask, Site site = Site::here()) {
    ShuffleOperands operands{std::bit_cast<std::uint32_t>(value), mask};
    grid::run_collective(run_shuffle, &operands, site);
    return std::bit_cast<T>(operands.result);
  }

  template <class T>
  static T load(const T* address, Site site = Site::here()) {
    static_assert(std::has_single_bit(sizeof(T)) && sizeof(T) <= detail::gpu::kVecBytes);
    return detail::read_unaligned<T>(grid::access(address, sizeof(T), site));
  }

  template <class T>
  static void store(T* address, T value, Site site = Site::here()) {
    static_assert(std::has_single_bit(sizeof(T)) && sizeof(T) <= detail::gpu::kVecBytes);
    detail::write_unaligned(grid::access(address, sizeof(T), site), 0, value);
  }

  static void copy_async(void* target, const void* source, bool wanted, Site site = Site::here()) {
    grid::copy_async(target, wanted ? source : nullptr, site);
  }
  static void cp_async_commit() { grid::cp_async_commit(); }
  template <int MaxPending>
  static void cp_async_wait(Site site = Site::here()) {
    grid::cp_async_wait(MaxPending, site);
  }
  static void prefetch(const void* address, Site site = Site::here()) {
    grid::access(address, 1, site);
  }

  static void scheduling_barrier() {}
  static int uniform(int value) { return value; }
  static int reload(int value) { return value; }
  template <class Arguments>
  static const Arguments& reload(const Arguments& arguments) {
    return arguments;
  }

  static float exp2(float value) { return std::exp2(value); }
  static float log2(float value) { return std::log2(value); }

  template <DType Type>
  static std::uint32_t pack(float low, float high) {
    const auto narrow = Type == DType::f16 ? detail::float_to_f16 : detail::float_to_bf16;
    return narrow(low) | std::uint32_t{narrow(high)} << 16;
  }
  static float f16_to_f32(std::uint32_t bits) {
    return detail::f16_to_float(static_cast<std::uint16_t>(bits));
  }

  template <bool Transposed>
  static Operand<4> ldmatrix(const void* row, Site site = Site::here()) {
    Operand<4> result{};
    LdmatrixOperands operands{grid::access(row, detail::gpu::kVecBytes, site), Transposed,
                              result.words};
    grid::run_collective(run_ldmatrix, &operands, site);
    return result;
  }

  template <DType Type>
  static Float4 mma(const Operand<4>& a, const Operand<2>& b, Float4 c, Site site = Site::here()) {
    MmaOperands operands{Type, a.words, b.words, c.items, site};
    grid::run_collective(run_mma, &operands, site);
    return c;
  }

  template <DType Type, int Words, int Count>
  static void multiply_add(const Operand<Words>& a, const Operand<Words>& b, float (&c)[Count],
                           Site site = Site::here()) {
    MmaOperands operands{Type, a.words, b.words, c, site};
    const auto wmma = Kind == Arch::rdna4 ? run_rdna4_wmma : run_wmma;
    grid::run_collective(Kind == Arch::cdna ? run_mfma : wmma, &operands, site);
  }
};

}  // namespace latentkv::emulator
