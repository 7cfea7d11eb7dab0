// mbarriers and named barriers, and the order that they give to accesses.
#pragma once

#include <cstdint>

#include "emulator/emulator.hpp"

namespace latentkv::emulator::sm90 {

void reset_barriers();
void check_barriers_at_exit();

void mbarrier_init(std::uint64_t* address, int arrivals, Site site);
void mbarrier_arrive(const std::uint64_t* address, Site site);
void cp_async_mbarrier_arrive(const std::uint64_t* address, Site site);
bool mbarrier_test(const std::uint64_t* address, int parity, Site site);
void mbarrier_wait(const std::uint64_t* address, int parity, Site site);

void named_barrier(int id, int threads, bool waits, Site site);
void block_barrier(Site site);

}  // namespace latentkv::emulator::sm90
