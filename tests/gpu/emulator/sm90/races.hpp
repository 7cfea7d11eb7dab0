// A happens-before race detector for one block's shared memory, with vector clocks.
//
// A clock has a component for each agent that accesses memory: each thread, each thread's cp.async
// copies, each warp's ldmatrix and stmatrix instructions, and each warp's wgmmas. A thread learns
// of its own copies and wgmmas only by waiting for them. A clock's second half holds what is also
// ordered before a fence.proxy.async, and so is visible to a wgmma.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "emulator/emulator.hpp"

namespace latentkv::emulator::sm90 {

inline constexpr int kWarpLanes = 32;

enum class Access : std::uint8_t { load, store, copy_async, ldmatrix, stmatrix };

using Clock = std::vector<std::int32_t>;

/// A moment of one agent.
struct Epoch {
  int agent = 0;
  std::int32_t time = 0;
};

namespace races {

void begin_block(int threads, int shared_bytes);
/// Fails if a thread exits before it knows that its copies have landed.
void check_exit();

// Synchronisation.

Clock empty_clock();
void join(Clock& target, const Clock& source);
bool covers(const Clock& later, const Clock& earlier);

void release(int thread, Clock& target);
void acquire(int thread, const Clock& source);
const Clock& clock_of(int thread);
Epoch now(int thread);
bool knows(int thread, Epoch epoch);

void fence_async_proxy(int thread);

/// Returns an epoch that follows the thread's copies so far, and precedes its later ones.
Epoch close_copies(int thread);
void learn(int thread, Epoch epoch);
/// Tells the warp's lanes that its first `groups` wgmma groups have finished.
void retire_wgmmas(int warp, int groups);

// Accesses, at offsets from the start of dynamic shared memory. Each fails on a race.

/// The bytes must lie in one aligned chunk of 16.
void access(int thread, Access kind, int offset, int bytes, Site site);
/// Reads 16 bytes at each offset, for the warp's wgmma group number `group`, counted from 1.
void wgmma_read(int warp, int group, std::span<const int> offsets, Site site);

}  // namespace races
}  // namespace latentkv::emulator::sm90
