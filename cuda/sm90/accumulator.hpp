// A wgmma accumulator of 64 rows, as one thread holds it, and the steps that depend on that layout.
#pragma once

#include <cstdint>

#include "gpu/attention/softmax.hpp"
#include "swizzle.hpp"

namespace latentkv::detail::gpu::sm90 {

/// A thread has two rows, eight apart. Of every eight columns it has two adjacent ones, and the
/// four lanes of a quad share their rows.
inline constexpr int kThreadRows = 2;

/// The register of one of this thread's two rows, and its `index`-th column.
constexpr int element(int thread_row, int index) {
  return index / 2 * 4 + thread_row * 2 + index % 2;
}

/// The column of a thread's `index`-th, relative to its first.
constexpr int column_offset(int index) {
  return index / 2 * 8 + index % 2;
}

/// A thread's place in its warpgroup's accumulator.
template <class Gpu>
class AccumulatorCoords {
 public:
  LATENTKV_DEVICE unsigned lane() const { return thread_ % Gpu::kLanes; }
  LATENTKV_DEVICE unsigned quad() const { return thread_ / kLanesPerRow; }
  LATENTKV_DEVICE bool is_quad_leader() const { return thread_ % kLanesPerRow == 0; }
  LATENTKV_DEVICE int warp_row() const {
    return static_cast<int>(thread_ / Gpu::kLanes * kMmaSize);
  }
  LATENTKV_DEVICE int row(int thread_row) const {
    return warp_row() + static_cast<int>(lane() / kLanesPerRow) + thread_row * 8;
  }
  LATENTKV_DEVICE int first_column() const { return static_cast<int>(thread_ % kLanesPerRow * 2); }

  LATENTKV_DEVICE AccumulatorCoords()
      : thread_(static_cast<unsigned>(Gpu::reload(Gpu::thread())) % kWarpgroupThreads) {}

 private:
  unsigned thread_;
};

/// Multiplies each row by its online softmax correction. Most tiles need none.
template <class Gpu, int Count>
LATENTKV_DEVICE void rescale_rows(float (&acc)[Count], const float (&factors)[kThreadRows]) {
  if (!Gpu::any(factors[0] != 1 || factors[1] != 1)) return;
  LATENTKV_GPU_UNROLL
  for (int thread_row = 0; thread_row < kThreadRows; ++thread_row) {
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < Count / kThreadRows; ++index) {
      acc[element(thread_row, index)] *= factors[thread_row];
    }
  }
}

/// Rounds columns 16 * block to 16 * block + 15 to `Type`. An accumulator's layout is also that of
/// an A operand, so no value changes lanes.
template <class Gpu, DType Type, int Count>
LATENTKV_DEVICE Operand<4> to_operand(const float (&acc)[Count], int block) {
  Operand<4> operand;
  LATENTKV_GPU_UNROLL
  for (int word = 0; word < 4; ++word) {
    const int low = 8 * block + 2 * word;
    operand.words[word] = Gpu::template pack<Type>(acc[low], acc[low + 1]);
  }
  return operand;
}

/// Stores one of this thread's rows, times `scale`, from column `first_column` of `output` on.
/// `output` is aligned to a pair of its elements.
template <class Gpu, int Count>
LATENTKV_DEVICE void store_row(const float (&acc)[Count], int thread_row, float scale,
                               OutputRow output, int first_column) {
  using FloatPair = Vector<float, 2>;
  const int first_pair = (first_column + AccumulatorCoords<Gpu>().first_column()) / 2;
  const auto store_pairs = [&](auto* row, const auto& convert) {
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < Count / kThreadRows; index += 2) {
      const float* const pair = &acc[element(thread_row, index)];
      Gpu::store(row + first_pair + column_offset(index) / 2,
                 convert(pair[0] * scale, pair[1] * scale));
    }
  };
  if (output.type == DType::f32) {
    store_pairs(static_cast<FloatPair*>(output.data), [](float low, float high) {
      return FloatPair{{low, high}};
    });
  } else {
    store_pairs(static_cast<std::uint32_t*>(output.data),
                [&](float low, float high) { return pack_as<Gpu>(output.type, low, high); });
  }
}

}  // namespace latentkv::detail::gpu::sm90
