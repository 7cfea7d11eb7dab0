#include "emulator/grid.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "emulator/access_log.hpp"
#include "emulator/fiber.hpp"
#include "emulator/memory.hpp"

namespace latentkv::emulator::grid {
namespace {

using detail::gpu::kVecBytes;
using detail::gpu::Vec16B;

constexpr int kMaxLanes = 64;
constexpr int kPoison = 0xFF;
constexpr std::align_val_t kSharedAlignment{1024};  // The period of wgmma's widest swizzle.
constexpr int kWarpgroupWarps = 4;

enum class State { running, at_instruction, at_barrier, waiting, finished };

/// Thrown to end a thread of a block that cannot continue.
struct Unwind {};

/// A thread waits while `*word` is `value`.
struct Wait {
  const int* word = nullptr;
  int value = 0;
  const char* what = "";
};

struct PendingCopy {
  std::byte* target;
  Vec16B bytes;
  int group;
};

void run_thread();

struct Thread {
  explicit Thread(int number) : fiber(run_thread, number), index(number) {}

  Fiber fiber;
  int index;
  State state = State::finished;
  Site site;  ///< Where it waits.
  WarpInstruction instruction = nullptr;
  void* operands = nullptr;
  std::vector<PendingCopy> copies;
  int open_group = 0;
  Wait wait;
};

/// The launch under way.
struct Running {
  const Launch* launch = nullptr;
  int block = 0;
  Thread* thread = nullptr;
  std::span<std::byte> shared;
  bool counts_accesses = false;
  std::string fault;
  void (*check_exit)() = nullptr;  ///< Set while a block's warps interleave.
  bool unwinds = false;
};

Running running;
std::minstd_rand order;
AccessLog accesses;

std::span<Thread* const> threads(int count) {
  static auto* const all = new std::vector<Thread*>;
  while (std::ssize(*all) < count) {
    all->push_back(new Thread(static_cast<int>(all->size())));
  }
  return std::span(*all).first(count);
}

void stop(State state, Site site) {
  Thread& thread = *running.thread;
  thread.state = state;
  thread.site = site;
  thread.fiber.yield();
  if (running.unwinds) throw Unwind{};
}

void run_thread() {
  try {
    if (!running.unwinds) running.launch->kernel();
  } catch (const Unwind&) {
    running.unwinds = true;
  }
  running.thread->state = State::finished;
  running.thread->fiber.yield();
}

bool is_waiting(const Thread* thread) {
  return thread->state == State::waiting;
}

/// Runs the instruction that the warp's lanes wait at. False if none does, or if some lanes may
/// still come.
bool run_instruction(std::span<Thread* const> warp) {
  const auto waits = [](const Thread* lane) { return lane->state == State::at_instruction; };
  const auto first = std::find_if(warp.begin(), warp.end(), waits);
  if (first == warp.end()) return false;
  if (running.check_exit != nullptr) {
    if (running.unwinds || std::any_of(warp.begin(), warp.end(), is_waiting)) return false;
  }
  const Thread& leader = **first;
  std::array<void*, kMaxLanes> operands;
  bool all_agree = true;
  for (std::size_t lane = 0; lane < warp.size(); ++lane) {
    all_agree = all_agree && waits(warp[lane]) && warp[lane]->site == leader.site;
    operands[lane] = warp[lane]->operands;
    if (waits(warp[lane])) warp[lane]->state = State::running;
  }
  if (all_agree) {
    leader.instruction(std::span(operands).first(warp.size()));
  } else {
    report_fault("only some lanes reach a warp's instruction", leader.site);
    running.unwinds = running.check_exit != nullptr;
  }
  return true;
}

/// Runs the warp until each lane waits for other warps or has finished.
void run_warp(std::span<Thread* const> warp) {
  do {
    // The lane count is a power of two, so any odd step visits every lane.
    const std::size_t draw = order();
    const std::size_t step = draw / kMaxLanes | 1;
    for (std::size_t turn = 0; turn < warp.size(); ++turn) {
      running.thread = warp[(draw + turn * step) & (warp.size() - 1)];
      if (running.thread->state == State::running) running.thread->fiber.resume();
    }
    if (running.counts_accesses) accesses.count_and_clear();
  } while (run_instruction(warp));
}

/// Releases the block from its barrier. False if every thread has finished.
bool pass_barrier(std::span<Thread* const> block) {
  const auto waits = [](const Thread* thread) { return thread->state == State::at_barrier; };
  const auto first = std::find_if(block.begin(), block.end(), waits);
  if (first == block.end()) return false;
  const Site site = (*first)->site;
  counts().barriers.insert(site);
  for (Thread* const thread : block) {
    if (!waits(thread) || thread->site != site) {
      report_fault("only some threads reach a barrier", site);
    }
    if (waits(thread)) thread->state = State::running;
  }
  return true;
}

/// Ends the waits that are over. False if there is none.
bool wake(std::span<Thread* const> warp) {
  bool woke = false;
  for (Thread* const lane : warp) {
    if (!is_waiting(lane) || *lane->wait.word == lane->wait.value) continue;
    lane->state = State::running;
    woke = true;
  }
  return woke;
}

void report_deadlock(std::span<Thread* const> block) {
  std::set<Site> sites;
  std::string waits;
  for (const Thread* const thread : block) {
    if (!is_waiting(thread) || !sites.insert(thread->site).second) continue;
    waits +=
        detail::concat(waits.empty() ? "" : ", ", thread->wait.what, " at ", thread->site.text());
  }
  if (waits.empty()) return;
  if (running.fault.empty()) running.fault = "a deadlock in " + waits;
  running.unwinds = true;
}

/// Runs waiting warps until none can continue. The first warp in `warps` that can run does, and
/// their order changes at every step, now and then, or never. Half of the orders put a whole
/// warpgroup first, which then gets as far ahead as it can.
void run_interleaved(std::span<Thread* const> block, std::vector<std::size_t>& warps) {
  constexpr std::array<std::size_t, 3> kStepsPerOrder = {1, 40, SIZE_MAX};
  const std::size_t steps_per_order = kStepsPerOrder[order() % kStepsPerOrder.size()];
  const std::size_t lanes = running.launch->lanes;
  const auto lanes_of = [&](std::size_t warp) { return block.subspan(warp * lanes, lanes); };
  for (std::size_t step = 0; !running.unwinds; ++step) {
    if (step % steps_per_order == 0) {
      std::shuffle(warps.begin(), warps.end(), order);
      const std::size_t leader = warps.front() / kWarpgroupWarps;
      const auto leads = [&](std::size_t warp) { return warp / kWarpgroupWarps == leader; };
      if (order() % 2 == 0) std::partition(warps.begin(), warps.end(), leads);
    }
    const auto next = std::find_if(warps.begin(), warps.end(),
                                   [&](std::size_t warp) { return wake(lanes_of(warp)); });
    if (next == warps.end()) return report_deadlock(block);
    run_warp(lanes_of(*next));
  }
}

void run_warps(std::span<Thread* const> block, int lanes) {
  std::vector<std::size_t> warps(block.size() / lanes);
  std::iota(warps.begin(), warps.end(), 0);
  do {
    std::shuffle(warps.begin(), warps.end(), order);
    for (const std::size_t warp : warps) {
      run_warp(block.subspan(warp * lanes, lanes));
    }
    if (running.check_exit != nullptr) run_interleaved(block, warps);
  } while (!running.unwinds && pass_barrier(block));
}

void run_block(const Launch& launch) {
  const std::span block = threads(launch.threads);
  std::fill(running.shared.begin(), running.shared.end(), std::byte{kPoison});
  for (Thread* const thread : block) {
    thread->state = State::running;
    thread->copies.clear();
  }
  running.check_exit = nullptr;
  try {
    run_warps(block, launch.lanes);
    if (running.check_exit != nullptr && !running.unwinds) running.check_exit();
  } catch (const Unwind&) {
    running.unwinds = true;
  }
  if (!running.unwinds) return;
  // The next launch reuses the fibers, so each must leave the kernel.
  for (Thread* const thread : block) {
    running.thread = thread;
    if (thread->state != State::finished) thread->fiber.resume();
  }
}

bool is_shared(const void* address, int bytes) {
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) -
                                reinterpret_cast<std::uintptr_t>(running.shared.data());
  return offset < running.shared.size() && offset + bytes <= running.shared.size();
}

/// After a fault the kernel continues on dummy memory, so that its fibers run to their end.
std::byte* locate(const void* address, int bytes, Site site) {
  std::byte* const storage = is_shared(address, bytes)
                                 ? static_cast<std::byte*>(const_cast<void*>(address))
                                 : memory::find(address, bytes);
  const bool aligned = (reinterpret_cast<std::uintptr_t>(address) & (bytes - 1)) == 0;
  if (storage != nullptr && aligned) return storage;
  report_fault(aligned ? "an access outside shared and device memory" : "a misaligned access",
               site);
  static Vec16B dummy;
  dummy = {};
  return reinterpret_cast<std::byte*>(&dummy);
}

}  // namespace

