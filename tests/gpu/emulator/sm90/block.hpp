// A block that uses Hopper's primitives: its start and exit, shared memory, copies and registers.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "emulator/emulator.hpp"
#include "emulator/sm90/races.hpp"

namespace latentkv::emulator::sm90 {

/// The shared address of dynamic shared memory. The system reserves the first kilobyte.
inline constexpr int kSharedBase = 1024;

/// Sets the block's state up, unless an earlier primitive has.
void enter();
/// Enters, counts the site, and says whether `Settings::removed` leaves the primitive in place.
bool keeps(std::string_view primitive, Site site);

/// The offset from the start of dynamic shared memory.
int shared_offset(const void* address, Site site);
/// Checks an access for races, if it is to shared memory.
void check_access(Access kind, const void* address, int bytes, Site site);

/// Writes zeros if `source` is null.
void copy_async(void* target, const void* source, Site site);
void cp_async_commit();
void cp_async_wait(int newest_groups);

int broadcast(int value, Site site);
std::uint32_t reduce_or(std::uint32_t value, Site site);
void stmatrix(void* row, const std::uint32_t* words, Site site);

void set_registers(int count, bool increases, Site site);

/// Notes a warpgroup-wide instruction of the running warp. By the block's exit, the four warps of a
/// warpgroup must have noted the same.
void note_warpgroup_instruction(std::uint64_t operands, Site site);

/// In a warp's instruction.
int running_warp();

template <class Operands>
Operands& operands_of(std::span<void* const> lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

}  // namespace latentkv::emulator::sm90
