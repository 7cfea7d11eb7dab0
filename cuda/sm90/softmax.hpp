// Masking and the online softmax, on logits in a wgmma accumulator.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "accumulator.hpp"
#include "arguments.hpp"
#include "gpu/attention/row_mask.hpp"
#include "tile_copy.hpp"

namespace latentkv::detail::gpu::sm90 {

/// The masks of this thread's two rows. To save registers it holds only the keys that both rows
/// see, and recomputes the masks for the few tiles that reach outside those.
template <class Gpu>
class ThreadMask {
 public:
  /// `first_row` is the warpgroup's first row in the Q tile.
  LATENTKV_DEVICE ThreadMask(const KernelArgs& args, const QTile& tile, int first_row) {
    const KeyRange upper = of_row(args, tile, first_row, 0).range;
    const KeyRange lower = of_row(args, tile, first_row, 1).range;
    unmasked_ = {max(upper.begin, lower.begin), min(upper.end, lower.end)};
  }

  /// Sets the logits of keys that are masked or do not exist to -infinity. `load_tile()` returns
  /// the Q tile.
  template <int Count, class LoadTile>
  LATENTKV_DEVICE void apply(const KernelArgs& args, const LoadTile& load_tile, int first_row,
                             int first_key, const KeyBits<2 * Count>& existing,
                             float (&logits)[Count]) const {
    constexpr int kKeys = 2 * Count;
    const bool needs_masks = first_key < unmasked_.begin || first_key + kKeys > unmasked_.end;
    std::uint32_t all_words = ~0U;
    LATENTKV_GPU_UNROLL
    for (const std::uint32_t word : existing.items) {
      all_words &= word;
    }
    if (!needs_masks && all_words == ~0U) return;

    LATENTKV_GPU_UNROLL
    for (int thread_row = 0; thread_row < kThreadRows; ++thread_row) {
      KeyBits<kKeys> visible = existing;
      if (needs_masks) {
        const RowMask mask = of_row(args, load_tile(), first_row, thread_row);
        LATENTKV_GPU_UNROLL
        for (int word = 0; word < kKeys / kWordKeys; ++word) {
          visible[word] &= mask.visible_keys(first_key + word * kWordKeys);
        }
      }
      apply_mask(visible, thread_row, logits);
    }
  }

 private:
  static constexpr int kWordKeys = 32;

  static LATENTKV_DEVICE RowMask of_row(const KernelArgs& args, const QTile& tile, int first_row,
                                        int thread_row) {
    const int row = first_row + AccumulatorCoords<Gpu>().row(thread_row);
    return RowMask::of_token<Gpu>(args.params, tile, args.query_of(tile, row, /*kv_head=*/0).token);
  }

  template <int Count>
  static LATENTKV_DEVICE void apply_mask(const KeyBits<2 * Count>& visible, int thread_row,
                                         float (&logits)[Count]) {
    const int first_column = AccumulatorCoords<Gpu>().first_column();
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < Count / kThreadRows; ++index) {
      const int offset = column_offset(index);
      const std::uint32_t bits = visible[offset / kWordKeys] >> first_column;
      if ((bits >> offset % kWordKeys & 1U) == 0) logits[element(thread_row, index)] = -kInfinity;
    }
  }

  KeyRange unmasked_;
};

/// The online softmax corrections of a thread's two rows. Each is a power of two or 0, so one byte
/// holds it: its f32 exponent field.
using Rescales = Vector<std::uint8_t, kThreadRows>;

constexpr float rescale_factor(std::uint8_t exponent) {
  return __builtin_bit_cast(float, std::uint32_t{exponent} << kF32MantissaBits);
}

template <class Gpu, int Count>
LATENTKV_DEVICE void rescale_rows(float (&acc)[Count], Rescales rescales) {
  rescale_rows<Gpu>(acc, {rescale_factor(rescales[0]), rescale_factor(rescales[1])});
}

