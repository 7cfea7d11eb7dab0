#include "emulator/sm90/wgmma.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "emulator/grid.hpp"
#include "emulator/lane_layouts.hpp"
#include "emulator/sm90/block.hpp"
#include "emulator/sm90/descriptor.hpp"
#include "emulator/sm90/races.hpp"
#include "emulator/sm90/unchecked.hpp"

namespace latentkv::emulator::sm90 {
namespace {

using detail::gpu::kVecBytes;
using detail::gpu::kVecValues;

constexpr int kRows = 16;  // Of one warp.
constexpr int kDepth = 16;
constexpr int kMaxColumns = 256;
constexpr int kWordsA = 4;
/// A signalling NaN. Arithmetic makes it quiet, so even scaling an accumulator changes its bits.
constexpr std::uint32_t kPoison = 0x7FA0'0BAD;

using Floats = float __attribute__((vector_size(16), aligned(4), may_alias));
using Word = std::uint32_t __attribute__((may_alias));

struct Accumulator {
  std::array<float*, kWarpLanes> registers{};
  int columns = 0;
  std::vector<float> values;  ///< [kRows][columns]
  int group = 0;              ///< Of its last wgmma.
  Site site;
};

struct WatchedOperand {
  std::array<const std::uint32_t*, kWarpLanes> registers;
  std::array<std::array<std::uint32_t, kWordsA>, kWarpLanes> words;
  int group;
  Site site;
};

struct WarpState {
  bool is_fenced = false;
  int open_group = 1;
  std::vector<Accumulator> accumulators;
  std::vector<WatchedOperand> operands;
};

std::vector<WarpState> warps;

/// The float of every 16-bit code.
const float* values_of(DType type) {
  const auto convert_all = [](float (*convert)(std::uint16_t)) {
    std::vector<float> values(1 << 16);
    for (std::size_t code = 0; code < values.size(); ++code) {
      values[code] = convert(static_cast<std::uint16_t>(code));
    }
    return values;
  };
  static const std::vector<float> f16 = convert_all(detail::f16_to_float);
  static const std::vector<float> bf16 = convert_all(detail::bf16_to_float);
  return type == DType::f16 ? f16.data() : bf16.data();
}

LATENTKV_UNCHECKED bool holds(const void* registers, const std::uint32_t* expected, int count) {
  const auto* const words = static_cast<const volatile Word*>(registers);
  for (int at = 0; at < count; ++at) {
    if (words[at] != expected[at]) return false;
  }
  return true;
}

LATENTKV_UNCHECKED void write_registers(volatile float* registers, const float* values, int count) {
  for (int at = 0; at < count; ++at) {
    registers[at] = values[at];
  }
}

const std::uint32_t* poison() {
  static const std::vector<std::uint32_t> words(kMaxColumns / 2, kPoison);
  return words.data();
}

LATENTKV_UNCHECKED void convert_chunk(const std::byte* chunk, const float* value, float* target,
                                      std::ptrdiff_t stride) {
  using Code = std::uint16_t __attribute__((may_alias));
  const auto* const codes = reinterpret_cast<const Code*>(chunk);
  for (int at = 0; at < kVecValues; ++at) {
    target[at * stride] = value[codes[at]];
  }
}

/// c [kRows][columns] += a [kDepth][kRows], transposed, times b [kDepth][columns]. Accumulates in
/// f32. Hardware rounds differently.
LATENTKV_UNCHECKED void multiply_add(const float* a, const float* b, float* c,
                                     std::ptrdiff_t columns) {
  constexpr int kVectors = 8;
  constexpr int kStep = kVectors * sizeof(Floats) / sizeof(float);
  for (std::ptrdiff_t first = 0; first < columns; first += kStep) {
    for (std::ptrdiff_t row = 0; row < kRows; ++row) {
      Floats* const out = reinterpret_cast<Floats*>(c + row * columns + first);
      Floats acc[kVectors];
#pragma GCC unroll 8
      for (int at = 0; at < kVectors; ++at) {
        acc[at] = out[at];
      }
      for (std::ptrdiff_t k = 0; k < kDepth; ++k) {
        const float factor = a[k * kRows + row];
        const Floats* const in = reinterpret_cast<const Floats*>(b + k * columns + first);
#pragma GCC unroll 8
        for (int at = 0; at < kVectors; ++at) {
          acc[at] += factor * in[at];
        }
      }
#pragma GCC unroll 8
      for (int at = 0; at < kVectors; ++at) {
        out[at] = acc[at];
      }
    }
  }
}

/// Rows of A or columns of B, in shared memory.
struct SharedOperand {
  Descriptor descriptor;
  bool mn_major;
  int first;
  int count;
};

/// Writes `target` [kDepth][count].
void read_shared(const SharedOperand& operand, const float* value, float* target, Site site) {
  if (!operand.descriptor.is_supported()) {
    grid::fail("a descriptor with stray bits, or not aligned to its swizzle pattern,", site);
  }
  static std::array<int, kDepth * kMaxColumns / kVecValues> offsets;
  std::size_t chunks = 0;
  const std::byte* const shared = grid::shared_memory();
  const int last_offset = grid::launch().shared_bytes - kVecBytes;
  const int k_step = operand.mn_major ? 1 : kVecValues;
  const int mn_step = operand.mn_major ? kVecValues : 1;
  for (int k = 0; k < kDepth; k += k_step) {
    for (int mn = 0; mn < operand.count; mn += mn_step) {
      const int offset =
          operand.descriptor.address(operand.mn_major, operand.first + mn, k) - kSharedBase;
      if (offset < 0 || offset > last_offset)
        grid::fail("a wgmma reads outside shared memory", site);
      offsets[chunks++] = offset;
      convert_chunk(shared + offset, value, &target[k * operand.count + mn],
                    operand.mn_major ? 1 : operand.count);
    }
  }
  const int warp = running_warp();
  races::wgmma_read(warp, warps[warp].open_group, std::span(offsets).first(chunks), site);
}

/// Writes `target` [kDepth][kRows].
void read_registers(std::span<void* const> lanes, const float* value, float* target) {
  WarpState& warp = warps[running_warp()];
  const auto& leader = operands_of<WgmmaOperands>(lanes, 0);
  WatchedOperand watched{{}, {}, warp.open_group, leader.site};
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const std::uint32_t* const words = operands_of<WgmmaOperands>(lanes, lane).a_words;
    watched.registers[lane] = words;
    std::memcpy(watched.words[lane].data(), words, sizeof(watched.words[lane]));
    for (int element = 0; element < WgmmaLayout::kElementsA; ++element) {
      const Cell cell = WgmmaLayout::a(lane, element);
      target[cell.col * kRows + cell.row] =
          value[detail::read_unaligned<std::uint16_t>(words, element)];
    }
  }
  if (leader.watches_a) warp.operands.push_back(watched);
}

/// Finds the accumulator among those in flight, or else takes it from its registers.
Accumulator& accumulator_for(std::span<void* const> lanes) {
  std::vector<Accumulator>& in_flight = warps[running_warp()].accumulators;
  const auto& leader = operands_of<WgmmaOperands>(lanes, 0);
  const int columns = leader.instruction.columns;
  for (Accumulator& acc : in_flight) {
    if (acc.registers[0] == leader.acc && acc.columns == columns) return acc;
  }
  Accumulator& acc = in_flight.emplace_back();
  acc.columns = columns;
  acc.values.resize(std::size_t{kRows} * columns);
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    float* const registers = operands_of<WgmmaOperands>(lanes, lane).acc;
    acc.registers[lane] = registers;
    for (int element = 0; leader.instruction.accumulate && element < columns / 2; ++element) {
      const Cell cell = WgmmaLayout::c(lane, element);
      acc.values[cell.row * columns + cell.col] = registers[element];
    }
    std::memcpy(registers, poison(), columns / 2 * sizeof(float));
  }
  return acc;
}

