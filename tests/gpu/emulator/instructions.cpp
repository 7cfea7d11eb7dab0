#include "emulator/instructions.hpp"

#include <array>
#include <cstring>
#include <type_traits>
#include <vector>

#include "emulator/grid.hpp"
#include "emulator/lane_layouts.hpp"

namespace latentkv::emulator {
namespace {

constexpr int kSide = 16;

template <class Operands>
Operands& operands_of(std::span<void* const> lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

float f16_without_subnormals(std::uint16_t code) {
  constexpr std::uint16_t kExponent = 0x7C00;
  return (code & kExponent) == 0 ? 0 : detail::f16_to_float(code);
}

/// The float of every 16-bit code. gfx90a's MFMA takes subnormals as zero, which in bf16 lie below
/// anything that matters.
const float* values_of(DType type, bool flushes) {
  const auto convert_all = [](float (*convert)(std::uint16_t)) {
    std::vector<float> values(1 << 16);
    for (std::size_t code = 0; code < values.size(); ++code) {
      values[code] = convert(static_cast<std::uint16_t>(code));
    }
    return values;
  };
  static const std::vector<float> f16 = convert_all(detail::f16_to_float);
  static const std::vector<float> bf16 = convert_all(detail::bf16_to_float);
  static const std::vector<float> flushed_f16 = convert_all(f16_without_subnormals);
  if (type == DType::bf16) return bf16.data();
  return flushes ? flushed_f16.data() : f16.data();
}

/// On RDNA3, WMMA's upper lanes must repeat the lower ones' operands.
void check_repeats(std::span<void* const> lanes) {
  constexpr std::size_t kBytes = WmmaLayout::kElementsA * sizeof(std::uint16_t);
  for (int lane = 0; lane < kSide; ++lane) {
    const auto& lower = operands_of<MmaOperands>(lanes, lane);
    const auto& upper = operands_of<MmaOperands>(lanes, lane + kSide);
    if (std::memcmp(lower.a, upper.a, kBytes) != 0 || std::memcmp(lower.b, upper.b, kBytes) != 0) {
      grid::report_fault("the halves of a warp give WMMA different operands", lower.site);
    }
  }
}

/// Accumulates in f32. Hardware rounds differently.
template <class Layout>
void run_matrix_instruction(std::span<void* const> lanes) {
  ++counts().matrix_instructions;
  const float* const value =
      values_of(operands_of<MmaOperands>(lanes, 0).type, std::is_same_v<Layout, MfmaLayout>);
  float a[kSide][kSide];
  float b[kSide][Layout::kColumns];
  for (int lane = 0; lane < kSide * kSide / Layout::kElementsA; ++lane) {
    const auto& operands = operands_of<MmaOperands>(lanes, lane);
    for (int element = 0; element < Layout::kElementsA; ++element) {
      const Cell cell = Layout::a(lane, element);
      a[cell.row][cell.col] = value[detail::read_unaligned<std::uint16_t>(operands.a, element)];
    }
    for (int element = 0; element < Layout::kElementsB; ++element) {
      const Cell cell = Layout::b(lane, element);
      b[cell.row][cell.col] = value[detail::read_unaligned<std::uint16_t>(operands.b, element)];
    }
  }

  float product[kSide][Layout::kColumns] = {};
  for (int row = 0; row < kSide; ++row) {
    for (int k = 0; k < kSide; ++k) {
      for (int col = 0; col < Layout::kColumns; ++col) {
        product[row][col] += a[row][k] * b[k][col];
      }
    }
  }

  const auto [one, other] = settings().swapped_lanes.value_or(std::pair(0, 0));
  for (int lane = 0; lane < Layout::kLanes; ++lane) {
    const int receiver = lane == one || lane == other ? one + other - lane : lane;
    float* const acc = operands_of<MmaOperands>(lanes, receiver).c;
    for (int element = 0; element < Layout::kElementsC; ++element) {
      const Cell cell = Layout::c(lane, element);
      acc[element] += product[cell.row][cell.col];
    }
  }
}

}  // namespace

void run_shuffle(std::span<void* const> lanes) {
  for (int lane = 0; lane < std::ssize(lanes); ++lane) {
    auto& own = operands_of<ShuffleOperands>(lanes, lane);
    own.result = operands_of<ShuffleOperands>(lanes, lane ^ own.mask).value;
  }
}

void run_ldmatrix(std::span<void* const> lanes) {
  for (int lane = 0; lane < MmaLayout::kLanes; ++lane) {
    const auto& own = operands_of<LdmatrixOperands>(lanes, lane);
    for (int element = 0; element < MmaLayout::kElementsA; ++element) {
      const Cell source = ldmatrix_source(own.transposed, lane, element);
      const std::byte* const row = operands_of<LdmatrixOperands>(lanes, source.row).row;
      detail::write_unaligned(own.result, element,
                              detail::read_unaligned<std::uint16_t>(row, source.col));
    }
  }
}

void run_mma(std::span<void* const> lanes) {
  run_matrix_instruction<MmaLayout>(lanes);
}

void run_mfma(std::span<void* const> lanes) {
  run_matrix_instruction<MfmaLayout>(lanes);
}

void run_wmma(std::span<void* const> lanes) {
  check_repeats(lanes);
  run_matrix_instruction<WmmaLayout>(lanes);
}

void run_rdna4_wmma(std::span<void* const> lanes) {
  run_matrix_instruction<Rdna4WmmaLayout>(lanes);
}

}  // namespace latentkv::emulator
