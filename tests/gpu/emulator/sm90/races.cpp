#include "emulator/sm90/races.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "emulator/grid.hpp"
#include "emulator/sm90/unchecked.hpp"

namespace latentkv::emulator::sm90::races {
namespace {

constexpr int kChunkBytes = 16;
constexpr int kTimesPerIter = 4;
using Times = std::int32_t __attribute__((vector_size(16), aligned(4), may_alias));

struct Record {
  Epoch epoch;
  std::uint16_t bytes;  ///< A bit for each byte of the chunk.
  Access kind;
  Site site;
};

/// Each byte's last write, and the reads since.
struct Chunk {
  std::vector<Record> writes;
  std::vector<Record> reads;
};

struct ThreadState {
  Clock clock;
  std::int32_t copy_time = 1;
  Record last_copy{};
};

struct WarpState {
  Clock fenced;  ///< What every lane knows to be visible to a wgmma.
  bool is_stale = true;
  Site last_wgmma;
};

std::vector<ThreadState> threads;
std::vector<WarpState> warps;
std::vector<Chunk> chunks;
std::vector<std::int32_t> wgmma_reads;  // [chunk][warp]: the last group that read it.
int agents = 0;                         // Rounded up to whole vectors.

int copy_agent(int thread) {
  return static_cast<int>(threads.size()) + thread;
}

int matrix_agent(int warp) {
  return static_cast<int>(2 * threads.size()) + warp;
}

int wgmma_agent(int warp) {
  return matrix_agent(static_cast<int>(warps.size())) + warp;
}

LATENTKV_UNCHECKED void keep_max(std::int32_t* target, const std::int32_t* source, int count) {
  for (int at = 0; at < count; at += kTimesPerIter) {
    Times* const own = reinterpret_cast<Times*>(target + at);
    const Times other = *reinterpret_cast<const Times*>(source + at);
    *own = *own > other ? *own : other;
  }
}

LATENTKV_UNCHECKED void keep_min(std::int32_t* target, const std::int32_t* source, int count) {
  for (int at = 0; at < count; at += kTimesPerIter) {
    Times* const own = reinterpret_cast<Times*>(target + at);
    const Times other = *reinterpret_cast<const Times*>(source + at);
    *own = *own < other ? *own : other;
  }
}

/// The first index at which `times` is later than `known`, or `count`.
LATENTKV_UNCHECKED int find_later(const std::int32_t* times, const std::int32_t* known, int count) {
  int at = 0;
  while (at < count && times[at] <= known[at]) {
    ++at;
  }
  return at;
}

std::string name_of(Access kind) {
  constexpr std::array kNames = {"load", "store", "copy_async", "ldmatrix", "stmatrix"};
  return kNames[static_cast<std::size_t>(kind)];
}

std::string describe(const Record& record) {
  return "the " + name_of(record.kind) + " at " + record.site.text();
}

[[noreturn]] void fail_race(const std::string& earlier, const std::string& later, int offset,
                            Site site) {
  grid::fail(
      detail::concat("a race on shared byte ", offset, " between ", earlier, " and the ", later),
      site);
}

void check_order(int thread, const std::vector<Record>& earlier, const Record& record, int offset) {
  for (const Record& other : earlier) {
    if ((other.bytes & record.bytes) == 0 || knows(thread, other.epoch)) continue;
    fail_race(describe(other), name_of(record.kind), offset, record.site);
  }
}

void check_wgmma_reads(int thread, const Record& write, int offset) {
  const int count = static_cast<int>(warps.size());
  const int warp = find_later(&wgmma_reads[offset / kChunkBytes * warps.size()],
                              &threads[thread].clock[wgmma_agent(0)], count);
  if (warp == count) return;
  fail_race(detail::concat("a wgmma of warp ", warp, " (its latest is at ",
                           warps[warp].last_wgmma.text(), ")"),
            name_of(write.kind), offset, write.site);
}

void forget(std::vector<Record>& records, std::uint16_t bytes) {
  for (Record& record : records) {
    record.bytes &= static_cast<std::uint16_t>(~bytes);
  }
  std::erase_if(records, [](const Record& record) { return record.bytes == 0; });
}

void add_read(std::vector<Record>& reads, const Record& read) {
  for (Record& other : reads) {
    if (other.epoch.agent != read.epoch.agent || other.bytes != read.bytes) continue;
    other = read;
    return;
  }
  reads.push_back(read);
}

Epoch begin_access(int thread, Access kind) {
  if (kind == Access::copy_async) return {copy_agent(thread), threads[thread].copy_time};
  if (kind == Access::load || kind == Access::store) return now(thread);
  // Every lane runs each of these instructions, so the lanes count them alike.
  const int agent = matrix_agent(thread / kWarpLanes);
  return {agent, ++threads[thread].clock[agent]};
}

const Clock& fenced_for(int warp) {
  WarpState& state = warps[warp];
  if (state.is_stale) {
    state.fenced.assign(agents, INT32_MAX);
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      keep_min(state.fenced.data(), &threads[warp * kWarpLanes + lane].clock[agents], agents);
    }
    state.is_stale = false;
  }
  return state.fenced;
}

[[noreturn]] void fail_wgmma_read(int warp, const Record& write, int offset, Site site) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    if (!knows(warp * kWarpLanes + lane, write.epoch)) {
      fail_race(describe(write), "wgmma", offset, site);
    }
  }
  grid::fail("no fence_async_proxy between " + describe(write) + " and the wgmma", site);
}

}  // namespace