std::string run(const Launch& launch) {
  const auto release = [](void* bytes) { operator delete(bytes, kSharedAlignment); };
  const std::unique_ptr<void, decltype(release)> storage(operator new(launch.shared_bytes,
                                                                      kSharedAlignment),
                                                         release);
  const std::span shared(static_cast<std::byte*>(storage.get()), launch.shared_bytes);
  running = {.launch = &launch, .shared = shared, .counts_accesses = settings().counts_accesses};
  std::vector<int> numbers(launch.blocks);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), order);
  const memory::Unlocked unlocked;
  for (const int number : numbers) {
    running.block = number;
    if (running.fault.empty()) run_block(launch);
  }
  return running.fault;
}

int thread() {
  return running.thread->index;
}

int block() {
  return running.block;
}

int blocks() {
  return running.launch->blocks;
}

std::byte* shared_memory() {
  return running.shared.data();
}

void report_fault(const std::string& fault, Site site) {
  if (running.fault.empty()) running.fault = fault + " at " + site.text();
}

void barrier(Site site) {
  if (settings().removed != site) stop(State::at_barrier, site);
}

void run_collective(WarpInstruction instruction, void* operands, Site site) {
  running.thread->instruction = instruction;
  running.thread->operands = operands;
  stop(State::at_instruction, site);
}

