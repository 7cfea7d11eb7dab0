#include "emulator/sm90/barriers.hpp"

#include <array>
#include <map>
#include <vector>

#include "emulator/grid.hpp"
#include "emulator/sm90/block.hpp"
#include "emulator/sm90/races.hpp"

namespace latentkv::emulator::sm90 {
namespace {

constexpr int kNamedBarriers = 16;
constexpr int kMaxArrivals = (1 << 20) - 1;
/// What an mbarrier's bytes hold, so that a store over them shows.
constexpr std::uint64_t kMbarrierBytes = 0xFFFF'BA22'FFFF'BA22;
/// A thread that fails this many tests while no barrier completes is taken to be spinning.
constexpr int kMaxFailedTests = 256;

struct Mbarrier {
  int arrivals = 0;
  int missing = 0;
  int open_parity = 0;
  bool was_observed = true;  ///< Whether a test or wait has passed for the last completed phase.
  Epoch initialised;
  Clock arrived;
  Clock completed;
};

struct NamedBarrier {
  int threads = 0;
  int completions = 0;
  std::uint32_t arrived_warps = 0;  ///< A bit for each warp.
  int arrived_threads = 0;
  std::vector<int> waiting_warps;
  Site site;  ///< Of the last arrival.
  Clock arrived;
  Clock completed;
};

struct FailedTests {
  int count = 0;
  int completions = 0;  ///< The block's, when the count started.
};

std::map<const std::uint64_t*, Mbarrier> mbarriers;
std::array<NamedBarrier, kNamedBarriers> named_barriers;
std::vector<FailedTests> failed_tests;
int completions = 0;  // Of all the block's barriers.
bool delays_tests = false;

Mbarrier& find_mbarrier(const std::uint64_t* address, Site site) {
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end() || !races::knows(grid::thread(), found->second.initialised)) {
    grid::fail("an mbarrier is used without a barrier after its mbarrier_init", site);
  }
  if (*address != kMbarrierBytes) grid::fail("an mbarrier was overwritten before its use", site);
  return found->second;
}

/// PTX requires a successful test or wait in each phase before an arrival in the next.
Mbarrier& find_for_arrival(const std::uint64_t* address, Site site) {
  Mbarrier& barrier = find_mbarrier(address, site);
  if (!barrier.was_observed) {
    grid::fail("no thread has waited for an mbarrier's previous phase before the arrival", site);
  }
  return barrier;
}

void check_parity(int parity, Site site) {
  if (parity != 0 && parity != 1) grid::fail("a parity that is neither 0 nor 1", site);
}

void observe(Mbarrier& barrier) {
  barrier.was_observed = true;
  races::acquire(grid::thread(), barrier.completed);
}

/// Parks a spinning thread, so that other warps run and a deadlock shows.
void count_failed_test(Site site) {
  FailedTests& failed = failed_tests[grid::thread()];
  if (failed.completions != completions) failed = {0, completions};
  if (++failed.count < kMaxFailedTests) return;
  grid::wait_while(completions, completions, "a loop of mbarrier_test", site);
}

Clock release_warp(int warp) {
  Clock clock = races::empty_clock();
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    races::release(warp * kWarpLanes + lane, clock);
  }
  return clock;
}

void acquire_warp(int warp, const Clock& clock) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    races::acquire(warp * kWarpLanes + lane, clock);
  }
}

struct Arrival {
  int id;
  int threads;
  bool waits;
  Site site;
  int completions = 0;  ///< The barrier's, before this arrival.
};

void complete(NamedBarrier& barrier) {
  barrier.completed = barrier.arrived;
  for (const int warp : barrier.waiting_warps) {
    acquire_warp(warp, barrier.completed);
  }
  barrier.waiting_warps.clear();
  barrier.arrived_warps = 0;
  barrier.arrived_threads = 0;
  ++barrier.completions;
  ++completions;
}