void begin_block(int thread_count, int shared_bytes) {
  threads.resize(thread_count);
  warps.assign(thread_count / kWarpLanes, {});
  agents = (wgmma_agent(thread_count / kWarpLanes) / kTimesPerIter + 1) * kTimesPerIter;
  const Clock empty = empty_clock();
  for (int thread = 0; thread < thread_count; ++thread) {
    ThreadState& state = threads[thread];
    state.clock = empty;
    state.clock[thread] = 1;
    state.copy_time = 1;
    state.last_copy = {};
  }
  // The records keep their capacity from block to block.
  const std::size_t count = shared_bytes / kChunkBytes + 1;
  chunks.resize(std::max(chunks.size(), count));
  for (Chunk& chunk : std::span(chunks).first(count)) {
    chunk.writes.clear();
    chunk.reads.clear();
  }
  wgmma_reads.assign(count * warps.size(), 0);
}

void check_exit() {
  for (int thread = 0; thread < std::ssize(threads); ++thread) {
    const Record& copy = threads[thread].last_copy;
    if (!knows(thread, copy.epoch)) grid::fail("a thread exits with a copy in flight", copy.site);
  }
}

Clock empty_clock() {
  return Clock(std::size_t{2} * agents);
}

void join(Clock& target, const Clock& source) {
  keep_max(target.data(), source.data(), 2 * agents);
}

bool covers(const Clock& later, const Clock& earlier) {
  return find_later(earlier.data(), later.data(), agents) == agents;
}

void release(int thread, Clock& target) {
  join(target, threads[thread].clock);
  ++threads[thread].clock[thread];
}

void acquire(int thread, const Clock& source) {
  join(threads[thread].clock, source);
  warps[thread / kWarpLanes].is_stale = true;
}

const Clock& clock_of(int thread) {
  return threads[thread].clock;
}

Epoch now(int thread) {
  return {thread, threads[thread].clock[thread]};
}

bool knows(int thread, Epoch epoch) {
  return epoch.time <= threads[thread].clock[epoch.agent];
}

void fence_async_proxy(int thread) {
  Clock& clock = threads[thread].clock;
  std::copy_n(clock.begin(), agents, clock.begin() + agents);
  ++clock[thread];
  warps[thread / kWarpLanes].is_stale = true;
}

Epoch close_copies(int thread) {
  return {copy_agent(thread), threads[thread].copy_time++};
}

void learn(int thread, Epoch epoch) {
  std::int32_t& known = threads[thread].clock[epoch.agent];
  known = std::max(known, epoch.time);
}

void retire_wgmmas(int warp, int groups) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    learn(warp * kWarpLanes + lane, {wgmma_agent(warp), groups});
  }
}

void access(int thread, Access kind, int offset, int bytes, Site site) {
  const auto mask = static_cast<std::uint16_t>(((1U << bytes) - 1) << offset % kChunkBytes);
  const Record record{begin_access(thread, kind), mask, kind, site};
  Chunk& chunk = chunks[offset / kChunkBytes];
  check_order(thread, chunk.writes, record, offset);
  if (kind == Access::load || kind == Access::ldmatrix) return add_read(chunk.reads, record);
  check_order(thread, chunk.reads, record, offset);
  check_wgmma_reads(thread, record, offset);
  forget(chunk.reads, mask);
  forget(chunk.writes, mask);
  chunk.writes.push_back(record);
  if (kind == Access::copy_async) threads[thread].last_copy = record;
}

void wgmma_read(int warp, int group, std::span<const int> offsets, Site site) {
  const std::int32_t* const fenced = fenced_for(warp).data();
  const std::size_t warp_count = warps.size();
  warps[warp].last_wgmma = site;
  for (const int offset : offsets) {
    const std::size_t chunk = offset / kChunkBytes;
    for (const Record& write : chunks[chunk].writes) {
      if (write.epoch.time > fenced[write.epoch.agent]) fail_wgmma_read(warp, write, offset, site);
    }
    wgmma_reads[chunk * warp_count + warp] = group;
  }
}

}  // namespace latentkv::emulator::sm90::races
