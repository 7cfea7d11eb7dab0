// The microkernels of the few-row GEMMs. They read keys and values where they lie, and convert them
// in registers. A row's columns lie across the lanes, so no lane is idle.
//
// There are two ways to prefetch the next key tile. In a memory-bound call, each load prefetches
// the same offset in a row of the next tile. With several row blocks on the same latents, that
// would issue all prefetches in the first block, so each register tile prefetches one row instead.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "latentkv/detail/cpu/kernel_traits.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The most query rows in one register tile, and the keys or value vectors that such a tile has.
inline constexpr int kMaxDotRows = kRegisters / 4;
inline constexpr int kDotTileKeys = 3;

/// Skylake has only ten line fill buffers and each software prefetch holds one, so they cannot
/// saturate memory. There they only start the hardware prefetcher, which tracks one ascending
/// stream per 4 KiB page.
inline constexpr bool kHasFewFillBuffers = LATENTKV_TARGET == LATENTKV_TARGET_AVX512;

/// One part (key, rope or value) of each key of a key tile, for the first KV head.
struct RowPointers {
  const KeyPointers* keys;
  const std::byte* KeyPointers::*part;

  const std::byte* operator[](std::ptrdiff_t key) const { return keys[key].*part; }
};

/// One part of a key tile's keys, for one KV head.
struct DotOperand {
  RowPointers current;
  RowPointers next;       ///< What to prefetch meanwhile: rows of the same size.
  std::ptrdiff_t offset;  ///< Of the KV head, in bytes.
  int vec_pairs;
};

/// Called with each load: prefetches the matching bytes of the next row into L2. With up to four
/// query rows, it also prefetches this row four cache lines ahead into L1.
template <int Rows, std::size_t Bytes>
LATENTKV_INLINE void prefetch_with_load(const std::byte* current, const std::byte* next) {
  constexpr bool kFetchesFromL2 = Rows <= 4 && !kHasFewFillBuffers;
  LATENTKV_UNROLL
  for (std::size_t offset = 0; offset < Bytes; offset += kCacheLineBytes) {
    prefetch_line(next + offset);
    if constexpr (kFetchesFromL2) prefetch_ahead(current, offset + 4 * kCacheLineBytes);
  }
}

/// acc[k][r] += the elementwise product of one part of Keys keys and of Rows queries, which are
/// [vec_pairs, Rows, kVecPairLanes]. Prefetches NextRows of the next rows, `next_stride` apart from
/// `first_next`.
template <class Loader, int NextRows, int Keys, int Rows>
LATENTKV_INLINE void accumulate_dots(const DotOperand& part, int first_key, int first_next,
                                     int next_stride, const float* queries,
                                     RegisterTile<float, Keys, Rows>& tile) {
  constexpr std::ptrdiff_t kVecPairBytes = kVecPairLanes * Loader::kBytes;
  const std::byte* rows[Keys];
  const std::byte* next_rows[NextRows];
  LATENTKV_UNROLL
  for (int key = 0; key < Keys; ++key) {
    rows[key] = part.current[first_key + key] + part.offset;
    if (key < NextRows) next_rows[key] = part.next[first_next + key * next_stride] + part.offset;
  }
  for (std::ptrdiff_t offset = 0; offset < part.vec_pairs * kVecPairBytes;
       offset += kVecPairBytes) {
    LATENTKV_UNROLL
    for (std::ptrdiff_t half = 0; half < 2; ++half) {
      // Without this barrier GCC converts both halves at once, and spills accumulators.
      if constexpr (Rows == kMaxDotRows) asm volatile("" ::: "memory");
      F32 keys[Keys];
      LATENTKV_UNROLL
      for (int key = 0; key < Keys; ++key) {
        if (half == 0 && key < NextRows) {
          prefetch_with_load<Rows, kVecPairBytes>(rows[key] + offset, next_rows[key] + offset);
        }
        const VecPair vec_pair = Loader::load(rows[key] + offset);
        keys[key] = half == 0 ? vec_pair.low : vec_pair.high;
      }
      LATENTKV_UNROLL
      for (std::ptrdiff_t row = 0; row < Rows; ++row) {
        const F32 query = keep_in_register(load(queries + row * kVecPairLanes + half * kLanes));
        LATENTKV_UNROLL
        for (int key = 0; key < Keys; ++key) {
          tile.acc[key][row] = multiply_add(keys[key], query, tile.acc[key][row]);
        }
      }
    }
    queries += std::ptrdiff_t{Rows} * kVecPairLanes;
  }
}

