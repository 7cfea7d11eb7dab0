// Running a launch's blocks, and what their threads can ask for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "emulator/emulator.hpp"

namespace latentkv::emulator::grid {

struct Launch {
  std::function<void()> kernel;
  int blocks;
  int threads;
  int lanes;
  int shared_bytes;
};

/// Returns the first fault of any thread, or an empty string.
std::string run(const Launch& launch);

// For the running thread.

int thread();
int block();
int blocks();
std::byte* shared_memory();
void report_fault(const std::string& fault, Site site);

void barrier(Site site);

/// An instruction that a whole warp shares. It gets each lane's operands, and writes its results.
using WarpInstruction = void (*)(std::span<void* const> operands);
void run_collective(WarpInstruction instruction, void* operands, Site site);

/// Where `bytes` at a shared or global address are kept. The address must be a multiple of `bytes`.
std::byte* access(const void* address, int bytes, Site site);

/// Writes zeros if `source` is null.
void copy_async(void* target, const void* source, Site site);
void cp_async_commit();
void cp_async_wait(int newest_groups, Site site);

// For blocks whose warps wait for one another in other ways than `barrier`.

const Launch& launch();
/// A random number from the generator that orders the warps.
std::uint32_t draw();

/// Lets the running block use the functions below, and ends it at its first fault. `check_exit`
/// runs after its last thread. Returns false if the block has already called this.
bool interleave_warps(void (*check_exit)());

/// Lets other warps run.
void yield();
/// Lets other warps run, and continues once `word` differs from `value`. A report of deadlock
/// names the wait `what`.
void wait_while(const int& word, int value, const char* what, Site site);

/// Reports a fault and unwinds every thread of the block.
[[noreturn]] void fail(const std::string& fault, Site site);

}  // namespace latentkv::emulator::grid
