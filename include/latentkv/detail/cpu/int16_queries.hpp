// Quantises queries to int16. Nothing here needs compile-time widths, so all kernels share it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/cache_formats.hpp"
#include "latentkv/detail/cpu/int16_scales.hpp"
#include "latentkv/detail/cpu/kernel_traits.hpp"

#if LATENTKV_HAS_INT16_GEMM

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

inline constexpr int kQueryBatchRows = 8;

/// One part of a batch of queries, and where it goes.
struct QueryPart {
  RowView rows[kQueryBatchRows];
  bool split_acc;
  const float* dither;
  std::int32_t* words;  ///< [kQueryBatchRows, stride]
  std::ptrdiff_t stride;
};

/// Writes the words, and the first entries of `scales`. `buffer` has room for the rows in f32.
[[gnu::noinline]] inline void quantise_query_part(const QueryPart& part, float* buffer,
                                                  PartScales& scales) {
  const std::ptrdiff_t vec_pairs = ceil_div(part.rows[0].width, kVecPairLanes);
  GenericReader rows[kQueryBatchRows];
  Int16RowScales<kQueryBatchRows> row_scales(part.split_acc, scales, 0);
  for (int index = 0; index < kQueryBatchRows; ++index, buffer += vec_pairs * kVecPairLanes) {
    rows[index] = GenericReader::open(part.rows[index], buffer);
    row_scales.add(index, rows[index]);
  }
  row_scales.compute();

  const float* const dither = part.dither;
  for (int index = 0; index < kQueryBatchRows; ++index) {
    row_scales.finish(index, rows[index]);
    const GenericReader row = rows[index];
    std::int32_t* const words = part.words + index * part.stride;
    for (std::ptrdiff_t vec_pair = 0; vec_pair < vec_pairs; ++vec_pair) {
      store(words + vec_pair * kLanes, row.words(vec_pair, dither));
    }
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