/// Writes the horizontal sums of a tile's accumulators to logits [Keys, kLogitsStride].
template <int Keys, int Rows>
LATENTKV_INLINE void store_dots(const RegisterTile<float, Keys, Rows>& tile, float* logits) {
  static_assert(Keys * Rows % 4 == 0);
  LATENTKV_UNROLL
  for (int dot = 0; dot < Keys * Rows; dot += 4) {
    F32 four[4];
    LATENTKV_UNROLL
    for (int index = 0; index < 4; ++index) {
      four[index] = tile.acc[(dot + index) / Rows][(dot + index) % Rows];
    }
    float* const first = logits + dot / Rows * kLogitsStride + dot % Rows;
    if constexpr (Rows >= 4) {
      reduce_add4(first, four);
    } else {
      float sums[4];
      reduce_add4(sums, four);
      LATENTKV_UNROLL
      for (std::ptrdiff_t key = 0; key < 4 / Rows; ++key) {
        std::memcpy(first + key * kLogitsStride, sums + key * Rows, Rows * sizeof(float));
      }
    }
  }
}

/// The operands of QK for a block of rows.
struct DotQkArgs {
  DotOperand key;
  DotOperand rope;
  KeyRange keys;         ///< Begins and ends on a multiple of kMicroTileKeys.
  const float* queries;  ///< [key and rope vec_pairs, rows, kVecPairLanes]
  float* logits;         ///< [keys, kLogitsStride]
};

constexpr int dot_tile_keys(int rows) {
  return rows == kMaxDotRows ? kDotTileKeys : 4;
}

/// Register tile t of QK prefetches the next rows first + t * tile_stride + i * stride.
struct PrefetchPattern {
  int first;
  int tile_stride;
  int stride;
};

/// QK for Rows rows. Each register tile prefetches NextRows rows.
template <class Loader, int Rows, int NextRows = dot_tile_keys(Rows)>
[[gnu::noinline]] void dot_qk(const DotQkArgs args, const PrefetchPattern next) {
  constexpr int kKeys = dot_tile_keys(Rows);
  static_assert(kMicroTileKeys % kKeys == 0);
  const float* const rope_queries =
      args.queries + std::ptrdiff_t{args.key.vec_pairs} * Rows * kVecPairLanes;
  int first = next.first;
  for (int key = args.keys.begin; key < args.keys.end; key += kKeys, first += next.tile_stride) {
    RegisterTile<float, kKeys, Rows> tile;
    accumulate_dots<Loader, NextRows>(args.key, key, first, next.stride, args.queries, tile);
    if (args.rope.vec_pairs > 0) {
      accumulate_dots<Loader, NextRows>(args.rope, key, first, next.stride, rope_queries, tile);
    }
    store_dots(tile, args.logits + key * kLogitsStride);
  }
}

/// The operands of PV for a block of rows.
struct DotPvArgs {
  DotOperand values;
  KeyRange keys;       ///< Not empty.
  const float* probs;  ///< [keys, kLogitsStride]
  float* acc;          ///< [rows, acc_stride]
  std::ptrdiff_t acc_stride;
};

/// Adds the probabilities times Vectors vectors of the values to Rows accumulators. Calls
/// prefetch(key, offset in its row) before each key's loads.
template <class Loader, int Rows, int Vectors, class Prefetch>
LATENTKV_INLINE void dot_pv_tile(const DotPvArgs& args, std::ptrdiff_t first_vector,
                                 Prefetch prefetch) {
  constexpr std::ptrdiff_t kVectorBytes = kLanes * Loader::kBytes;
  const std::ptrdiff_t offset = args.values.offset + first_vector * kVectorBytes;
  RegisterTile<float, Rows, Vectors> tile;
  std::ptrdiff_t key = args.keys.begin;
  do {
    const std::byte* const data = args.values.current[key] + offset;
    prefetch(key, offset);
    F32 vectors[Vectors];
    LATENTKV_UNROLL
    for (std::ptrdiff_t vector = 0; vector < Vectors; ++vector) {
      // Loaders read whole vector pairs, and the last one must not reach beyond the tile's columns.
      const std::ptrdiff_t first = std::min<std::ptrdiff_t>(vector / 2 * 2, Vectors - 2);
      const VecPair vec_pair = Loader::load(data + first * kVectorBytes);
      vectors[vector] = vector == first ? vec_pair.low : vec_pair.high;
    }
    tile.add(args.probs + key * kLogitsStride, 1, vectors);
  } while (++key < args.keys.end);
  tile.add_to(args.acc + first_vector * kLanes, args.acc_stride);
}

