// Turns the accesses of a warp's lanes into global traffic and bank conflicts.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "emulator/emulator.hpp"

namespace latentkv::emulator {

/// Lanes run one after another here. Their n-th accesses from one line of source, since their last
/// collective, count as one instruction.
class AccessLog {
 public:
  void add(Site site, bool shared, int lane, const void* address, int bytes) {
    auto line = std::find_if(lines_.begin(), lines_.end(), [&](const Line& known) {
      return known.site == site && known.shared == shared && known.bytes == bytes;
    });
    if (line == lines_.end()) line = lines_.insert(lines_.end(), {site, shared, bytes});
    const std::size_t turn = line->turns[lane]++;
    if (turn == line->instructions.size()) line->instructions.emplace_back();
    line->instructions[turn][lane] = reinterpret_cast<std::uintptr_t>(address);
  }

  void count_and_clear() {
    for (Line& line : lines_) {
      if (line.instructions.empty()) continue;
      for (Addresses& instruction : line.instructions) {
        if (line.shared) {
          ++counts().shared_instructions;
          counts().bank_conflicts += conflicts(instruction, line.bytes);
        } else {
          counts().global_bytes += sectors(instruction) * kSectorBytes;
        }
      }
      line.instructions.clear();
      line.turns = {};
    }
  }

 private:
  static constexpr int kMaxLanes = 64;
  static constexpr int kSectorBytes = 32;
  static constexpr int kBanks = 32;
  static constexpr int kBankBytes = 4;

  /// Each lane's address, or 0 if the lane is inactive.
  using Addresses = std::array<std::uintptr_t, kMaxLanes>;

  struct Line {
    Site site;
    bool shared;
    int bytes;
    std::array<std::uint16_t, kMaxLanes> turns{};
    std::vector<Addresses> instructions{};
  };

  /// An aligned access never leaves its sector.
  static std::int64_t sectors(Addresses& addresses) {
    const auto end = std::remove(addresses.begin(), addresses.end(), 0);
    std::for_each(addresses.begin(), end, [](std::uintptr_t& address) { address /= kSectorBytes; });
    std::sort(addresses.begin(), end);
    return std::unique(addresses.begin(), end) - addresses.begin();
  }

  /// Shared memory serves 128 bytes' worth of lanes at a time: 32 lanes of words, 8 of 16 bytes.
  /// Lanes conflict if they want different words of one bank.
  static int conflicts(const Addresses& addresses, int bytes) {
    const int width = std::max(bytes, kBankBytes);
    const int lanes_at_once = kBanks * kBankBytes / width;
    int extra_passes = 0;
    for (int first = 0; first < kMaxLanes; first += lanes_at_once) {
      std::array<int, kBanks> passes{};
      for (int lane = first; lane < first + lanes_at_once; ++lane) {
        if (addresses[lane] == 0) continue;
        const std::uintptr_t word = addresses[lane] / width;
        int& bank = passes[word % lanes_at_once];
        const auto same_word = [&](std::uintptr_t other) { return other / width == word; };
        if (bank == 0 || std::none_of(&addresses[first], &addresses[lane], same_word)) ++bank;
      }
      extra_passes += std::max(*std::max_element(passes.begin(), passes.end()) - 1, 0);
    }
    return extra_passes;
  }

  std::vector<Line> lines_;
};

}  // namespace latentkv::emulator
