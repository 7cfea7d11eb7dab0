// Quantises queries to int16. Nothing here needs compile-time widths, so all kernels share it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/cache_formats.hpp"
#include "latentkv/detail/cpu/int16_scales.hpp"
#include "latentkv/detail/cpu/kernel_traits.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The two parts of a query's rounding error that are systematic, and can add up along a key. The
/// lanes of each add up to its total, in codes.
struct QueryBias {
  F32 error_sum;
  F32 underflow_squares;  ///< The squares of the codes below 1/2, which plain rounding would lose.
};

/// Quantises one part of a query into `words`, kLanes for each vector pair. `offset` is the dither
/// of the small codes.
LATENTKV_INLINE QueryBias quantise_query_part(const GenericReader row, int width, float inv_scale,
                                              float offset, std::int32_t* words) {
  const F32 magic = splat(kF32RoundingMagic);
  F32 error_sums[2] = {splat(0.0F), splat(0.0F)};
  F32 underflow_squares[2] = {splat(0.0F), splat(0.0F)};
  for (std::ptrdiff_t vec_pair = 0; vec_pair < ceil_div(width, kVecPairLanes); ++vec_pair) {
    const VecPair codes = row[vec_pair] * splat(inv_scale);
    F32 quants[2];
    LATENTKV_UNROLL
    for (int half = 0; half < 2; ++half) {
      const F32 code = half == 0 ? codes.low : codes.high;
      const F32 square = code * code;
      const auto is_small = square < splat(kMinDitheredCode * kMinDitheredCode);
      quants[half] = (is_small ? code + splat(offset) : code) + magic;
      error_sums[half] += code - (quants[half] - magic);
      F32& squares = underflow_squares[half];
      squares = square < splat(0.25F) ? squares + square : squares;
    }
    store(words + vec_pair * kLanes, pack_low16(quants[0], quants[1]));
  }
  return {error_sums[0] + error_sums[1], underflow_squares[0] + underflow_squares[1]};
}

/// Lane i of the result is the sum of the lanes of vectors[i], which this overwrites.
LATENTKV_INLINE F32 sum_each(F32 (&vectors)[kLanes]) {
  transpose(vectors);
  F32 sums = vectors[0];
  LATENTKV_UNROLL
  for (int lane = 1; lane < kLanes; ++lane) {
    sums += vectors[lane];
  }
  return sums;
}

/// The key and rope parts of this many rows fill the lanes of Int16RowScales.
inline constexpr int kQueryBatchRows = kLanes / 2;

/// Where a batch of queries goes. The rope part of a row starts `rope_offset` words into it.
struct QueryWords {
  std::int32_t* words;
  std::ptrdiff_t stride;
  std::ptrdiff_t rope_offset;
};

/// The key parts of a batch of queries, then their rope parts.
struct QueryParts {
  float scales[kLanes];
  /// What its rounding may do to a logit, relative to what independent errors would. The
  /// worst case of QueryBias counts as three sigma.
  float noise_factors[kLanes];
};

/// Quantises kQueryBatchRows rows of a tile, with lane 0 of `dither`. `buffer` has room for them in
/// f32.
[[gnu::noinline]] inline QueryParts quantise_query_batch(const AttentionShape& shape,
                                                         const AttentionArgs& args,
                                                         const QTile& tile, int first_row,
                                                         const Dither& dither, float* buffer,
                                                         QueryWords target) {
  GenericReader rows[kLanes];
  const std::ptrdiff_t key_floats = round_up(shape.key_dim(), kVecPairLanes);
  for (int row = 0; row < kQueryBatchRows; ++row) {
    const RowViews views = RowViews::of_query(shape, args, tile, first_row + row);
    rows[row] = GenericReader::open(views.key, buffer);
    rows[kQueryBatchRows + row] = GenericReader::open(views.rope, buffer + key_floats);
    buffer += key_floats + round_up(shape.rope_dim(), kVecPairLanes);
  }

  Int16RowScales scales;
  const bool split_acc = uses_split_accumulator(key_floats / kVecPairLanes);
  for (int index = 0; index < kLanes; ++index) {
    scales.add(rows[index], split_acc && index < kQueryBatchRows);
  }
  const F32 dither_factor = splat(dither.scale_factor[0]);
  scales.compute(dither_factor);

  QueryParts parts;
  F32 error_sums[kLanes];
  F32 underflow_squares[kLanes];
  for (int index = 0; index < kLanes; ++index) {
    const bool is_rope = index >= kQueryBatchRows;
    const RowScale row_scale = scales.of(index, rows[index]);
    std::int32_t* const words =
        target.words + index % kQueryBatchRows * target.stride + (is_rope ? target.rope_offset : 0);
    const int width = is_rope ? shape.rope_dim() : shape.key_dim();
    const QueryBias bias =
        quantise_query_part(rows[index], width, row_scale.inv_scale, dither.offset[0], words);
    parts.scales[index] = row_scale.scale;
    error_sums[index] = bias.error_sum;
    underflow_squares[index] = bias.underflow_squares;
  }

  const F32 widths = lane_indices() < splat(float{kQueryBatchRows})
                         ? splat(static_cast<float>(shape.key_dim()))
                         : splat(static_cast<float>(std::max(shape.rope_dim(), 1)));
  const F32 error_sum = sum_each(error_sums);
  const F32 bias_squares = sum_each(underflow_squares) + error_sum * error_sum / widths;
  const F32 variance_ratio = splat(1.0F) + bias_squares * splat(1 / (9 * kRoundingVariance));
  // The noise is estimated from the product of the query's and the key's scales, which would count
  // a dither twice: each operand's rounding error meets the other's true norm.
  store(parts.noise_factors, square_root(variance_ratio) / dither_factor);
  return parts;
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