/// The row max is raised only when a logit exceeds it by a threshold, as in FlashAttention-4, so
/// the output accumulator is rarely rescaled. It is a whole number, so corrections are powers of
/// two.
template <class Gpu, DType Type>
class OnlineSoftmax {
 public:
  /// Replaces dot products (-infinity where masked) with unnormalised probabilities. `scale` is
  /// positive, and turns a dot product into a base-2 logit.
  template <int Count>
  LATENTKV_DEVICE Rescales advance(float (&logits)[Count], float scale) {
    Rescales rescales;
    LATENTKV_GPU_UNROLL
    for (int thread_row = 0; thread_row < kThreadRows; ++thread_row) {
      float tile_max = -kInfinity;
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < Count / kThreadRows; ++index) {
        tile_max = std::fmax(tile_max, logits[element(thread_row, index)]);
      }
      rescales[thread_row] =
          update_row_max(thread_row, warp_reduce_max<Gpu, kLanesPerRow>(tile_max) * scale);
    }
    if (needs_prescale(row_max_[0]) || needs_prescale(row_max_[1])) {
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < Count; ++index) {
        logits[index] *= scale;
      }
      scale = 1;
    }
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < Count / kThreadRows; ++index) {
      LATENTKV_GPU_UNROLL
      for (int thread_row = 0; thread_row < kThreadRows; ++thread_row) {
        float& logit = logits[element(thread_row, index)];
        logit = Gpu::exp2(std::fma(logit, scale, -row_max_[thread_row]));
        row_sum_[thread_row] += logit;
      }
    }
    return rescales;
  }

  /// Stores the rows' log-sum-exps, and returns the factors that turn their accumulators into
  /// output. `first_row` is the warpgroup's first row in the Q tile.
  LATENTKV_DEVICE Vector<float, kThreadRows> epilogue(const AttentionParams& params,
                                                      const Schedule& schedule,
                                                      const KvSplit& split, int first_row) const {
    Vector<float, kThreadRows> scales;
    LATENTKV_GPU_UNROLL
    for (int thread_row = 0; thread_row < kThreadRows; ++thread_row) {
      const int row = first_row + AccumulatorCoords<Gpu>().row(thread_row);
      const RowSoftmax<Gpu> softmax(row_max_[thread_row], row_sum_[thread_row]);
      scales[thread_row] = softmax.epilogue(params, schedule, split, row);
    }
    return scales;
  }

 private:
  // In log2. P stays below 2^(offset + threshold), which f16 must hold. The offset keeps small
  // probabilities above f16's subnormals.
  static constexpr float kMaxOffset = Type == DType::f16 ? 10 : 0;
  static constexpr float kThreshold = Type == DType::f16 ? 5 : 8;
  /// Finite, so that a row without keys computes no infinity minus infinity.
  static constexpr float kInitialRowMax = std::numeric_limits<float>::lowest();

  /// Above 2^20, fma(logit, scale, -max) can differ enough from the rounded max to overflow P. Such
  /// logits are scaled and rounded first, as the max was, and use no offset.
  static LATENTKV_DEVICE bool needs_prescale(float logit) { return std::fabs(logit) > 0x1p20F; }

  /// Returns the row's correction.
  LATENTKV_DEVICE std::uint8_t update_row_max(int thread_row, float tile_max) {
    constexpr float kExponentBias = 127;
    const float wanted = needs_prescale(tile_max) ? tile_max : tile_max - kMaxOffset;
    const float old_max = row_max_[thread_row];
    row_max_[thread_row] = wanted - old_max > kThreshold ? std::ceil(wanted) : old_max;
    const float raised_by = min(kExponentBias, row_max_[thread_row] - old_max);
    const auto exponent = static_cast<std::uint8_t>(kExponentBias - raised_by);
    row_sum_[thread_row] *= rescale_factor(exponent);
    return exponent;
  }

  float row_max_[kThreadRows] = {kInitialRowMax, kInitialRowMax};  ///< P is 2^(logit - row_max_).
  float row_sum_[kThreadRows] = {};                                ///< The sum of this lane's P.
};

}  // namespace latentkv::detail::gpu::sm90
