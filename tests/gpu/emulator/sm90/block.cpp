#include "emulator/sm90/block.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "emulator/grid.hpp"
#include "emulator/lane_layouts.hpp"
#include "emulator/sm90/barriers.hpp"
#include "emulator/sm90/wgmma.hpp"

namespace latentkv::emulator::sm90 {
namespace {

using detail::gpu::kVecBytes;

constexpr int kRegisterFile = 64 << 10;
constexpr int kRegisterStep = 8;
constexpr int kMinRegisters = 24;
constexpr int kMaxRegisters = 256;
constexpr int kWarpgroupWarps = WgmmaLayout::kThreads / kWarpLanes;

struct ThreadState {
  int registers;
  std::vector<Epoch> copy_groups{};
};

/// A warp's warpgroup-wide instructions so far.
struct History {
  std::uint64_t hash = 0;
  Site last_site;
};

std::vector<ThreadState> threads;
std::vector<History> histories;
std::vector<Site> counted_sites;
int free_registers = 0;

void check_warpgroups() {
  for (std::size_t warp = 0; warp < histories.size(); ++warp) {
    const History& own = histories[warp];
    const std::size_t first = warp - warp % kWarpgroupWarps;
    if (own.hash == 0) continue;
    for (std::size_t other = first; other < first + kWarpgroupWarps; ++other) {
      if (other < histories.size() && histories[other].hash == own.hash) continue;
      grid::fail("the warps of a warpgroup differ in their instructions up to the one",
                 own.last_site);
    }
  }
}

void check_exit() {
  check_barriers_at_exit();
  check_wgmmas_at_exit();
  races::check_exit();
  check_warpgroups();
}

std::uintptr_t distance_from_shared(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) -
         reinterpret_cast<std::uintptr_t>(grid::shared_memory());
}

bool is_shared(const void* address, int bytes) {
  const int last = grid::launch().shared_bytes - bytes;
  return last >= 0 && distance_from_shared(address) <= static_cast<std::uintptr_t>(last);
}

void run_broadcast(std::span<void* const> lanes) {
  for (int lane = 1; lane < kWarpLanes; ++lane) {
    operands_of<int>(lanes, lane) = operands_of<int>(lanes, 0);
  }
}

void run_reduce_or(std::span<void* const> lanes) {
  std::uint32_t all = 0;
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    all |= operands_of<std::uint32_t>(lanes, lane);
  }
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    operands_of<std::uint32_t>(lanes, lane) = all;
  }
}

struct StmatrixOperands {
  std::byte* row;
  const std::uint32_t* words;
};

void run_stmatrix(std::span<void* const> lanes) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const std::uint32_t* const words = operands_of<StmatrixOperands>(lanes, lane).words;
    for (int element = 0; element < MmaLayout::kElementsA; ++element) {
      const Cell target = ldmatrix_source(false, lane, element);
      detail::write_unaligned(operands_of<StmatrixOperands>(lanes, target.row).row, target.col,
                              detail::read_unaligned<std::uint16_t>(words, element));
    }
  }
}

struct SetRegistersOperands {
  int count;
  Site site;
};

void run_set_registers(std::span<void* const> lanes) {
  const auto& operands = operands_of<SetRegistersOperands>(lanes, 0);
  note_warpgroup_instruction(operands.count, operands.site);
}

}  // namespace

void enter() {
  if (!grid::interleave_warps(check_exit)) return;
  const grid::Launch& launch = grid::launch();
  // A kernel starts with as many registers as its launch bounds allow.
  const int registers = kRegisterFile / launch.threads / kRegisterStep * kRegisterStep;
  threads.assign(launch.threads, {std::min(registers, kMaxRegisters)});
  free_registers = 0;
  histories.assign(launch.threads / kWarpLanes, {});
  counted_sites.clear();
  races::begin_block(launch.threads, launch.shared_bytes);
  reset_barriers();
  reset_wgmmas();
}

bool keeps(std::string_view primitive, Site site) {
  enter();
  if (std::find(counted_sites.begin(), counted_sites.end(), site) == counted_sites.end()) {
    counted_sites.push_back(site);
    counts().hopper_sites.emplace(site, primitive);
  }
  return settings().removed != site;
}

int shared_offset(const void* address, Site site) {
  enter();
  if (!is_shared(address, 0)) grid::fail("an address outside shared memory", site);
  return static_cast<int>(distance_from_shared(address));
}

void check_access(Access kind, const void* address, int bytes, Site site) {
  enter();
  if (!is_shared(address, bytes)) {
    if (kind == Access::load || kind == Access::store) return;
    grid::fail("an address outside shared memory", site);
  }
  if (!detail::gpu::is_aligned(address, bytes)) grid::fail("a misaligned access", site);
  races::access(grid::thread(), kind, static_cast<int>(distance_from_shared(address)), bytes, site);
}

/// The bytes can move at once, because any access before the copy's wait is a race.
void copy_async(void* target, const void* source, Site site) {
  check_access(Access::copy_async, target, kVecBytes, site);
  std::byte* const bytes = grid::access(target, kVecBytes, site);
  if (source == nullptr) {
    std::memset(bytes, 0, kVecBytes);
  } else {
    if (is_shared(source, 1)) grid::fail("a copy's source is not global memory", site);
    std::memcpy(bytes, grid::access(source, kVecBytes, site), kVecBytes);
  }
}

void cp_async_commit() {
  enter();
  threads[grid::thread()].copy_groups.push_back(races::close_copies(grid::thread()));
}

void cp_async_wait(int newest_groups) {
  std::vector<Epoch>& groups = threads[grid::thread()].copy_groups;
  if (std::ssize(groups) <= newest_groups) return;
  const auto end = groups.end() - newest_groups;
  races::learn(grid::thread(), *(end - 1));
  groups.erase(groups.begin(), end);
}

int broadcast(int value, Site site) {
  grid::run_collective(run_broadcast, &value, site);
  return value;
}

std::uint32_t reduce_or(std::uint32_t value, Site site) {
  grid::run_collective(run_reduce_or, &value, site);
  return value;
}

void stmatrix(void* row, const std::uint32_t* words, Site site) {
  check_access(Access::stmatrix, row, kVecBytes, site);
  StmatrixOperands operands{grid::access(row, kVecBytes, site), words};
  grid::run_collective(run_stmatrix, &operands, site);
}

void set_registers(int count, bool increases, Site site) {
  enter();
  if (count % kRegisterStep != 0 || count < kMinRegisters || count > kMaxRegisters) {
    grid::fail("a register count that is not a multiple of 8 from 24 to 256", site);
  }
  int& own = threads[grid::thread()].registers;
  if (increases ? count < own : count > own) {
    grid::fail(detail::concat("a register count that moves the wrong way from ", own), site);
  }
  SetRegistersOperands operands{count, site};
  grid::run_collective(run_set_registers, &operands, site);
  while (count - own > free_registers) {
    grid::wait_while(free_registers, free_registers, "warpgroup_reg_alloc beyond the block's pool",
                     site);
  }
  free_registers -= count - own;
  own = count;
}

void note_warpgroup_instruction(std::uint64_t operands, Site site) {
  constexpr std::uint64_t kMultiplier = 0x100000001B3;
  History& history = histories[running_warp()];
  history.hash = ((history.hash + operands) * kMultiplier + site.line) * kMultiplier;
  history.last_site = site;
}

int running_warp() {
  return grid::thread() / kWarpLanes;
}

}  // namespace latentkv::emulator::sm90