void run_wgmma(std::span<void* const> lanes) {
  const auto& leader = operands_of<WgmmaOperands>(lanes, 0);
  const WgmmaInstruction& instruction = leader.instruction;
  const Site site = leader.site;
  const WarpState& warp = warps[running_warp()];
  for (int lane = 1; lane < kWarpLanes; ++lane) {
    if (operands_of<WgmmaOperands>(lanes, lane).instruction != instruction) {
      grid::fail("the lanes of a warp give a wgmma different descriptors or flags", site);
    }
  }
  if (!warp.is_fenced) grid::fail("no wgmma_fence since the last commit before the wgmma", site);
  const std::uint64_t flag = instruction.accumulate ? 1 : 0;
  note_warpgroup_instruction(std::rotl(instruction.a, 20) + instruction.b + flag, site);
  ++counts().matrix_instructions;

  static float a[kDepth * kRows];
  static float b[kDepth * kMaxColumns];
  const float* const value = values_of(instruction.type);
  if (leader.a_words != nullptr) {
    read_registers(lanes, value, a);
  } else {
    const int first_row =
        WgmmaLayout::c(grid::thread() % WgmmaLayout::kThreads / kWarpLanes * kWarpLanes, 0).row;
    read_shared({Descriptor(instruction.a), false, first_row, kRows}, value, a, site);
  }
  read_shared({Descriptor(instruction.b), instruction.transposed_b, 0, instruction.columns}, value,
              b, site);

  Accumulator& acc = accumulator_for(lanes);
  acc.group = warp.open_group;
  acc.site = site;
  if (!instruction.accumulate) std::fill(acc.values.begin(), acc.values.end(), 0.0F);
  multiply_add(a, b, acc.values.data(), acc.columns);
}

