#include "emulator/lane_layouts.hpp"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "support/testing.hpp"

namespace latentkv::emulator {
namespace {

struct Entry {
  std::string instruction;
  char operand;
  int lane;
  int element;
  Cell cell;
};

std::vector<Entry> read_table(const std::string& name) {
  std::ifstream file(LATENTKV_TEST_DATA "/lane-layouts/" + name);
  std::string line;
  REQUIRE(std::getline(file, line));
  REQUIRE(line.starts_with("instruction,operand,lane,element,row,col"));
  std::vector<Entry> entries;
  while (std::getline(file, line)) {
    std::replace(line.begin(), line.end(), ',', ' ');
    Entry& entry = entries.emplace_back();
    std::istringstream(line) >> entry.instruction >> entry.operand >> entry.lane >> entry.element >>
        entry.cell.row >> entry.cell.col;
  }
  return entries;
}

/// The table has every register of an f16 and of a bf16 instruction.
template <class Layout>
void check_mma(const std::string& name) {
  const std::vector<Entry> table = read_table(name);
  constexpr int kElements = Layout::kElementsA + Layout::kElementsB + Layout::kElementsC;
  CHECK(std::ssize(table) == std::ptrdiff_t{2} * Layout::kLanes * kElements);
  for (const Entry& entry : table) {
    INFO(entry.instruction << " " << entry.operand << " " << entry.lane << " " << entry.element);
    const auto cell_of =
        entry.operand == 'A' ? Layout::a : (entry.operand == 'B' ? Layout::b : Layout::c);
    REQUIRE((cell_of(entry.lane, entry.element) == entry.cell));
  }
}

TEST_CASE("the emulator's MMA layouts follow the vendors' tables", "[data]") {
  check_mma<MmaLayout>("nvidia_mma_m16n8k16.csv");
  check_mma<MfmaLayout>("amd_cdna2_mfma_16x16x16.csv");
  check_mma<MfmaLayout>("amd_cdna3_mfma_16x16x16.csv");
  check_mma<WmmaLayout>("amd_rdna3_wmma_16x16x16_wave32.csv");
  check_mma<Rdna4WmmaLayout>("amd_rdna4_wmma_16x16x16_wave32.csv");
}

TEST_CASE("the emulator's wgmma registers follow NVIDIA's table", "[data]") {
  const std::vector<Entry> table = read_table("nvidia_wgmma_m64nNk16.csv");
  constexpr int kElements = 6 * WgmmaLayout::kElementsA + (8 + 16 + 32 + 64 + 128 + 256) / 2;
  CHECK(std::ssize(table) == std::ptrdiff_t{WgmmaLayout::kThreads} * kElements);
  for (const Entry& entry : table) {
    INFO(entry.instruction << " " << entry.operand << " " << entry.lane << " " << entry.element);
    const auto cell_of = entry.operand == 'A' ? WgmmaLayout::a : WgmmaLayout::c;
    REQUIRE((cell_of(entry.lane, entry.element) == entry.cell));
  }
}

TEST_CASE("the emulator's ldmatrix follows NVIDIA's table", "[data]") {
  const std::vector<Entry> table = read_table("nvidia_ldmatrix_x4.csv");
  CHECK(std::ssize(table) == std::ptrdiff_t{2} * MmaLayout::kLanes * MmaLayout::kElementsA);
  for (const Entry& entry : table) {
    INFO(entry.instruction << " " << entry.lane << " " << entry.element);
    const bool transposed = entry.instruction.find(".trans") != std::string::npos;
    REQUIRE((ldmatrix_source(transposed, entry.lane, entry.element) == entry.cell));
  }
}

}  // namespace
}  // namespace latentkv::emulator