std::byte* access(const void* address, int bytes, Site site) {
  if (running.counts_accesses) {
    accesses.add(site, is_shared(address, bytes), thread() % running.launch->lanes, address, bytes);
  }
  return locate(address, bytes, site);
}

void copy_async(void* target, const void* source, Site site) {
  if (!is_shared(target, kVecBytes)) report_fault("a copy's target is not shared memory", site);
  PendingCopy copy{access(target, kVecBytes, site), {}, running.thread->open_group};
  if (source != nullptr) std::memcpy(&copy.bytes, access(source, kVecBytes, site), kVecBytes);
  std::memset(copy.target, kPoison, kVecBytes);
  running.thread->copies.push_back(copy);
}

void cp_async_commit() {
  ++running.thread->open_group;
}

void cp_async_wait(int newest_groups, Site site) {
  if (thread() == 0) counts().copy_waits.insert(site);
  if (settings().removed == site) return;
  std::vector<PendingCopy>& copies = running.thread->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < running.thread->open_group - newest_groups; ++copy) {
    std::memcpy(copy->target, &copy->bytes, kVecBytes);
  }
  copies.erase(copies.begin(), copy);
}

const Launch& launch() {
  return *running.launch;
}

std::uint32_t draw() {
  return static_cast<std::uint32_t>(order());
}

bool interleave_warps(void (*check_exit)()) {
  return std::exchange(running.check_exit, check_exit) == nullptr;
}

void yield() {
  static constexpr int kZero = 0;
  wait_while(kZero, 1, "", {});
}

void wait_while(const int& word, int value, const char* what, Site site) {
  running.thread->wait = {&word, value, what};
  // Another lane of the warp may restore the word before this one runs.
  do {
    stop(State::waiting, site);
  } while (word == value);
}

void fail(const std::string& fault, Site site) {
  report_fault(fault, site);
  throw Unwind{};
}

}  // namespace latentkv::emulator::grid