void retire(const Accumulator& acc) {
  const int count = acc.columns / 2;
  const auto [one, other] = settings().swapped_lanes.value_or(std::pair(0, 0));
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    if (!holds(acc.registers[lane], poison(), count)) {
      grid::fail("an accumulator changes before the wait for the wgmma", acc.site);
    }
    const int source = lane == one || lane == other ? one + other - lane : lane;
    float values[kMaxColumns / 2];
    for (int element = 0; element < count; ++element) {
      const Cell cell = WgmmaLayout::c(source % kWarpLanes, element);
      values[element] = acc.values[cell.row * acc.columns + cell.col];
    }
    write_registers(acc.registers[lane], values, count);
  }
}

void retire(const WatchedOperand& operand) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    if (!holds(operand.registers[lane], operand.words[lane].data(), kWordsA)) {
      grid::fail("a register operand changes before the wait for the wgmma", operand.site);
    }
  }
}

template <class InFlight>
void retire_groups(std::vector<InFlight>& in_flight, int groups) {
  const auto is_due = [groups](const InFlight& entry) { return entry.group <= groups; };
  for (const InFlight& entry : in_flight) {
    if (is_due(entry)) retire(entry);
  }
  std::erase_if(in_flight, is_due);
}

struct ControlOperands {
  Site site;
  int newest_groups = 0;
};

WarpState& note_control(std::span<void* const> lanes) {
  const auto& operands = operands_of<ControlOperands>(lanes, 0);
  note_warpgroup_instruction(operands.newest_groups, operands.site);
  return warps[running_warp()];
}

void run_fence(std::span<void* const> lanes) {
  note_control(lanes).is_fenced = true;
}

void run_commit(std::span<void* const> lanes) {
  WarpState& warp = note_control(lanes);
  warp.is_fenced = false;
  ++warp.open_group;
}

void run_wait(std::span<void* const> lanes) {
  WarpState& warp = note_control(lanes);
  const int groups = warp.open_group - 1 - operands_of<ControlOperands>(lanes, 0).newest_groups;
  retire_groups(warp.operands, groups);
  retire_groups(warp.accumulators, groups);
  races::retire_wgmmas(running_warp(), groups);
}

void run_control(grid::WarpInstruction instruction, ControlOperands operands) {
  enter();
  grid::run_collective(instruction, &operands, operands.site);
}

}  // namespace

void reset_wgmmas() {
  warps.assign(grid::launch().threads / kWarpLanes, {});
}

void check_wgmmas_at_exit() {
  for (const WarpState& warp : warps) {
    if (!warp.accumulators.empty()) {
      grid::fail("a block exits with a wgmma in flight", warp.accumulators.front().site);
    }
  }
}

void wgmma_fence(Site site) {
  run_control(run_fence, {site});
}

void wgmma(WgmmaOperands operands) {
  enter();
  const int columns = operands.instruction.columns;
  if (columns != 64 && columns != 128 && columns != kMaxColumns) {
    grid::fail("a wgmma whose N is not 64, 128 or 256", operands.site);
  }
  grid::run_collective(run_wgmma, &operands, operands.site);
}

void wgmma_commit(Site site) {
  run_control(run_commit, {site});
}

void wgmma_wait(int newest_groups, Site site) {
  run_control(run_wait, {site, newest_groups});
}

}  // namespace latentkv::emulator::sm90