/// Prefetches the place in the next rows that a tile of PV loads from in the current ones.
template <class Loader, int Rows, int Vectors>
struct SameOffsetPrefetch {
  const DotOperand& values;

  LATENTKV_INLINE void operator()(std::ptrdiff_t key, std::ptrdiff_t offset) const {
    prefetch_with_load<Rows, Vectors * kLanes * Loader::kBytes>(values.current[key] + offset,
                                                                values.next[key] + offset);
  }
};

/// PV for Rows rows.
template <class Loader, int Rows>
[[gnu::noinline]] void dot_pv(const DotPvArgs args) {
  // Few rows take several vector pairs at once, to have enough accumulators to hide the FMA
  // latency.
  constexpr int kVectors = 2 * std::min(kMaxDotRows / Rows, kRegisters / 8);
  const int vectors = 2 * args.values.vec_pairs;
  int vector = 0;
  for (; vector + kVectors <= vectors; vector += kVectors) {
    dot_pv_tile<Loader, Rows, kVectors>(args, vector,
                                        SameOffsetPrefetch<Loader, Rows, kVectors>{args.values});
  }
  for (; kVectors > 2 && vector < vectors; vector += 2) {
    dot_pv_tile<Loader, Rows, 2>(args, vector, SameOffsetPrefetch<Loader, Rows, 2>{args.values});
  }
}

/// Prefetches one row, `step` bytes further with each key of a tile of PV.
struct OneRowPrefetch {
  const std::byte* row;
  std::ptrdiff_t step;
  std::ptrdiff_t done = 0;

  LATENTKV_INLINE void operator()(std::ptrdiff_t /*key*/, std::ptrdiff_t /*offset*/) {
    prefetch_line(row + done);
    done += step;
  }
};

/// PV for `blocks` blocks of kMaxDotRows rows on the same latents. Each block reuses the columns
/// that the first brought into L1. Prefetches the rows `next_keys`, and their parts in `rope`.
template <class Loader>
[[gnu::noinline]] void dot_pv_latents(const DotPvArgs args, int blocks, const DotOperand rope,
                                      KeyRange next_keys) {
  constexpr int kVecPairBytes = kVecPairLanes * Loader::kBytes;
  const int row_bytes = args.values.vec_pairs * kVecPairBytes;
  const int step = (row_bytes - 1) / std::max(args.keys.end - args.keys.begin - 1, 1);
  const int vectors = 2 * args.values.vec_pairs;
  int next = next_keys.begin;
  for (int vector = 0, width = 0; vector < vectors; vector += width) {
    // One or two narrower tiles make up the rest.
    width = vectors - vector == 2 || vectors - vector == 4 ? 2 : kDotTileKeys;
    DotPvArgs block = args;
    for (int index = 0; index < blocks; ++index, ++next) {
      OneRowPrefetch prefetch{args.values.current[args.keys.begin], 0};
      if (next < next_keys.end) {
        prefetch = {args.values.next[next], step};
        prefetch_bytes(rope.next[next], rope.vec_pairs * kVecPairBytes);
      }
      width == 2 ? dot_pv_tile<Loader, kMaxDotRows, 2>(block, vector, prefetch)
                 : dot_pv_tile<Loader, kMaxDotRows, kDotTileKeys>(block, vector, prefetch);
      block.probs += kMaxDotRows;
      block.acc += kMaxDotRows * block.acc_stride;
    }
  }
  for (; next < next_keys.end; ++next) {
    prefetch_bytes(args.values.next[next], row_bytes);
    prefetch_bytes(rope.next[next], rope.vec_pairs * kVecPairBytes);
  }
}

/// Divides `rows` into powers of two up to Max, and calls visit(Count<size>{}, first row) for each.
template <int Max = kMaxDotRows, class Visit>
LATENTKV_INLINE void for_row_blocks(int first, int end, const Visit& visit) {
  for (; first + Max <= end; first += Max) {
    visit(IntConstant<Max>{}, first);
  }
  if constexpr (Max > 1) for_row_blocks<Max / 2>(first, end, visit);
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