void run_arrival(std::span<void* const> lanes) {
  const Arrival arrival = operands_of<Arrival>(lanes, 0);
  NamedBarrier& barrier = named_barriers[arrival.id];
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    auto& own = operands_of<Arrival>(lanes, lane);
    if (own.id != arrival.id || own.threads != arrival.threads) {
      grid::fail("the lanes of a warp name different barriers", arrival.site);
    }
    own.completions = barrier.completions;
  }
  if (barrier.arrived_threads != 0) {
    if (barrier.threads != arrival.threads) {
      grid::fail("warps give a named barrier different thread counts", arrival.site);
    }
    if (arrival.id == 0 && barrier.site != arrival.site) {
      grid::fail("only some threads reach a barrier", barrier.site);
    }
  }
  // An arrival that need not follow the last completion could have been counted towards it.
  const int warp = running_warp();
  const Clock clock = release_warp(warp);
  if ((barrier.arrived_warps >> warp & 1) != 0 || !races::covers(clock, barrier.completed)) {
    grid::fail(detail::concat("too many arrivals on named barrier ", arrival.id), arrival.site);
  }
  races::join(barrier.arrived, clock);
  barrier.threads = arrival.threads;
  barrier.site = arrival.site;
  barrier.arrived_warps |= 1U << warp;
  barrier.arrived_threads += kWarpLanes;
  if (arrival.waits) barrier.waiting_warps.push_back(warp);
  if (barrier.arrived_threads == barrier.threads) complete(barrier);
}

void arrive(Arrival arrival, const char* what) {
  grid::run_collective(run_arrival, &arrival, arrival.site);
  if (!arrival.waits) return grid::yield();
  grid::wait_while(named_barriers[arrival.id].completions, arrival.completions, what, arrival.site);
}

}  // namespace

void reset_barriers() {
  mbarriers.clear();
  for (NamedBarrier& barrier : named_barriers) {
    barrier = {};
    barrier.arrived = barrier.completed = races::empty_clock();
  }
  failed_tests.assign(grid::launch().threads, {});
  completions = 0;
  delays_tests = grid::draw() % 2 == 0;
}

void check_barriers_at_exit() {
  for (const NamedBarrier& barrier : named_barriers) {
    if (barrier.arrived_threads != 0) {
      grid::fail("a block exits with arrivals left over on the named barrier", barrier.site);
    }
  }
}

void mbarrier_init(std::uint64_t* address, int arrivals, Site site) {
  shared_offset(address, site);
  check_access(Access::store, address, sizeof(*address), site);
  if (arrivals < 1 || arrivals > kMaxArrivals) grid::fail("an invalid arrival count", site);
  detail::write_unaligned(grid::access(address, sizeof(*address), site), 0, kMbarrierBytes);
  mbarriers[address] = {.arrivals = arrivals,
                        .missing = arrivals,
                        .initialised = races::now(grid::thread()),
                        .arrived = races::empty_clock(),
                        .completed = races::empty_clock()};
}

void mbarrier_arrive(const std::uint64_t* address, Site site) {
  Mbarrier& barrier = find_for_arrival(address, site);
  races::release(grid::thread(), barrier.arrived);
  if (--barrier.missing == 0) {
    barrier.missing = barrier.arrivals;
    barrier.open_parity ^= 1;
    barrier.was_observed = false;
    barrier.completed = barrier.arrived;
    ++completions;
  }
  grid::yield();
}

void cp_async_mbarrier_arrive(const std::uint64_t* address, Site site) {
  const Epoch copies = races::close_copies(grid::thread());
  find_for_arrival(address, site).arrived[copies.agent] = copies.time;
}

bool mbarrier_test(const std::uint64_t* address, int parity, Site site) {
  enter();
  check_parity(parity, site);
  Mbarrier& barrier = find_mbarrier(address, site);
  if (barrier.open_parity == parity) {
    count_failed_test(site);
    return false;
  }
  // A lane may have tested just before the phase completed, unless it already knows otherwise.
  const bool is_early = delays_tests && grid::draw() % 2 == 0 &&
                        !races::covers(races::clock_of(grid::thread()), barrier.completed);
  if (is_early) return false;
  observe(barrier);
  return true;
}

void mbarrier_wait(const std::uint64_t* address, int parity, Site site) {
  check_parity(parity, site);
  Mbarrier& barrier = find_mbarrier(address, site);
  grid::wait_while(barrier.open_parity, parity, "mbarrier_wait", site);
  observe(barrier);
}

void named_barrier(int id, int threads, bool waits, Site site) {
  if (id < 1 || id >= kNamedBarriers || threads < kWarpLanes || threads % kWarpLanes != 0) {
    grid::fail("an invalid id or thread count for the named barrier", site);
  }
  arrive({id, threads, waits, site}, "named_barrier_sync");
}

void block_barrier(Site site) {
  arrive({0, grid::launch().threads, true, site}, "barrier");
}

}  // namespace latentkv::emulator::sm90
