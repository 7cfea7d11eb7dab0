// The tile sizes, strides and head widths that the attention GEMMs and the softmax share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numbers>
#include <string>

#include "latentkv/config/attention_shape.hpp"
#include "latentkv/detail/core/arena.hpp"
#include "latentkv/detail/cpu/cache_formats.hpp"
#include "latentkv/detail/cpu/key_tile.hpp"
#include "latentkv/detail/cpu/register_tile.hpp"
#include "latentkv/detail/cpu/tiles.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Keys are loaded in micro-tiles of this many, and QK runs on each while it is still in L1.
inline constexpr int kMicroTileKeys = 12;
static_assert(kTileKeys % kMicroTileKeys == 0 && kMicroTileKeys % kMr == 0);

inline constexpr int kLineFloats = kCacheLineBytes / sizeof(float);
/// The stride between keys in an array [keys, rows]. Strides are an odd number of cache lines where
/// possible, so that a column does not map to only a few cache sets.
inline constexpr std::ptrdiff_t kLogitsStride = kMaxTileRows + kLineFloats;

/// The stride between the rows of a softmax state's accumulator.
constexpr std::ptrdiff_t accumulator_stride(int value_vec_pairs) {
  return std::ptrdiff_t{value_vec_pairs} * kVecPairLanes + kLineFloats;
}

/// How many rows ahead a tile's queries and outputs are prefetched.
inline constexpr int kPrefetchRows = 6;

/// A shape's widths in vector pairs, as compile-time constants: latent or nope, rope, and value.
template <int KeyDim, int RopeDim, int ValueDim>
struct FixedWidths {
  static constexpr int key = ceil_div(KeyDim, kVecPairLanes);
  static constexpr int rope = ceil_div(RopeDim, kVecPairLanes);
  static constexpr int value = ceil_div(ValueDim, kVecPairLanes);

  explicit FixedWidths(const AttentionShape& /*shape*/) {}

  static bool fits(const AttentionShape& shape) {
    return shape.key_dim() == KeyDim && shape.rope_dim() == RopeDim &&
           shape.value_dim() == ValueDim;
  }
  static std::string name() { return concat(KeyDim, "+", RopeDim); }
};

/// The widths in vector pairs as run-time values, for any shape.
struct RuntimeWidths {
  int key;
  int rope;
  int value;

  explicit RuntimeWidths(const AttentionShape& shape)
      : key(ceil_div(shape.key_dim(), kVecPairLanes)),
        rope(ceil_div(shape.rope_dim(), kVecPairLanes)),
        value(ceil_div(shape.value_dim(), kVecPairLanes)) {}

  static std::string name() { return "any"; }
};

/// softmax_scale * log2(e), which turns a QK dot product into a base-2 logit.
inline float softmax_scale_log2(const AttentionShape& shape) {
  return static_cast<float>(shape.softmax_scale() * std::numbers::log2e);
}

/// The parts of a query or key.
struct RowViews {
  RowView key;
  RowView rope;
  RowView value;  ///< Has width 0 for a query, and where values alias keys.

  static RowViews of_key(const CacheView& cache, const KeyPointers& stored) {
    const RowLayout& layout = cache.layout;
    return {{stored.key, layout.format(), cache.fp8_scale, layout.key_dim(), stored.scales},
            {stored.rope, rope_format(layout.format()), cache.fp8_scale, layout.rope_dim()},
            {stored.value, layout.format(), cache.fp8_value_scale, layout.stored_value_dim()}};
  }

  /// Rows beyond the tile's last are zeros. In prefill, rows lie a whole token apart, which the
  /// hardware prefetcher does not follow, so this also prefetches a later row.
  static RowViews of_query(const AttentionShape& shape, const AttentionArgs& args,
                           const QTile& tile, int row) {
    const auto part = [&](const InputView& view, int width) {
      const int ahead = row + kPrefetchRows;
      if (ahead < tile.rows && width > 0) {
        prefetch_bytes(static_cast<const std::byte*>(view.at(tile.token(ahead), tile.head(ahead))),
                       width * dtype_bytes(view.dtype));
      }
      const bool exists = row < tile.rows && width > 0;
      return array_row(exists ? view.at(tile.token(row), tile.head(row)) : nullptr, view.dtype,
                       width);
    };
    return {part(args.query, shape.key_dim()), part(args.query_rope, shape.rope_dim()), {}};
  }
};

/// Writes a row's key part and rope part in whole vector pairs that start `vec_pair_stride` floats
/// apart, scaled so that QK gives base-2 logits.
inline void load_f32_query(const AttentionShape& shape, const AttentionArgs& args,
                           const QTile& tile, int row, float* query,
                           std::ptrdiff_t vec_pair_stride) {
  struct ScalingWriter {
    float* next;
    std::ptrdiff_t stride;
    F32 scale;

    LATENTKV_INLINE void write(const VecPair& vec_pair) {
      store(next, vec_pair * scale);
      next += stride;
    }
  } writer{query, vec_pair_stride, splat(softmax_scale_log2(shape))};
  const RowViews parts = RowViews::of_query(shape, args, tile, row);
  for (const RowView* part : {&parts.key, &parts.rope}) {
    dequantise_row(*part, writer);
  }
}

/// Transposes `words` 32-bit words of kLanes rows into `words` vectors: row i becomes lane i. The
/// rows are `stride` words apart.
inline void transpose_to_lanes(const void* rows, std::ptrdiff_t stride, std::ptrdiff_t words,
                               void* vectors) {
  for (std::ptrdiff_t word = 0; word < words; word += kLanes) {
    F32 block[kLanes];
    LATENTKV_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      block[row] = load(static_cast<const float*>(rows) + row * stride + word);
    }
    transpose(block);
    LATENTKV_UNROLL
    for (int column = 0; column < kLanes; ++column) {
      store(static_cast<float*>(vectors) + (word + column) * kLanes, block[column]);
    }
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
