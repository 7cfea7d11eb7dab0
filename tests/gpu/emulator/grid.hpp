// Running a launch's blocks, and what their threads can ask for.
#pragma once

#include <cstddef>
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
void commit_copies();
void wait_copies(int newest_groups, Site site);

}  // namespace latentkv::emulator::grid
